"""The kernels of DeepSeek-V4."""
