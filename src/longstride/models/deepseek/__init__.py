"""DeepSeek-V4 and V4.1: sparse latent attention over a sliding window and a compressed KV, with hyper-connections."""
