"""Mamba-2 layers. They share the convolution and the state's memory order with Gated DeltaNet."""
