"""Gemma 4's text model, dense and MoE."""
