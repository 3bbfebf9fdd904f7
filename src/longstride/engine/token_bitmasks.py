"""Asks a request's grammar and token limits what its next row may sample."""

from collections.abc import Sequence

from longstride.engine.protocol import TokenBitmask
from longstride.engine.request import Request


def token_bitmasks(request: Request, position: int, drafts: Sequence[int]) -> list[TokenBitmask]:
    """Returns a bitmask for the token at `position`, and one after each draft token up to the first that is banned.

    Limits that depend on the position alone need none of the tokens that are still in flight. It raises `RequestError`
    if no token is allowed.
    """
    bitmasks: list[TokenBitmask] = [None] * (len(drafts) + 1)
    if request.grammar:
        bitmasks = request.grammar.allowed(drafts)

    limits = request.token_limits
    if limits is None:
        return bitmasks
    first_seen = max(request.prompt_length, position - limits.lookback)
    latest = request.tokens[first_seen:position]
    return limits.narrow(bitmasks, position - request.prompt_length, latest, drafts)
