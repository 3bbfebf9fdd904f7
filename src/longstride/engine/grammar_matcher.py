"""How a grammar or a thinking budget limits a request's tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Allowed = (
    NDArray[np.int32] | None
)  # a row of `BiasAndBitmask.bitmasks` with at least one bit set; None allows every token


class GrammarMatcher(Protocol):
    """It follows one answer, on the engine's thread. What it allows must depend on the answer's tokens alone.

    A `RequestError` from either method ends that request and no other.
    """

    def allowed(self, drafts: Sequence[int]) -> list[Allowed]:
        """The tokens that may come next, and then those that may follow each draft. It changes nothing.

        The list stops before the first draft that is not allowed, or sooner, and has at least one entry.
        """

    def advance(self, token: int) -> None:
        """Takes the answer's next token, unless that ends it."""
