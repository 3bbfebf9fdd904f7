"""Asks a request's grammar and token limits what its next row may sample."""

from collections.abc import Sequence

from longstride.engine.protocol import TokenBitmask
from longstride.engine.request import Request


def needs_bitmasks(request: Request) -> bool:
    """Returns whether a constraint or a bias may apply to the request's next token, or to a later one."""
    limits = request.token_limits
    has_limits = limits and limits.applies(len(request.tokens) - request.prompt_length)
    return bool(request.grammar or has_limits or request.sampling.logit_bias)


def token_bitmasks(request: Request, drafts: Sequence[int]) -> list[TokenBitmask]:
    """Returns a bitmask for the request's next token, and one after each draft token up to the first that is banned.

    It raises `RequestError` if no token is allowed.
    """
    bitmasks: list[TokenBitmask] = [None] * (len(drafts) + 1)
    if request.grammar:
        bitmasks = request.grammar.allowed(drafts)

    limits = request.token_limits
    if limits is None:
        return bitmasks
    position = len(request.tokens)
    first_seen = max(request.prompt_length, position - limits.lookback)
    latest = request.tokens[first_seen:position]
    return limits.narrow(bitmasks, position - request.prompt_length, latest, drafts)
