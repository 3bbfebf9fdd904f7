import numpy as np

from longstride.errors import RequestError


class Residues:
    """A guide under which a token differs from the one before it modulo 3, except at every fourth place."""

    def __init__(self, fails_at=None, fails_early=False):
        self.tokens, self.fails_at, self.fails_early = [], fails_at, fails_early

    def allowed(self, drafts):
        if self.fails_early and len(self.tokens) >= self.fails_at:
            raise RequestError("too complex")
        tokens, masks = list(self.tokens), []
        for draft in [*drafts, None]:
            allowed = np.arange(224) % 3 != tokens[-1] % 3 if len(tokens) % 4 else None
            masks.append(None if allowed is None else np.packbits(allowed, bitorder="little").view(np.int32))
            if draft is None or (allowed is not None and not allowed[draft]):
                return masks
            tokens.append(draft)

    def advance(self, token):
        self.tokens.append(token)
        if not self.fails_early and len(self.tokens) == self.fails_at:
            raise RequestError("too complex")
