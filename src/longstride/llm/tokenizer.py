"""The tokenizer that `LLM.get_tokenizer` returns."""

from collections.abc import Iterable

from longstride.errors import RequestError
from longstride.frontend.tokenization.detokenizer import Detokenizer
from longstride.frontend.tokenization.tokenizer import Tokenizer


class LibraryTokenizer:
    """Encodes and decodes text under the names that a tokenizer of transformers has."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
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
