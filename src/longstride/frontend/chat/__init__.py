"""Turns a chat into the token ids of its prompt. `renderer.ChatRenderer` does so with a `template.ChatTemplate`."""
