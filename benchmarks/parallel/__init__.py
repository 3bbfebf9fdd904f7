"""Measures tensor parallelism and decode context parallelism."""
