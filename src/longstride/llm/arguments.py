"""Reads the forms in which `LLM` takes its prompts, conversations and sampling parameters."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from longstride.config.sampling_params import SamplingParams
from longstride.errors import RequestError
from longstride.frontend.images.prompt import ImagePrompt
from longstride.frontend.input_processor import AnyPrompt, Prompt

Conversation = Sequence[Mapping[str, Any]]
PromptDict = Mapping[str, Any]  # as in vLLM: `prompt` or `prompt_token_ids`, and perhaps `multi_modal_data`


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


def params_for_each_prompt(params: object, num_prompts: int) -> Sequence[SamplingParams]:
    if params is None:
        params = SamplingParams()
    if isinstance(params, SamplingParams):
        return [params] * num_prompts

    if isinstance(params, Sequence) and len(params) == num_prompts:
        are_all_params = all(isinstance(each, SamplingParams) for each in params)
        if are_all_params:
            return params
    raise RequestError(f"sampling_params must be one SamplingParams, or a list of {num_prompts}: one for each prompt")


def with_priorities(all_params: Sequence[SamplingParams], priorities: object) -> list[SamplingParams]:
    if not isinstance(priorities, Sequence) or len(priorities) != len(all_params):
        raise RequestError(f"priority must be a list of {len(all_params)} integers: one for each prompt")
    return [replace(params, priority=priority) for params, priority in zip(all_params, priorities, strict=True)]
