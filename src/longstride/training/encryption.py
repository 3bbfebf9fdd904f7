"""Encrypts a run's tokens, because they lie in the folder that users publish.

The key comes from all of the run's prompts. Resuming needs those in any case, so there is no key to store or to lose.
The cipher XORs the data with the output of SHAKE-256 (FIPS 202) for the key and a random nonce.
"""

import hashlib
import secrets
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_KEY_PURPOSE = b"longstride run folder key\x00"  # so that the key is unrelated to the digests in run.json
_NONCE_BYTES = 16


def derive_key(prompts: Iterable[NDArray[np.int32]]) -> bytes:
    in_order = sorted(prompt.tobytes() for prompt in prompts)
    return hashlib.sha256(_KEY_PURPOSE + b"\xff".join(in_order)).digest()


def new_nonce() -> bytes:
    return secrets.token_bytes(_NONCE_BYTES)


def apply_keystream(words: NDArray[np.int32], key: bytes, nonce: bytes) -> NDArray[np.int32]:
    """Encrypts plain words, and decrypts encrypted ones."""
    keystream = hashlib.shake_256(key + nonce).digest(words.nbytes)
    result: NDArray[np.int32] = words ^ np.frombuffer(keystream, "<i4")
    return result
