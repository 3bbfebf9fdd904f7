"""From a model's name to a running engine: its files, its memory plan, its ranks. Start with `build`."""
