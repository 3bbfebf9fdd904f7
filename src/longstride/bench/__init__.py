"""The measuring commands: `bench serve`, `bench step`, `eval gsm8k` and `check`."""
