"""Turns a chat into the token ids of its prompt."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from longstride.config.options import EngineOptions
from longstride.errors import RequestError
from longstride.frontend.chat.call_texts import CallTexts
from longstride.frontend.chat.chat_images import ChatImages
from longstride.frontend.chat.control_tokens import find_control_tokens, find_tool_result_tokens
from longstride.frontend.chat.documents import has_text, inline_documents, normalize_documents
from longstride.frontend.chat.messages import Message, normalize_messages
from longstride.frontend.chat.reasoning_effort import with_nearest_effort
from longstride.frontend.chat.request import Chat, ChatPrompt, with_enable_thinking
from longstride.frontend.chat.system_thinking import mark_system_thinking, write_thinking_markers
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.chat.tool_prompt import adapt_tool_history, adapt_tools, inline_tools
from longstride.frontend.images.prompt import PromptImages
from longstride.frontend.parsers.output_format import OutputFormat
from longstride.frontend.tokenization.escaping import Escaper, unescape
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.frontend.tool_calling.formats import TOOL_FORMATS

if TYPE_CHECKING:
    from longstride.frontend.images.processor import ImageProcessor


@dataclass(frozen=True)
class ChatRenderer:
    """Renders and encodes chats so that a client's text stays text.

    All that a client sends is escaped first. Only what is written after that can hold control tokens.
    """

    tokenizer: Tokenizer
    template: ChatTemplate
    output_format: OutputFormat
    options: EngineOptions
    image_processor: "ImageProcessor | None" = None  # None if the model reads only text

    def __post_init__(self) -> None:
        self.template.check_reads_messages()

    def render(self, chat: Chat, context_length: int | None, cache_salt: str | None = None) -> ChatPrompt:
        """With a `context_length`, a prompt that is far longer is refused before most of it is encoded."""
        self.tokenizer.require_vocabulary("chat")
        images = None
        if self.image_processor:
            images = PromptImages(self.image_processor, context_length, cache_salt)
        messages = self._normalize(chat, images)
        image_inputs = images.inputs if images else ()

        try:
            messages = [self._escape_message(message) for message in messages]
            tools = [self._escaper.escape(tool.definition) for tool in chat.tools.offered.values()]
            variables = self._escaped_variables(chat)
        except RecursionError:
            raise RequestError("the chat holds a value that is nested too deeply; flatten it") from None

        # What the template cannot show is written into the messages.
        documents = normalize_documents(variables.pop("documents", None) or ())
        if documents:
            if self.template.shows_documents and all(map(has_text, documents)):
                variables["documents"] = documents
            else:
                messages = inline_documents(messages, documents)
        messages = adapt_tool_history(messages, self.output_format.tool_format_name)
        if self.output_format.template_has_tools:
            variables["tools"] = adapt_tools(tools, self.output_format.tool_format_name) or None
        else:
            variables["tools"] = None
            messages = inline_tools(messages, tools)

        call_texts = CallTexts()
        if self._drops_text_beside_calls:
            messages = [call_texts.take_from(message) for message in messages]

        prompt = self.template.render_normalized(
            messages,
            variables,
            continue_final_message=chat.continue_final_message,
            image_placeholder=images.placeholder if images else None,
        )
        prompt = call_texts.put_into(prompt, self._call_marker)
        prompt = write_thinking_markers(prompt, self.output_format.reasoning_format)
        prompt = self._tool_result_escaper.keep_needed_escapes(prompt)
        token_ids = self.tokenizer.encode_escaped(prompt, context_length)
        if images and image_inputs:
            token_ids = images.expand(token_ids)

        continued_text = messages[-1]["content"] if chat.continue_final_message else ""
        text = unescape(prompt)
        reasoning_state = self.output_format.reasoning_state_after(text, unescape(continued_text))
        return ChatPrompt(token_ids, reasoning_state, chat.tools, chat.continue_final_message, image_inputs, text)

    def _normalize(self, chat: Chat, images: PromptImages | None) -> list[Message]:
        """Returns messages whose contents are strings, with a mark for each image that it has added to `images`."""
        given = (
            mark_system_thinking(chat.messages) if self.output_format.reasoning_format.special_tokens else chat.messages
        )
        if images is None:
            return normalize_messages(given, self.template.part_separator)
        chat_images = ChatImages(images, self.options.max_images)
        messages = normalize_messages(given, self.template.part_separator, chat_images.mark)
        return chat_images.load(messages)

    def _escape_message(self, message: Message) -> Message:
        escaper = self._tool_result_escaper if message["role"] == "tool" else self._escaper
        escaped: Message = escaper.escape(message)
        escaped["role"] = message["role"]  # it is one of ours, and some templates build a token from it
        return escaped

    def _escaped_variables(self, chat: Chat) -> dict[str, Any]:
        """Returns the template's variables. The server's defaults are trusted as the template is, and not escaped."""
        requested = with_enable_thinking(chat.variables or {})
        if chat.documents:
            documents = normalize_documents(chat.documents)
            documents += normalize_documents(requested.get("documents") or ())
            requested["documents"] = documents

        defaults = with_enable_thinking(self.options.default_chat_template_kwargs or {})
        variables = {**defaults, **self._escaper.escape(requested)}
        known_efforts = self.output_format.reasoning_format.efforts
        if known_efforts and variables.get("reasoning_effort") is not None:
            return with_nearest_effort(variables, known_efforts)
        return variables

    @property
    def _call_marker(self) -> str:
        return TOOL_FORMATS[self.output_format.tool_format_name].start_marker

    @cached_property
    def _drops_text_beside_calls(self) -> bool:
        return self.template.drops_text_beside_calls(self._call_marker)

    @cached_property
    def _control_tokens(self) -> set[str]:
        tokens = find_control_tokens(self.tokenizer, self.template)
        if self.image_processor and self.image_processor.image_token_id in self.tokenizer.added_tokens:
            tokens.add(self.tokenizer.added_tokens[self.image_processor.image_token_id])
        return tokens

    @cached_property
    def _escaper(self) -> Escaper:
        return self._new_escaper(self._control_tokens)

    @cached_property
    def _tool_result_escaper(self) -> Escaper:
        """The escaper for tools' results, which also knows every token that the other one does."""
        return self._new_escaper(self._control_tokens | find_tool_result_tokens(self.tokenizer))

    def _new_escaper(self, tokens: Collection[str]) -> Escaper:
        return Escaper(tokens, self.template.literals(), self.template.separators())
