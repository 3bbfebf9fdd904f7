"""Renders conversations with a model's Jinja template, in a sandbox."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError, RequestError
from longstride.frontend.chat.built_in_templates import built_in_template
from longstride.frontend.chat.efforts import EFFORTS, with_nearest_effort
from longstride.frontend.chat.messages import Message, plain_messages, with_a_user_message, with_one_system_message
from longstride.frontend.chat.template_files import file_template, is_template_text, stored_template
from longstride.frontend.escaping import unescape

_TRAILING_SPACES = re.compile(r"[ \t]+$", re.MULTILINE)


class ChatTemplate:
    """The given template (a file, or its text), else ours for the model, else its own. Completions need none."""

    def __init__(self, source: ModelSource, named_tokens: Mapping[str, str], given: str | Path | None = None) -> None:
        self._model_name = source.name
        self._named_tokens = named_tokens
        self._environment = _new_environment()
        self._name = "the chat template"
        self.part_separator = ""
        self.text: str | None
        if isinstance(given, str) and is_template_text(given):
            self.text = given.removeprefix("\ufeff")
            self.require()
        elif given is not None:
            self._name = f"the chat template {given}"
            self.text = file_template(Path(given).expanduser())
            self.require()
            if Path(given).suffix.lower() != ".json":
                self._refuse_stray_spaces(self.text)
        elif built_in := built_in_template(source):
            self.text = built_in.text
            self.part_separator = built_in.part_separator
            self._environment.globals.update(built_in.constants)
        else:
            self.text = stored_template(source)
        self._is_given = given is not None

    def require(self) -> None:
        """Raises if there is no template that compiles."""
        _ = self._template

    def refuse_other_text(self) -> None:
        """Raises if what was given is no chat template. Any text compiles, and would be every chat's whole prompt."""
        if self._is_given and not any(name.name == "messages" for name in self._syntax.find_all(nodes.Name)):
            raise LongstrideError(f"{self._name} never reads `messages`; give --chat-template a model's Jinja template")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        *,
        continued: bool = False,
    ) -> str:
        """As `render_plain`, for messages in any of the forms that clients send."""
        return self.render_plain(plain_messages(messages, self.part_separator), variables or {}, continued=continued)

    def render_plain(self, messages: list[Message], variables: Mapping[str, Any], *, continued: bool = False) -> str:
        """The prompt that asks for the assistant's next turn, or if `continued` for the rest of its last one."""
        self.require()
        if not self._takes_late_system:
            messages = with_one_system_message(messages)
        if self._needs_user:
            messages = with_a_user_message(messages)
        if variables.get("reasoning_effort") is None:
            variables = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        else:
            variables = with_nearest_effort(variables, self._accepted_efforts)
        if not continued:
            return self._render(messages, variables)
        last = messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last:
            raise RequestError("only an assistant's message without tool calls can be continued; end with one")
        end = uuid.uuid4().hex
        messages = [*messages[:-1], last | {"content": last["content"] + end}]
        prompt, found, _ = self._render(messages, {**variables, "add_generation_prompt": False}).partition(end)
        if not found:
            raise RequestError("the chat template leaves out the last message, so it cannot be continued")
        return prompt

    @cached_property
    def shows_documents(self) -> bool:
        text = "the document speaks"
        return text in (self._probe(["user"], {"documents": [{"title": "a title", "text": text}]}) or "")

    def literals(self) -> set[str]:
        """The texts that the template itself spells."""
        constants = {node.value for node in self._syntax.find_all(nodes.Const) if isinstance(node.value, str)}
        return constants | {node.data for node in self._syntax.find_all(nodes.TemplateData)}

    def separators(self) -> set[str]:
        """The texts that the template cuts out of others, with `split` or `replace`."""
        found = set()
        for node in self._syntax.find_all((nodes.Call, nodes.Filter)):
            match node:
                case nodes.Call(node=nodes.Getattr(attr="split" | "replace"), args=[nodes.Const(value=str(text)), *_]):
                    found.add(text)
                case nodes.Filter(name="replace", args=[nodes.Const(value=str(text)), *_]):
                    found.add(text)
        return found - {""}

    def _render(
        self, messages: list[Message], variables: Mapping[str, Any], template: jinja2.Template | None = None
    ) -> str:
        template = template or self._template
        given = {name: value for name, value in variables.items() if name not in template.globals}
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return template.render({**self._named_tokens, **defaults, **given, "messages": messages})
        except Exception as error:  # a template is a program, and fails in any of Python's ways
            raise RequestError(f"the chat template refused these messages: {unescape(str(error))}") from None

    @cached_property
    def _takes_late_system(self) -> bool:
        return self._shows("user", "system")

    @cached_property
    def _needs_user(self) -> bool:
        return not self._shows("system")

    @cached_property
    def _accepted_efforts(self) -> set[str]:
        prompts = {each: self._probe(["user"], {"reasoning_effort": each, "enable_thinking": True}) for each in EFFORTS}
        return {effort for effort, prompt in prompts.items() if prompt is not None}

    def _shows(self, *roles: str) -> bool:
        """Whether the last of such messages reaches the prompt."""
        return f"the {roles[-1]} speaks" in (self._probe(roles, {}) or "")

    def _probe(
        self, roles: Sequence[str], variables: Mapping[str, Any], template: jinja2.Template | None = None
    ) -> str | None:
        """The prompt of a chat with these roles, or None if the template refuses it."""
        messages = [{"role": role, "content": f"the {role} speaks"} for role in roles]
        try:
            return self._render(messages, variables, template)
        except RequestError:
            return None

    def _refuse_stray_spaces(self, text: str) -> None:
        """Raises if unseen spaces at the end of a line reach a prompt, since nothing says whether they are meant."""
        roles = ("user", "assistant", "user")
        prompt = self._probe(roles, {})

        def stripping_matters(end: int) -> bool:
            stripped = _TRAILING_SPACES.sub("", text[:end]) + text[end:]
            return self._probe(roles, {}, self._environment.from_string(stripped)) != prompt

        ends = [spaces.end() for spaces in _TRAILING_SPACES.finditer(text)]
        if ends and stripping_matters(ends[-1]):
            first = next(filter(stripping_matters, ends), ends[-1])
            line = text.count("\n", 0, first) + 1
            raise LongstrideError(
                f"{self._name} has spaces at the end of line {line}, which would reach every prompt; "
                "remove them, or write them as {{ ' ' }}"
            )

    @cached_property
    def _syntax(self) -> nodes.Template:
        self.require()
        return self._environment.parse(self.text or "")

    @cached_property
    def _template(self) -> jinja2.Template:
        if self.text is None:
            raise RequestError(f"{self._model_name} has no chat template; give one with --chat-template")
        try:
            return self._environment.from_string(self.text)
        except jinja2.TemplateSyntaxError as error:
            raise RequestError(
                f"{self._name} has an error in line {error.lineno} ({error.message}); "
                "give a valid one with --chat-template"
            ) from None


def _new_environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)
