"""Longstride: a fast, bit-exact inference engine for hybrid language models."""
