"""Turns stored matrices into a back end's packed weights, whatever file format they come from."""
