"""Turns a chat into the token ids of its prompt."""
