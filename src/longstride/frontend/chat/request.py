"""A chat as a client asks for it, and as the model is prompted for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from longstride.engine.protocol import ImageInput, ReasoningState
from longstride.frontend.tool_calling.tools import Tools


@dataclass(frozen=True)
class Chat:
    """A chat request, before it is checked and rendered."""

    messages: Sequence[Mapping[str, Any]]  # in the form of OpenAI's chat API
    variables: Mapping[str, Any] | None = None  # for the chat template
    tools: Tools = field(default_factory=Tools)
    continue_final_message: bool = False  # the output goes on from the last message, which is the assistant's
    documents: Sequence[Mapping[str, Any] | str] = ()  # for retrieval-augmented generation: a title and a text each


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered chat, with what the parsers and the grammars must know about it."""

    token_ids: list[int]
    reasoning_state: ReasoningState  # in which the output starts
    tools: Tools
    continue_final_message: bool
    images: tuple[ImageInput, ...] = ()  # in the order of their tokens, which `ImageProcessor.locate` finds
    text: str = ""  # in which a client's text can no longer be told from control tokens


def with_enable_thinking(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy in which `thinking`, as DeepSeek's clients call it, also sets `enable_thinking`."""
    thinking = variables.get("thinking")
    if isinstance(thinking, bool):
        return {"enable_thinking": thinking, **variables}
    return dict(variables)
