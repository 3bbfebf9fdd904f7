"""Plots the training of a drafter."""
