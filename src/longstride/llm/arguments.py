"""Reads the forms in which `LLM` takes its prompts, conversations and sampling parameters."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import UpdateWeights
from longstride.errors import RequestError
from longstride.frontend.images.prompt import ImagePrompt
from longstride.frontend.input_processor import AnyPrompt, Prompt
from longstride.llm.sampling import params_for_each_prompt

Conversation = Sequence[Mapping[str, Any]]
PromptDict = Mapping[str, Any]  # as in vLLM: `prompt` or `prompt_token_ids`, and perhaps `multi_modal_data`
Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


def as_prompts(prompts: object) -> list[AnyPrompt]:
    """Returns a batch, whether one prompt or several were given."""
    if isinstance(prompts, Mapping):
        return [_read_prompt_dict(prompts)]
    items = _as_text_or_list(prompts)
    if isinstance(items, str):
        return [items]
    if items and isinstance(items[0], Integral):
        return [items]
    return [_read_prompt_dict(each) if isinstance(each, Mapping) else _as_text_or_list(each) for each in items]


def _read_prompt_dict(fields: PromptDict) -> Prompt | ImagePrompt:
    keys = fields.keys() - {"multi_modal_data"}
    if keys not in ({"prompt"}, {"prompt_token_ids"}):
        raise RequestError(
            "a prompt must be a string or a list of token ids, or a dict with one of them as prompt or "
            "prompt_token_ids, and no other key but multi_modal_data"
        )
    prompt = _as_text_or_list(fields[keys.pop()])

    media = fields.get("multi_modal_data") or {}
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise RequestError('multi_modal_data must look like {"image": ...}; video and audio are not supported')
    images = media.get("image", [])
    if not isinstance(images, list | tuple):
        images = [images]
    return ImagePrompt(prompt, images) if images else prompt


def _as_text_or_list(value: Any) -> str | list[Any]:
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping | bytes) or not isinstance(value, Iterable):
        raise RequestError(f"a prompt must be a string or a list of token ids, not {type(value).__name__}")
    return list(value)


def as_conversations(messages: Any) -> Sequence[Any]:
    """Returns a batch, whether one conversation or several were given."""
    has_items = isinstance(messages, list | tuple) and len(messages) > 0
    if has_items and isinstance(messages[0], list | tuple):
        return list(messages)
    return [messages]


def as_one_prompt(prompt: object) -> AnyPrompt:
    batch = as_prompts(prompt)
    if len(batch) != 1:
        raise RequestError("a stream takes one prompt")
    return batch[0]


def split_rollouts(
    rollouts: object, prompt_lengths: Sequence[int], params: object
) -> tuple[list[AnyPrompt], list[SamplingParams]]:
    """Returns each rollout's prompt, with the parameters that score the rest of it."""
    batch = as_prompts(rollouts)
    if not isinstance(prompt_lengths, Sequence) or len(prompt_lengths) != len(batch):
        raise RequestError(f"prompt_lengths must be a list of {len(batch)} integers: one for each rollout")

    prompts: list[AnyPrompt] = []
    all_params: list[SamplingParams] = []
    for token_ids, length, each in zip(batch, prompt_lengths, params_for_each_prompt(params, len(batch)), strict=True):
        if not isinstance(token_ids, list) or not isinstance(length, Integral) or not 0 < length < len(token_ids):
            raise RequestError(
                "a rollout must be a list of token ids, with at least one in its prompt and one after it"
            )
        prompts.append(token_ids[:length])
        all_params.append(
            replace(each, n=1, stop=None, logprobs=each.logprobs or 0, forced_token_ids=token_ids[length:])
        )
    return prompts, all_params


def as_update(weights: object) -> UpdateWeights:
    """Reads a model's folder, a state dict, or pairs of a name and a tensor."""
    if isinstance(weights, str | os.PathLike):
        return UpdateWeights(path=os.fspath(weights))
    try:
        return UpdateWeights(tensors=dict(weights))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise RequestError("weights must be a model's folder, its state_dict() or its named_parameters()") from None
