"""Token bitmasks, in which bit `t % 32` of word `t // 32` is set if token `t` is allowed."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from longstride.engine.protocol import TokenBitmask

BitmaskWords = NDArray[np.int32]  # a `TokenBitmask` that is not None

BITS_PER_WORD = 32


def num_bitmask_words(vocab_size: int) -> int:
    return (vocab_size + BITS_PER_WORD - 1) // BITS_PER_WORD


def bitmask_of(tokens: Iterable[int], vocab_size: int) -> BitmaskWords:
    """Returns a bitmask that allows only these tokens. Ids past the vocabulary are ignored."""
    words = np.zeros(num_bitmask_words(vocab_size), np.uint32)
    for token in tokens:
        if token < vocab_size:
            word, bit = divmod(token, BITS_PER_WORD)
            words[word] |= 1 << bit
    return words.view(np.int32)


def full_bitmask(vocab_size: int) -> BitmaskWords:
    """Returns a bitmask that allows every token, and no id past the vocabulary."""
    words = np.full(num_bitmask_words(vocab_size), 0xFFFFFFFF, np.uint32)
    num_unused_bits = -vocab_size % BITS_PER_WORD
    words[-1] >>= num_unused_bits
    return words.view(np.int32)


def is_allowed(bitmask: TokenBitmask, token: int) -> bool:
    """Says whether the token's bit is set. No bitmask allows every token."""
    if bitmask is None:
        return True
    word, bit = divmod(token, BITS_PER_WORD)
    return bool((bitmask[word] >> bit) & 1)
