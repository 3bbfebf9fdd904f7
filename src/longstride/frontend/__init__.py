"""Text in and text out, around an engine that knows only token ids."""
