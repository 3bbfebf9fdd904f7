"""A grammar that needs no tokenizer."""

import numpy as np

from longstride.errors import RequestError

NUM_BITS = 224  # the tests' vocabulary, rounded up to whole words


class ResidueGrammar:
    """A token differs from the one before it modulo 3, except at every fourth position."""

    def __init__(self, fails_at=None, fails_in="advance"):
        """It raises once it has `fails_at` tokens, in the method named by `fails_in`."""
        self.tokens = []
        self.fails_at = fails_at
        self.fails_in = fails_in

    def allowed(self, drafts):
        self._fail_if_due("allowed")
        tokens = list(self.tokens)
        bitmasks = [_bitmask(tokens)]
        for draft in drafts:
            if len(tokens) % 4 and draft % 3 == tokens[-1] % 3:
                break
            tokens.append(draft)
            bitmasks.append(_bitmask(tokens))
        return bitmasks

    def advance(self, token):
        self.tokens.append(token)
        self._fail_if_due("advance")

    def _fail_if_due(self, method):
        if method == self.fails_in and len(self.tokens) == self.fails_at:
            raise RequestError("too complex")


def _bitmask(tokens):
    if len(tokens) % 4 == 0:
        return None
    allowed = np.arange(NUM_BITS) % 3 != tokens[-1] % 3
    return np.packbits(allowed, bitorder="little").view(np.int32)
