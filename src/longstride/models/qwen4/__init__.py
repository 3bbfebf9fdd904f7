"""Qwen4, dense and MoE, and its preview Qwen3.8-Flash-Next."""
