"""Finding a checkpoint, and reading its configuration and weights."""
