"""Turns a chat into the token ids of its prompt."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from longstride.config.options import EngineOptions
from longstride.errors import RequestError
from longstride.frontend.chat.control_tokens import control_tokens, result_tokens
from longstride.frontend.chat.documents import all_have_text, plain_documents, with_documents_in_text
from longstride.frontend.chat.messages import Message, plain_messages
from longstride.frontend.chat.request import Chat, ChatPrompt, with_enable_thinking
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.chat.tool_prompt import with_calls_for_template, with_tools_in_text
from longstride.frontend.escaping import Escaper, unescape
from longstride.frontend.parsers.output_format import OutputFormat
from longstride.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatRenderer:
    """All that a client sends is escaped first. Only what is written after that can hold control tokens."""

    tokenizer: Tokenizer
    template: ChatTemplate
    markup: OutputFormat
    options: EngineOptions

    def __post_init__(self) -> None:
        self.template.refuse_other_text()

    def render(self, chat: Chat, context_length: int | None) -> ChatPrompt:
        self.tokenizer.require_vocabulary("chat")
        messages = plain_messages(chat.messages, self.template.part_separator)
        try:
            messages = [self._escape_message(message) for message in messages]
            tools = self._escaper.escape([tool.definition for tool in chat.tools.offered.values()])
            variables = self._variables(chat)
        except RecursionError:
            raise RequestError("the chat holds a value that is nested too deeply; flatten it") from None

        documents = plain_documents(variables.pop("documents", None) or ())
        if documents and self.template.shows_documents and all_have_text(documents):
            variables["documents"] = documents
        elif documents:
            messages = with_documents_in_text(messages, documents)
        messages = with_calls_for_template(messages, self.markup.form)
        if not self.markup.template_has_tools:
            messages, tools = with_tools_in_text(messages, tools), []
        variables["tools"] = tools or None

        prompt = self.template.render_plain(messages, variables, continued=chat.continued)
        token_ids = self.tokenizer.encode_escaped(self._result_escaper.keep_needed_escapes(prompt), context_length)
        begun = messages[-1]["content"] if chat.continued else ""
        thinking = self.markup.thinking_after(unescape(prompt), unescape(begun))
        return ChatPrompt(token_ids, thinking, chat.tools, chat.continued)

    def _escape_message(self, message: Message) -> Message:
        """The role is one of ours, and some templates build a token from it."""
        escaper = self._result_escaper if message["role"] == "tool" else self._escaper
        escaped: Message = escaper.escape(message)
        escaped["role"] = message["role"]
        return escaped

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """The operator's defaults are trusted as the template is."""
        requested = with_enable_thinking(chat.variables or {})
        if chat.documents:
            requested["documents"] = plain_documents(chat.documents) + plain_documents(requested.get("documents") or ())
        defaults = with_enable_thinking(self.options.default_chat_template_kwargs or {})
        return {**defaults, **self._escaper.escape(requested)}

    @cached_property
    def _control_tokens(self) -> set[str]:
        return control_tokens(self.tokenizer, self.template)

    @cached_property
    def _escaper(self) -> Escaper:
        return self._new_escaper(self._control_tokens)

    @cached_property
    def _result_escaper(self) -> Escaper:
        """The one for tools' results, which knows all the tokens that the other does."""
        return self._new_escaper(self._control_tokens | result_tokens(self.tokenizer))

    def _new_escaper(self, tokens: Collection[str]) -> Escaper:
        return Escaper(tokens, self.template.literals(), self.template.separators())
