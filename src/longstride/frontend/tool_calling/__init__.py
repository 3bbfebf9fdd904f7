"""Describes tools and the formats of their calls, for the chat prompt, the parsers and the grammars alike."""
