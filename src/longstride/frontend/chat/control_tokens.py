"""Says which tokens give a chat prompt its structure, and so may come only from the template."""

import re
from contextlib import suppress

from longstride.errors import RequestError
from longstride.frontend.chat.template import ChatTemplate
from longstride.frontend.parsers.parts import MARKERS
from longstride.frontend.tokenizer import Tokenizer

# Clients that run a tool loop by hand write these in their own messages, and Qwen's templates expect that.
_RESULT_TAGS = frozenset(("<tool_response>", "</tool_response>"))
# Vocabularies often leave the mark "special" off tokens of this shape. DeepSeek's have full-width bars.
_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")
_PROBES = (("system", "user", "assistant", "user"), ("user", "assistant", "user"), ("user", "assistant", "tool"))


def control_tokens(tokenizer: Tokenizer, template: ChatTemplate) -> set[str]:
    """The special tokens, and the other added tokens that delimit turns."""
    barred = {token for token in tokenizer.added_tokens.values() if _BARRED.fullmatch(token)}
    return tokenizer.special_tokens | barred | _turn_delimiters(tokenizer, template)


def result_tokens(tokenizer: Tokenizer) -> frozenset[str]:
    """The further tokens that a tool's result may not hold, because they delimit it."""
    return _RESULT_TAGS.intersection(tokenizer.added_tokens.values())


def _turn_delimiters(tokenizer: Tokenizer, template: ChatTemplate) -> set[str]:
    token_ids: set[int] = set()
    for roles in _PROBES:
        messages = [{"role": role, "content": "x"} for role in roles]
        with suppress(RequestError):
            prompt = template.render(messages, {"documents": [{"title": "x", "text": "x"}]})
            token_ids.update(tokenizer.encode(prompt, add_special_tokens=False))
    written = {tokenizer.added_tokens[token] for token in token_ids & tokenizer.added_tokens.keys()}
    # Some vocabularies also add ordinary words, and runs of white space.
    delimiters = {token for token in written if token == token.strip() and not token.isalnum()}
    return delimiters.difference(MARKERS, _RESULT_TAGS)
