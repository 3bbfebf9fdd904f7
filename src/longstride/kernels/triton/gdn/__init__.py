"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): a causal convolution, and the gated delta rule in two forms."""
