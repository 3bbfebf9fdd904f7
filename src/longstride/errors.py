"""Errors that the user can mend. Each message is one line: the cause, then the way out."""


class LongstrideError(Exception):
    """A model, option or machine that cannot be served."""


class RequestError(LongstrideError, ValueError):
    """A request that cannot be served. No other request is affected."""


class GenerationError(LongstrideError):
    """A valid request that the model could not compute. The fault is the server's; no other request is affected."""
