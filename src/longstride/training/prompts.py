"""Tokenizes the training prompts."""

import logging
from itertools import chain
from typing import NamedTuple

import numpy as np

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.datasets.prompt_files import PromptBody
from longstride.frontend.front_end import FrontEnd
from longstride.training.completions import TokenIds
from longstride.training.distributed import World
from longstride.training.recipe import Recipe

log = logging.getLogger("longstride")


class _Encoded(NamedTuple):
    """What one process tells the others about a prompt. A prompt that is too long has neither field."""

    token_ids: TokenIds | None = None
    error: str | None = None


def encode_prompts(front_end: FrontEnd, prompts: list[PromptBody], recipe: Recipe, world: World) -> list[TokenIds]:
    """Returns the distinct prompts that are short enough, shuffled. A repeat could be both held out and trained on."""
    max_len = min(recipe.max_prompt_tokens, front_end.info.max_model_len - 2)
    start = len(prompts) * world.rank // world.size
    end = len(prompts) * (world.rank + 1) // world.size
    by_rank = world.all_gather([_encode(front_end, prompt, max_len) for prompt in prompts[start:end]])

    by_bytes = {}
    num_too_long = 0
    for number, encoded in enumerate(chain(*by_rank), 1):
        if encoded.error is not None:
            raise LongstrideError(f"prompt {number} of --prompts: {encoded.error}")
        if encoded.token_ids is None:
            num_too_long += 1
        else:
            by_bytes[encoded.token_ids.tobytes()] = encoded.token_ids

    distinct = list(by_bytes.values())
    if num_too_long:
        log.warning("left out %d prompts of more than %d tokens; see --max-prompt-tokens", num_too_long, max_len)
    if len(distinct) < 2:
        raise LongstrideError(f"--prompts has {len(distinct)} distinct prompts that fit; give at least 2, or thousands")
    order = np.random.RandomState(recipe.seed).permutation(len(distinct))
    return [distinct[index] for index in order]


def _encode(front_end: FrontEnd, prompt: PromptBody, max_len: int) -> _Encoded:
    try:
        token_ids = _tokenize(front_end, prompt)
        if len(token_ids) > max_len:
            return _Encoded()
        front_end.request_builder.build(token_ids, SamplingParams(seed=0))  # only for its checks
    except RequestError as error:
        if "messages" in prompt and not front_end.template.text:
            return _Encoded(error=f"{error}; with --prompt-style raw, text needs no chat template")
        return _Encoded(error=str(error))
    return _Encoded(np.array(token_ids, np.int32))


def _tokenize(front_end: FrontEnd, prompt: PromptBody) -> list[int]:
    if "messages" in prompt:
        return front_end.inputs.encode_chat(prompt["messages"], any_length=True)
    if isinstance(prompt["prompt"], str):
        return front_end.tokenizer.encode(prompt["prompt"])
    return list(prompt["prompt"])
