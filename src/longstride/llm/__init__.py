"""The Python API: offline inference with an engine in this process."""
