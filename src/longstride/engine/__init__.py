"""The engine: token ids in, token ids out. Start with `protocol`, then `engine` and `scheduler`."""
