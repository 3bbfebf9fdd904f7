"""Mixture-of-experts (MoE) layers: routing, and the grouped GEMMs of the experts."""
