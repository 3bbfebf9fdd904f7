"""Shows a `thinking` part of the system message between the model's reasoning markers.

Mistral's system prompts teach the reasoning's format so. A mark stands for each marker until the text is escaped.
"""

import uuid

from longstride.frontend.chat.content_parts import reasoning_of_part
from longstride.frontend.tool_calling.reasoning_formats import ReasoningFormat

_START_MARK = str(uuid.uuid4().int)
_END_MARK = str(uuid.uuid4().int)


def mark_system_thinking(messages: object) -> object:
    """Takes messages as a client sent them, and turns the leading system message's thinking parts into text."""
    match messages:
        case [{"role": "system" | "developer" as role, "content": [*parts], **other_keys}, *rest]:
            system = {**other_keys, "role": role, "content": [_mark_part(part) for part in parts]}
            return [system, *rest]
    return messages


def write_thinking_markers(prompt: str, reasoning_format: ReasoningFormat) -> str:
    return prompt.replace(_START_MARK, reasoning_format.start_marker).replace(_END_MARK, reasoning_format.end_marker)


def _mark_part(part: object) -> object:
    thinking = reasoning_of_part(part)
    return part if thinking is None else f"{_START_MARK}{thinking}{_END_MARK}"
