"""What SGLang, vLLM and llama.cpp call our options, shared by the command line and by `LLM`.

flags.toml is the one table of their flags, and flags.py reads it. values.py translates their values, keywords.py
their Python keywords, and `longstride.cli.compat` their command lines.
"""
