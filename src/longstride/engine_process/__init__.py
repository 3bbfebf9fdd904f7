"""Runs the engine in a process of its own, so that tokenizing, JSON and HTTP never take its GIL.

On the front end's side, `process.py` starts the process and `client.py` is its `EngineClient`. On the engine's side,
`main.py` loads the model and `busy_loop.py` steps it. They exchange `messages.py` through a `channel.py`.

With `--dp-size` there are several such processes, and `replicas.py` is the one client of them all.
"""
