"""What the benchmarks share. Nothing here is run on its own."""
