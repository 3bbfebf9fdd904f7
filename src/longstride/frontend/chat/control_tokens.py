"""Finds the tokens that give a chat prompt its structure, and so may come only from the template."""

import re
from contextlib import suppress

from longstride.errors import RequestError
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.tokenization.markers import MARKERS
from longstride.frontend.tokenization.tokenizer import Tokenizer

# Clients that run a tool loop by hand write these in their own messages, and Qwen's templates expect that.
_TOOL_RESULT_TAGS = frozenset(("<tool_response>", "</tool_response>"))

# Vocabularies often fail to mark tokens of the shape <|...|> as special. DeepSeek's have full-width bars.
_CONTROL_TOKEN_SHAPE = re.compile("<[|\uff5c].+[|\uff5c]>")

_PROBE_ROLES = (
    ("system", "user", "assistant", "user"),
    ("user", "assistant", "user"),
    ("user", "assistant", "tool"),
)
_PROBE_VARIABLES = {"documents": [{"title": "x", "text": "x"}]}


def find_control_tokens(tokenizer: Tokenizer, template: ChatTemplate) -> set[str]:
    """Returns the special tokens, and the other added tokens that delimit turns."""
    tokens = tokenizer.special_tokens | _find_turn_delimiters(tokenizer, template)
    for spelling in tokenizer.added_tokens.values():
        if _CONTROL_TOKEN_SHAPE.fullmatch(spelling):
            tokens.add(spelling)
    return tokens


def find_tool_result_tokens(tokenizer: Tokenizer) -> frozenset[str]:
    """Returns the further tokens that a tool's result may not hold, because they delimit it."""
    return _TOOL_RESULT_TAGS.intersection(tokenizer.added_tokens.values())


def _find_turn_delimiters(tokenizer: Tokenizer, template: ChatTemplate) -> set[str]:
    """Renders a few chats, and returns the added tokens that the template wrote into them."""
    token_ids: set[int] = set()
    for roles in _PROBE_ROLES:
        messages = [{"role": role, "content": "x"} for role in roles]
        with suppress(RequestError):
            prompt = template.render(messages, _PROBE_VARIABLES)
            token_ids.update(tokenizer.encode(prompt, add_special_tokens=False))

    delimiters = set()
    for token in token_ids & tokenizer.added_tokens.keys():
        spelling = tokenizer.added_tokens[token]
        # Some vocabularies also add ordinary words, and runs of whitespace.
        if spelling == spelling.strip() and not spelling.isalnum():
            delimiters.add(spelling)
    return delimiters.difference(MARKERS, _TOOL_RESULT_TAGS)
