"""Finds what the machine offers: cgroups, CPU cores, memory and GPUs."""
