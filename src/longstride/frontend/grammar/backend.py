"""Compiles grammars with llguidance, for one model's vocabulary."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

from longstride.frontend.grammar.bitmask import BITS_PER_WORD, num_bitmask_words
from longstride.frontend.grammar.deep_stack import reserve_deep_stack, run_on_deep_stack
from longstride.frontend.grammar.rewindable import RewindableMatcher, raise_if_failed
from longstride.frontend.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:  # llguidance is imported by the first request that needs it
    from llguidance import LLMatcher, LLTokenizer

# The most alternatives at one place in a grammar. The widest object that a schema may have needs over 2,000.
MAX_PARSER_ITEMS = 8192

_NUM_CACHED_GRAMMARS = 32
# llguidance allows all the tokens of a slice at once inside a JSON string, bounded or not. More slices would take
# longer to build.
_STRING_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
_TOKEN_SLICES = [_STRING_CHARACTER + "{1,10}", _STRING_CHARACTER + "+"]


@dataclass(frozen=True)
class _Vocabulary:
    llguidance_tokenizer: "LLTokenizer"
    texts_past_bracket: dict[int, bytes]  # of the tokens that have more than whitespace after a ">" or "]"


class GrammarBackend:
    """Compiles Lark grammars, and caches the latest by their text. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._num_words = num_bitmask_words(vocab_size)
        self._vocabulary_lock = threading.Lock()
        self._vocabulary: _Vocabulary | None = None
        self._compile_cached = lru_cache(_NUM_CACHED_GRAMMARS)(self._compile)
        self._find_overshoots_cached = cache(self._find_overshoots)
        reserve_deep_stack()

    def warm_up(self) -> None:
        """Builds llguidance's vocabulary now. That holds the GIL for most of a second for 250,000 tokens."""
        self._get_vocabulary()

    def check(self, grammar: str, *, keep: bool = True) -> None:
        """Raises `RequestError` unless the grammar compiles. With `keep`, `new_matcher` finds it in the cache."""
        if keep:
            self._compile_cached(grammar)
        else:
            self._compile(grammar)

    def new_matcher(self, grammar: str) -> RewindableMatcher:
        return RewindableMatcher(self._compile_cached(grammar), self._num_words)

    def overshooting_tokens(self, markers: tuple[str, ...]) -> Mapping[bytes, list[int]]:
        """Maps each prefix of a marker to the tokens that would finish the marker and write more text after it."""
        return self._find_overshoots_cached(markers)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        tokenizer = self._get_vocabulary().llguidance_tokenizer
        definition = LLMatcher.grammar_from_lark(grammar)
        limits = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS, verbose_errors=False)
        matcher = run_on_deep_stack(partial(LLMatcher, tokenizer, definition, log_level=0, limits=limits))

        matcher.compute_bitmask()  # some errors show only here, such as a grammar that no text satisfies
        raise_if_failed(matcher)
        return matcher

    def _find_overshoots(self, markers: tuple[str, ...]) -> dict[bytes, list[int]]:
        candidates = self._get_vocabulary().texts_past_bracket
        overshoots: dict[bytes, list[int]] = {}
        for marker in markers:
            spelling = marker.encode()
            for split in range(1, len(spelling)):
                suffix = spelling[split:]
                tokens = [token for token, text in candidates.items() if text.startswith(suffix)]
                overshoots.setdefault(spelling[:split], []).extend(tokens)
        return overshoots

    def _get_vocabulary(self) -> _Vocabulary:
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = self._build_vocabulary()
            return self._vocabulary

    def _build_vocabulary(self) -> _Vocabulary:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.tokenizer.require_vocabulary("a schema")
        texts = [self.tokenizer.output_bytes(token, keep_markers=True) for token in range(self.vocab_size)]
        table = _TokenTable(texts, num_bits=BITS_PER_WORD * self._num_words)
        llguidance_tokenizer = LLTokenizer(TokenizerWrapper(table), slices=_TOKEN_SLICES)

        texts_past_bracket = {}
        for token, text in enumerate(texts):
            _, _, after_bracket = text.replace(b"]", b">").partition(b">")
            if after_bracket.strip():
                texts_past_bracket[token] = text
        return _Vocabulary(llguidance_tokenizer, texts_past_bracket)


class _TokenTable:
    """A vocabulary in the form that llguidance's `TokenizerWrapper` reads.

    Requests differ in their stop tokens, so llguidance gets an EOS token of its own, past the end of the bitmask.
    """

    def __init__(self, texts: Sequence[bytes], num_bits: int) -> None:
        padding = [b""] * (num_bits - len(texts))
        self.tokens = [*texts, *padding, b"<end>"]
        self.bos_token_id = None
        self.eos_token_id = num_bits
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """Encodes nothing. Our grammars force no tokens, so llguidance needs no encoder."""
        return []
