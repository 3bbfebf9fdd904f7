"""Keeps the assistant's text beside its tool calls, where a template shows only the calls, as some of Mistral's do."""

import uuid

from longstride.frontend.chat.messages import Message


class CallTexts:
    """Takes those texts out of the messages, and puts each into the prompt where the model wrote it: before its calls.

    A message of its own would show the model a turn that ends before its calls. A sentinel in front of the first call's
    name finds the place.
    """

    def __init__(self) -> None:
        self._sentinel = uuid.uuid4().hex
        self._texts: list[str] = []

    def take_from(self, message: Message) -> Message:
        if "tool_calls" not in message or not message["content"]:
            return message

        first_call, *other_calls = message["tool_calls"]
        function = first_call["function"]
        marked_name = f"{self._sentinel}{len(self._texts)}{self._sentinel}{function['name']}"
        self._texts.append(message["content"])
        marked_call = first_call | {"function": function | {"name": marked_name}}
        return message | {"content": "", "tool_calls": [marked_call, *other_calls]}

    def put_into(self, prompt: str, start_marker: str) -> str:
        """`start_marker` is what the template writes before a message's calls."""
        if not self._texts:
            return prompt

        *pieces, rest = prompt.split(self._sentinel)
        texts = dict(enumerate(self._texts))
        restored = []
        for before_name, index in zip(pieces[::2], pieces[1::2], strict=True):
            before_calls, marker, opening = before_name.rpartition(start_marker)
            text = texts.pop(int(index), "")  # a template may write a name twice
            restored += [before_calls, text, marker, opening]
        return "".join([*restored, rest])
