"""Offloading: experts and embedding tables that stay in host memory, and the host callbacks that reach them."""
