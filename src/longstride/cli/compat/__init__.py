"""Rewrites a command line of SGLang, vLLM or llama.cpp into our own flags. Start at translate.py.

Nothing here prints, logs, reads a file or knows Typer. The table of flags is config/compat/flags.toml.
"""
