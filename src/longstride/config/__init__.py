"""The options of an engine (options.py, with one module a topic) and the parameters of a request."""
