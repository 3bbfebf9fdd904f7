"""The tokenizer that `LLM.get_tokenizer` returns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from longstride.errors import RequestError
from longstride.frontend.chat.renderer import ChatRenderer
from longstride.frontend.chat.request import Chat
from longstride.frontend.tokenization.detokenizer import Detokenizer
from longstride.frontend.tool_calling.tools import read_tools
from longstride.llm.arguments import Conversation, as_conversations

# These would otherwise pass for variables of the template, and do nothing.
_TRANSFORMERS_KEYWORDS = frozenset(
    {
        "chat_template",
        "max_length",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "truncation",
    }
)


class LibraryTokenizer:
    """Encodes and decodes text under the names that a tokenizer of transformers has."""

    def __init__(self, renderer: ChatRenderer, vocab_size: int) -> None:
        tokenizer = renderer.tokenizer
        self._renderer = renderer
        self.eos_token = tokenizer.named_tokens.get("eos_token")
        self.eos_token_id = next(iter(tokenizer.stop_tokens), None)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=skip_special_tokens, starts_text=True)
        pieces = []
        for token in map(int, token_ids):
            if not 0 <= token < self._vocab_size:
                raise RequestError(f"{token} is not a token id from 0 to {self._vocab_size - 1}")
            pieces.append(detokenizer.add(token))
        return "".join(pieces) + detokenizer.flush()

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **template_kwargs: Any,
    ) -> Any:
        """Returns a conversation's token ids or its text, or a list of these for several conversations."""
        unsupported = sorted(
            _TRANSFORMERS_KEYWORDS.intersection(key for key, value in template_kwargs.items() if value)
        )
        if unsupported:
            raise RequestError(f"apply_chat_template does not take {unsupported[0]}; use transformers' tokenizer")
        if add_generation_prompt and continue_final_message:
            raise RequestError("add_generation_prompt and continue_final_message exclude each other; give one")

        variables = template_kwargs | {"add_generation_prompt": add_generation_prompt}
        offered_tools = read_tools(tools or (), "auto")
        conversations = as_conversations(conversation)
        rendered: list[list[int] | str] = []
        for messages in conversations:
            chat = Chat(messages, variables, offered_tools, continue_final_message)
            prompt = self._renderer.render(chat, context_length=None)
            rendered.append(prompt.token_ids if tokenize else prompt.text)

        is_batch = conversations[0] is not conversation
        return rendered if is_batch else rendered[0]
