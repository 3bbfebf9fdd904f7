"""Structured output: holds a model to JSON schemas, regular expressions, GBNF grammars and tools' schemas.

The front end checks a request with `compiler.GrammarCompiler`, which returns a `GrammarSpec` of plain data. The engine,
which may be in another process, turns that into a grammar matcher with `factory.MatcherFactory`.
"""
