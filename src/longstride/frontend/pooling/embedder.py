"""Turns texts into the prompts of an embedding model, and its hidden states into embeddings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoint.sentence_transformers import EmbeddingSpec
from longstride.engine.protocol import EngineInfo
from longstride.errors import RequestError
from longstride.frontend.output_state import OutputState
from longstride.frontend.pooling.limits import check_length, max_input_tokens
from longstride.frontend.tokenization.tokenizer import Tokenizer

_MIN_NORM = 1e-12  # as in torch's `normalize`


@dataclass(frozen=True, kw_only=True)
class EmbeddingParams:
    """What one call asks of all its inputs."""

    dimensions: int | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None  # -1 is the most that the model takes
    add_special_tokens: bool = True


class Embedder:
    """Does the work of sentence-transformers on either side of the model. Any thread may use it."""

    def __init__(self, spec: EmbeddingSpec, tokenizer: Tokenizer, info: EngineInfo) -> None:
        assert info.embedding_size
        self._spec = spec
        self._tokenizer = tokenizer
        self._size = info.embedding_size
        self._max_tokens = max_input_tokens(spec, info)

    def encode(self, given: str | Sequence[int], params: EmbeddingParams) -> list[int]:
        """Returns the prompt for a text, or for token ids, to which nothing is added. It checks `params`."""
        _check_range("dimensions", params.dimensions, self._size)
        num_kept = params.truncate_prompt_tokens
        if num_kept == -1:
            num_kept = self._max_tokens
        _check_range("truncate_prompt_tokens", num_kept, self._max_tokens)

        if isinstance(given, str):
            token_ids = self._encode_text(given, params, num_kept)
        elif params.prompt_name is None:
            token_ids = list(given[:num_kept])
        else:
            raise RequestError("prompt_name applies to texts, and this input is token ids; leave it out")
        check_length(token_ids, self._max_tokens, "shorten it or set truncate_prompt_tokens")
        return token_ids

    def embedding(self, state: OutputState, params: EmbeddingParams) -> NDArray[np.float32]:
        """Returns a finished request's embedding. It is cut to its `dimensions` first, and normalized then."""
        vector = np.frombuffer(state.embedding, np.float32)[: params.dimensions]
        if not self._spec.normalize:
            return vector
        norm = math.hypot(*vector.tolist())  # the order of NumPy's sums may depend on an array's address
        return (vector.astype(np.float64) / max(norm, _MIN_NORM)).astype(np.float32)

    def _encode_text(self, text: str, params: EmbeddingParams, num_kept: int | None) -> list[int]:
        """Truncation keeps the start of the text, and the special tokens on both sides: the last is the one pooled."""
        tokenizer = self._tokenizer
        text = self._find_prompt(params.prompt_name) + text
        if num_kept is None:
            return tokenizer.encode(
                text, add_special_tokens=params.add_special_tokens, context_length=self._max_tokens + 1
            )

        token_ids = tokenizer.encode(text, add_special_tokens=False)
        if not params.add_special_tokens:
            return token_ids[:num_kept]
        num_special = len(tokenizer.with_special_tokens([]))
        if num_kept <= num_special:
            raise RequestError(f"truncate_prompt_tokens must exceed the {num_special} special tokens of each input")
        return tokenizer.with_special_tokens(token_ids[: num_kept - num_special])

    def _find_prompt(self, name: str | None) -> str:
        prompts = self._spec.prompts
        if name is None:
            return self._spec.default_prompt
        if name not in prompts:
            raise RequestError(f"prompt_name is not among the model's prompts: {', '.join(prompts) or 'it has none'}")
        return prompts[name]


def _check_range(name: str, value: int | None, maximum: int) -> None:
    if value is not None and not (type(value) is int and 1 <= value <= maximum):
        raise RequestError(f"{name} must be an integer from 1 to {maximum}")
