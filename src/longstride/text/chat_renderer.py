"""Turns a chat into the token ids of its prompt."""

from dataclasses import dataclass

from longstride.engine.options import EngineOptions
from longstride.text.chat import Chat, ChatPrompt, with_enable_thinking
from longstride.text.chat_template import ChatTemplate
from longstride.text.markup import Markup
from longstride.text.messages import plain_messages
from longstride.text.tokenizer import Tokenizer
from longstride.text.tool_prompt import with_calls_for_template, with_tools_in_text


@dataclass(frozen=True)
class ChatRenderer:
    tokenizer: Tokenizer
    template: ChatTemplate
    markup: Markup
    options: EngineOptions

    def render(self, chat: Chat, context_length: int | None) -> ChatPrompt:
        self.tokenizer.require_vocabulary("chat")
        messages = plain_messages(chat.messages, self.template.part_separator)
        tools = [tool.definition for tool in chat.tools.offered.values()]
        messages = with_calls_for_template(messages, self.markup.form)
        if not self.markup.template_has_tools:
            messages, tools = with_tools_in_text(messages, tools), []
        defaults = with_enable_thinking(self.options.default_chat_template_kwargs or {})
        variables = {**defaults, **with_enable_thinking(chat.variables or {}), "tools": tools or None}
        text = self.template.render(messages, variables, continued=chat.continued)
        thinking = self.markup.thinking_after(text, messages[-1]["content"] if chat.continued else "")
        # A template writes its own BOS.
        ids = self.tokenizer.encode(text, add_special_tokens=False, context=context_length)
        return ChatPrompt(ids, thinking, chat.tools, chat.continued)
