"""Reads the files of prompts and problems that users give to benchmarks and to training."""
