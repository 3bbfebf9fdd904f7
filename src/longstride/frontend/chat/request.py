"""A chat as a client asks for it, and as the model is prompted for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from longstride.engine.protocol import ReasoningState
from longstride.frontend.tools import Tools


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]  # in the form of OpenAI's chat API
    variables: Mapping[str, Any] | None = None  # for the template
    tools: Tools = field(default_factory=Tools)
    continued: bool = False  # the answer goes on from the last message, which is the assistant's
    documents: Sequence[Mapping[str, Any] | str] = ()  # for retrieval-augmented generation: a title and a text each


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    thinking: ReasoningState
    tools: Tools
    continued: bool


def with_enable_thinking(variables: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSeek's clients call that variable `thinking`."""
    thinking = variables.get("thinking")
    return {"enable_thinking": thinking, **variables} if isinstance(thinking, bool) else dict(variables)
