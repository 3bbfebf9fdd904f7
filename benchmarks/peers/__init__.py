"""Compares Longstride with other engines, which are installed apart from this project."""
