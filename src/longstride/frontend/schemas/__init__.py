"""JSON values, and what must be known about a JSON schema without compiling it."""
