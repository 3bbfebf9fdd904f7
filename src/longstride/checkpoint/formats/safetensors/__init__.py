"""Hugging Face checkpoints in safetensors files, sharded or not, and quantized or not."""
