"""Holds outputs to schemas, regular expressions and grammars."""
