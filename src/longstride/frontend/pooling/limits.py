"""The length of an input that is embedded or scored."""

from collections.abc import Sized

from longstride.checkpoint.sentence_transformers import TaskSpec
from longstride.engine.protocol import EngineInfo
from longstride.errors import PromptTooLongError


def max_input_tokens(spec: TaskSpec, info: EngineInfo) -> int:
    max_prompt_tokens = info.max_model_len - 1
    return min(spec.max_tokens or max_prompt_tokens, max_prompt_tokens)


def check_length(token_ids: Sized, max_tokens: int, advice: str) -> None:
    if len(token_ids) > max_tokens:
        raise PromptTooLongError(f"an input is too long: {len(token_ids)} tokens > {max_tokens}; {advice}")
