"""Errors that the user can mend. Each message is one line: the cause, then the way out."""

from typing import Self


class LongstrideError(Exception):
    """A model, option or machine that cannot be served."""


class RequestError(LongstrideError, ValueError):
    """A request that cannot be served. No other request is affected."""

    code: str | None = None  # OpenAI's name for this kind of error, if it has one


class PromptTooLongError(RequestError):
    """A prompt that leaves no room in the context for an output token."""

    code = "context_length_exceeded"

    @classmethod
    def of(cls, num_tokens: int | str, max_model_len: int) -> Self:
        """Agents look for Anthropic's words or for OpenAI's, and then compact their history."""
        return cls(
            f"the prompt is too long: {num_tokens} tokens > {max_model_len - 1}, since this model's maximum context "
            f"length is {max_model_len} tokens with the completion; shorten the prompt or raise --context-length"
        )


class ModelNotFoundError(RequestError):
    """A request for a model or an adapter that is not served."""

    code = "model_not_found"


class GenerationError(LongstrideError):
    """A valid request that the model could not compute. The fault is the server's; no other request is affected."""


def format_bytes(num_bytes: int) -> str:
    """Words a size for a message, in KiB, MiB or GiB."""
    for unit, unit_bytes in (("GiB", 2**30), ("MiB", 2**20)):
        if num_bytes >= unit_bytes:
            return f"{num_bytes / unit_bytes:.1f} {unit}"
    return f"{num_bytes / 2**10:.1f} KiB"
