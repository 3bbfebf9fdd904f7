"""Decodes stored matrices with each format's own package, for `stored_format` to compare ours with."""
