"""Measures the accuracy, size and speed of weight formats."""
