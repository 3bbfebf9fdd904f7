"""Renders chats with a model's Jinja template, and adapts them to what that template accepts."""

import re
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.builtin_templates import find_builtin_template
from longstride.frontend.chat.image_marks import IMAGE_MARK, make_mark, split_at_marks
from longstride.frontend.chat.jinja_sandbox import new_environment
from longstride.frontend.chat.messages import (
    Message,
    alternate_turns,
    ensure_user_message,
    fill_empty_replies,
    merge_system_messages,
    move_system_message,
    normalize_messages,
)
from longstride.frontend.chat.reasoning_effort import REASONING_EFFORTS, with_nearest_effort
from longstride.frontend.chat.template_files import is_template_text, read_model_template, read_template_file
from longstride.frontend.tokenization.escaping import unescape

_DEFAULT_VARIABLES = {"tools": None, "documents": None, "add_generation_prompt": True}
_TRAILING_SPACES = re.compile(r"[ \t]+$", re.MULTILINE)


class ChatTemplate:
    """The template that the user gives (a file, or its text), else ours for the model, else the model's own.

    A template that the user gives is checked at once. Completions need none, so any other is compiled on first use.
    What a template accepts is found out by *probes*: small chats that are rendered to see what reaches the prompt.
    """

    def __init__(self, source: ModelSource, named_tokens: Mapping[str, str], given: str | Path | None = None) -> None:
        self.text: str | None = None
        self.part_separator = ""  # between the text parts of one message
        self._model_name = source.name
        self._named_tokens = named_tokens
        self._environment = new_environment()
        self._name = "the chat template"  # in errors
        self._is_given = given is not None
        self._shows_images_by_role: dict[str, bool] = {}

        if given is None:
            self._load_for_model(source)
        elif isinstance(given, str) and is_template_text(given):
            self.text = given.removeprefix("\ufeff")
            self.check_compiles()
        else:
            self._load_file(given)

    def check_compiles(self) -> None:
        """Raises `RequestError` if there is no template that compiles."""
        _ = self._compiled

    def check_reads_messages(self) -> None:
        """Refuses a given text that is no chat template. Any text compiles, and would be every chat's whole prompt."""
        if not self._is_given:
            return
        variables = {node.name for node in self._syntax_tree.find_all(nodes.Name)}
        if "messages" not in variables:
            raise LongstrideError(f"{self._name} never reads `messages`; give --chat-template a model's Jinja template")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
    ) -> str:
        """Does what `render_normalized` does, for messages in any of the forms that clients send."""
        normalized = normalize_messages(messages, self.part_separator)
        return self.render_normalized(normalized, variables or {}, continue_final_message=continue_final_message)

    def render_normalized(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        *,
        continue_final_message: bool = False,
        image_placeholder: str | None = None,
    ) -> str:
        """Returns the prompt that asks for the assistant's next turn, or for the rest of its last one.

        `image_placeholder` is needed if the messages hold image marks. The prompt has it in place of each.
        """
        self.check_compiles()
        messages = self._adapt_roles(messages)
        if image_placeholder:
            messages = [self._show_images(message, image_placeholder) for message in messages]

        if variables.get("reasoning_effort") is None:
            variables = dict(variables)
            variables.pop("reasoning_effort", None)
        else:
            variables = with_nearest_effort(variables, self._accepted_efforts)

        if continue_final_message:
            return self._render_unfinished(messages, variables)
        return self._render(self._compiled, messages, variables)

    def render_as_given(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Renders messages that are no chat, such as a reranker's query and document, and adapts nothing."""
        return self._run(self._compiled, messages, variables)

    @cached_property
    def shows_documents(self) -> bool:
        """Whether the variable `documents` reaches the prompt."""
        document = {"title": "a title", "text": _probe_text("document")}
        prompt = self._probe(self._compiled, ["user"], {"documents": [document]})
        return prompt is not None and document["text"] in prompt

    def drops_text_beside_calls(self, start_marker: str) -> bool:
        """Says whether an assistant's calls reach the prompt after this marker, but without the message's content."""
        function = {"name": "probed_tool", "arguments": {}}
        call = {"id": "123456789", "type": "function", "function": function}  # Mistral's templates want nine characters
        text = _probe_text("assistant")
        prompt = self._probe_content("assistant", text, tool_calls=[call])
        _, _, calls = prompt.partition(start_marker)
        return "probed_tool" in calls and text not in prompt

    def literals(self) -> set[str]:
        """Returns the texts that the template itself spells."""
        literals = {node.data for node in self._syntax_tree.find_all(nodes.TemplateData)}
        for constant in self._syntax_tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                literals.add(constant.value)
        return literals

    def separators(self) -> set[str]:
        """Returns the texts that the template cuts out of others, with `split` or `replace`."""
        separators = set()
        for node in self._syntax_tree.find_all((nodes.Call, nodes.Filter)):
            match node:
                case nodes.Call(node=nodes.Getattr(attr="split" | "replace"), args=[nodes.Const(value=str(text)), *_]):
                    separators.add(text)
                case nodes.Filter(name="replace", args=[nodes.Const(value=str(text)), *_]):
                    separators.add(text)
        return separators - {""}

    def _load_for_model(self, source: ModelSource) -> None:
        builtin = find_builtin_template(source)
        if builtin is None:
            self.text = read_model_template(source)
            return
        self.text = builtin.text
        self.part_separator = builtin.part_separator
        self._environment.globals.update(builtin.constants)

    def _load_file(self, file: str | Path) -> None:
        path = Path(file).expanduser()
        self._name = f"the chat template {file}"
        self.text = read_template_file(path)
        self.check_compiles()
        if path.suffix.lower() != ".json":
            self._check_trailing_spaces(self.text)

    def _check_trailing_spaces(self, text: str) -> None:
        """Refuses invisible spaces at the end of a line that reach a prompt, since nothing says if they are meant."""
        roles = ("user", "assistant", "user")
        prompt = self._probe(self._compiled, roles)

        def stripping_changes_prompt(end: int) -> bool:
            stripped_text = _TRAILING_SPACES.sub("", text[:end]) + text[end:]
            stripped_template = self._environment.from_string(stripped_text)
            return self._probe(stripped_template, roles) != prompt

        line_ends = [spaces.end() for spaces in _TRAILING_SPACES.finditer(text)]
        if not line_ends or not stripping_changes_prompt(line_ends[-1]):
            return

        first_end = next(filter(stripping_changes_prompt, line_ends), line_ends[-1])
        line_number = text.count("\n", 0, first_end) + 1
        raise LongstrideError(
            f"{self._name} has spaces at the end of line {line_number}, which would reach every prompt; "
            "remove them, or write them as {{ ' ' }}"
        )

    def _adapt_roles(self, messages: list[Message]) -> list[Message]:
        """Brings the roles into an order in which the template shows every message."""
        if self._needs_alternating_turns or not self._accepts_late_system_message:
            messages = merge_system_messages(messages)
        if self._needs_alternating_turns or self._needs_user_message:
            messages = ensure_user_message(messages)

        if self._refuses_system_message:
            messages = move_system_message(messages, to_last_user=False)
        elif self._drops_system_message_after_a_reply and messages[-1]["role"] != "user":
            messages = move_system_message(messages, to_last_user=True)
        if self._needs_alternating_turns:
            messages = alternate_turns(messages)
        return fill_empty_replies(messages) if self._refuses_empty_reply else messages

    def _show_images(self, message: Message, placeholder: str) -> Message:
        """Leaves an image to the template if it writes one for this role, and otherwise writes it into the text."""
        content = message["content"]
        if not IMAGE_MARK.search(content):
            return message

        role = message["role"]
        if role not in self._shows_images_by_role:
            prompt = self._probe_content(role, split_at_marks(make_mark(0)))
            self._shows_images_by_role[role] = placeholder in prompt

        if self._shows_images_by_role[role]:
            return message | {"content": split_at_marks(content)}
        return message | {"content": placeholder.join(IMAGE_MARK.split(content))}

    def _render_unfinished(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Renders a chat up to the end of its last message's content, which a sentinel finds in the prompt."""
        *earlier, last = messages
        if last["role"] != "assistant" or "tool_calls" in last:
            raise RequestError("only an assistant's message without tool calls can be continued; end with one")

        sentinel = uuid.uuid4().hex
        last = last | {"content": last["content"] + sentinel}
        variables = {**variables, "add_generation_prompt": False}
        prompt = self._render(self._compiled, [*earlier, last], variables)
        if sentinel not in prompt:
            raise RequestError("the chat template leaves out the last message, so it cannot be continued")
        return prompt[: prompt.index(sentinel)]

    def _render(self, template: jinja2.Template, messages: list[Message], variables: Mapping[str, Any]) -> str:
        if self._needs_thinking_parts:
            messages = [_with_thinking_part(message) for message in messages]
        if self._needs_content_parts:
            messages = [_with_content_parts(message) for message in messages]
        return self._run(template, messages, variables)

    def _run(self, template: jinja2.Template, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """A request's variables replace neither the messages nor the template's functions and constants."""
        all_variables: dict[str, Any] = {**self._named_tokens, **_DEFAULT_VARIABLES}
        for name, value in variables.items():
            if name not in template.globals:
                all_variables[name] = value
        all_variables["messages"] = messages

        try:
            return template.render(all_variables)
        except Exception as error:  # a template is a program, and fails in any of Python's ways
            raise RequestError(f"the chat template refused these messages: {unescape(str(error))}") from None

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Some templates of vision models read only lists of parts, and show a string as no text at all."""
        text = _probe_text("parts")
        if text in self._probe_content("user", text):
            return False
        return text in self._probe_content("user", split_at_marks(text))

    @cached_property
    def _needs_thinking_parts(self) -> bool:
        """Ministral 3's template reads earlier reasoning only from a part of the content."""
        thought = _probe_text("thought") + "\n."  # a template that prints the list itself escapes the newline
        text = _probe_text("assistant")
        if thought in self._probe_content("assistant", text, reasoning_content=thought):
            return False
        message = _with_thinking_part({"role": "assistant", "content": text, "reasoning_content": thought})
        return thought in self._probe_content("assistant", message["content"])

    def _probe_content(self, role: str, content: object, **fields: object) -> str:
        """Returns the prompt of a chat that ends in a message with this content, or "" if the template refuses it."""
        messages: list[Message] = [{"role": role, "content": content, **fields}]
        if role != "user":
            messages.insert(0, {"role": "user", "content": _probe_text("user")})
        try:
            return self._run(self._compiled, messages, {})
        except RequestError:
            return ""

    @cached_property
    def _accepts_late_system_message(self) -> bool:
        return self._shows_last_message(["user", "system"])

    @cached_property
    def _needs_user_message(self) -> bool:
        return not self._shows_last_message(["system"])

    @cached_property
    def _needs_alternating_turns(self) -> bool:
        return self._shows_last_message(["user"]) and self._probe(self._compiled, ["user", "user"]) is None

    @cached_property
    def _refuses_system_message(self) -> bool:
        return self._shows_last_message(["user"]) and self._probe(self._compiled, ["system", "user"]) is None

    @cached_property
    def _refuses_empty_reply(self) -> bool:
        return bool(self._probe_content("assistant", " ")) and not self._probe_content("assistant", "")

    @cached_property
    def _drops_system_message_after_a_reply(self) -> bool:
        """Some of Mistral's templates write it into the last message, and only if that is the user's."""
        before_reply = self._probe(self._compiled, ["system", "user"])
        after_reply = self._probe(self._compiled, ["system", "user", "assistant"])
        if before_reply is None or after_reply is None:
            return False
        return _probe_text("system") in before_reply and _probe_text("system") not in after_reply

    @cached_property
    def _accepted_efforts(self) -> set[str]:
        accepted = set()
        for effort in REASONING_EFFORTS:
            prompt = self._probe(self._compiled, ["user"], {"reasoning_effort": effort, "enable_thinking": True})
            if prompt is not None:
                accepted.add(effort)
        return accepted

    def _shows_last_message(self, roles: Sequence[str]) -> bool:
        prompt = self._probe(self._compiled, roles)
        return prompt is not None and _probe_text(roles[-1]) in prompt

    def _probe(
        self, template: jinja2.Template, roles: Sequence[str], variables: Mapping[str, Any] | None = None
    ) -> str | None:
        """Returns the prompt of a chat with these roles, or None if the template refuses it."""
        messages = [{"role": role, "content": _probe_text(role)} for role in roles]
        try:
            return self._render(template, messages, variables or {})
        except RequestError:
            return None

    @cached_property
    def _syntax_tree(self) -> nodes.Template:
        self.check_compiles()
        return self._environment.parse(self.text or "")

    @cached_property
    def _compiled(self) -> jinja2.Template:
        if self.text is None:
            raise RequestError(f"{self._model_name} has no chat template; give one with --chat-template")
        try:
            return self._environment.from_string(self.text)
        except jinja2.TemplateSyntaxError as error:
            raise RequestError(
                f"{self._name} has an error in line {error.lineno} ({error.message}); "
                "give a valid one with --chat-template"
            ) from None


def _with_content_parts(message: Message) -> Message:
    if not isinstance(message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_thinking_part(message: Message) -> Message:
    if message["role"] != "assistant" or not message.get("reasoning_content"):
        return message
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}


def _probe_text(speaker: str) -> str:
    return f"the {speaker} speaks"
