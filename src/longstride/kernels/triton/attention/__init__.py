"""Paged attention: RoPE and the KV cache's writes, a prefill kernel and a split-KV decode kernel."""
