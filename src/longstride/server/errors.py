"""The server's own errors. Both mean that the request was fine, and that the server cannot take it now."""


class EngineStoppedError(Exception):
    """The engine has failed or is shutting down, so a request cannot be finished."""


class QueueFullError(Exception):
    """The server holds all the requests that it may. This one can be sent again."""
