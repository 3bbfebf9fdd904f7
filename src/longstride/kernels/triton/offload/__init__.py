"""Weights that stay on the host."""
