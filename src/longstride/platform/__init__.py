"""What the machine offers: cgroups, cores, memory and GPUs."""
