"""Compiles JSON schemas, regular expressions, GBNF and tools into llguidance's matchers."""

import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from longstride.errors import RequestError
from longstride.frontend.grammar.enforceable import enforceable_part
from longstride.frontend.grammar.gbnf import Gbnf
from longstride.frontend.grammar.tool_calls import EnforcedSchemas, call_grammar, text_or_calls_grammar
from longstride.frontend.lark import GAP, MAX_CHARACTERS, Lark, literal, regex
from longstride.frontend.parsers.parts import END_THINK, THINK, Thinking
from longstride.frontend.parsers.tool_formats import TOOL_FORMATS, ToolFormatName
from longstride.frontend.schemas import Schema, check_limits, is_lenient, plain_json
from longstride.frontend.tokenizer import Tokenizer
from longstride.frontend.tools import Tool, Tools
from longstride.platform.memory import process_limits

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")
Mask = NDArray[np.int32]
Shape = Schema | str | Gbnf  # of a whole output; a string is a regular expression

_CACHED = 32
_ROW_ITEMS = 8192  # the most alternatives at one place: the widest object allowed needs over 2,000
# The tokens that a string, bounded or not, admits without a look at each. More classes would take longer to build.
_SLICES = [r'[^"\\\x00-\x1F\x7F]' + count for count in ("{1,10}", "+")]
_SPARE_TOKENS = 32
_STACK_BYTES = 2**28
_STACK_LOCK = threading.Lock()


class Matcher:
    """One answer's place in a grammar."""

    def __init__(self, matcher: "LLMatcher", words: int, spare: "LLMatcher | None" = None) -> None:
        self._matcher = matcher
        self._words = words
        self._tokens: list[int] = []
        # A failure is final in llguidance, so one among drafts is undone from a copy that is a few tokens behind.
        self._spare, self._spare_depth = spare or matcher, 0

    def copy(self) -> "Matcher":
        """Of one that has taken no token, and never will."""
        return Matcher(self._matcher.deep_copy(), self._words, self._matcher)

    def rewind(self, depth: int) -> None:
        """Goes back to where it stood after that many tokens, even if it has failed since."""
        if self._matcher.is_error():
            self._matcher = self._spare.deep_copy()
            self._matcher.consume_tokens(self._tokens[self._spare_depth :])
        if depth < len(self._tokens):
            self._matcher.rollback(len(self._tokens) - depth)
            del self._tokens[depth:]
        self._check()
        if not 0 <= depth - self._spare_depth < _SPARE_TOKENS:
            self._spare, self._spare_depth = self._matcher.deep_copy(), depth

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        self._tokens.append(token)

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    def mask(self) -> Mask:
        """The tokens with text that may come next."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words).copy()
        self._check()
        return mask

    def _check(self) -> None:
        if self._matcher.is_error():
            first, *rest = self._matcher.get_error().split("\n")
            reasons = (line.removeprefix("error:") for line in rest if line.startswith("error:"))  # a regex's
            cause = re.sub(r"^at \d+\(\d+\): ", "", first)[:300] + next(reasons, "")[:100]
            cause = "no text satisfies it" if cause.startswith("NoExtension") else cause
            raise RequestError(f"the schema, regex or grammar cannot be enforced ({cause}); mend or simplify it")


class Rules(NamedTuple):
    """The grammars of one answer. Without one, that stretch of it is free."""

    from_start: Matcher | None = None
    after_thinking: Matcher | None = None
    after_call_marker: Matcher | None = None


class Vocabulary(NamedTuple):
    compiled: "LLTokenizer"
    overshoots: dict[bytes, list[int]]  # after each start of a marker, the tokens that finish it and write on


class Grammars:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, form: ToolFormatName) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.words = -(-vocab_size // 32)
        self.form = TOOL_FORMATS[form]
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._compile = lru_cache(_CACHED)(self._compile_anew)
        if process_limits():
            _kept_deep_thread()  # before any other thread can start, and be given such a stack by accident

    def rules(self, shape: Shape | None, tools: Tools, thinking: Thinking) -> Rules:
        """Compiles an output's grammars. What is not strict loses the keywords that cannot be enforced."""
        if isinstance(shape, Mapping):
            shape = plain_json(shape, "the JSON schema")
            check_limits(cast(Schema, shape), "the JSON schema")
        # A demanded call also holds the tools that are not strict to their schemas.
        enforced = {tool.name: tool.parameters for tool in tools.allowed if tool.strict or tools.required}
        loose = [tool for tool in tools.allowed if tool.name in enforced and not tool.strict]
        is_loose = isinstance(shape, Mapping) and is_lenient(shape)
        try:
            return self._rules(shape, tools, thinking, enforced)
        except RequestError:
            if not loose and not is_loose:
                raise
        if isinstance(shape, Mapping) and is_loose:
            shape = _on_deep_stack(partial(enforceable_part, shape))
        for tool in loose:
            del enforced[tool.name]
        with suppress(RequestError):
            return self._rules(shape, tools, thinking, enforced | self._enforceable_schemas(loose))
        return self._rules(shape, tools, thinking, enforced)  # they may be too large together

    def _enforceable_schemas(self, tools: Sequence[Tool]) -> dict[str, Schema]:
        """A tool whose schema still does not compile loses all of it, and the others keep theirs."""
        found = {}
        size = 0
        for tool in tools:
            size += len(json.dumps(tool.parameters))
            if size > MAX_CHARACTERS:
                break
            with suppress(RequestError):
                check_limits(tool.parameters, f"the schema of {tool.name}")
                schema = _on_deep_stack(partial(enforceable_part, tool.parameters))
                lark = Lark()
                self._compile_anew(lark.text(self.form.spellings[0].grammar(lark, tool.name, schema, strict=False)))
                found[tool.name] = schema
        return found

    def vocabulary(self) -> Vocabulary:
        """Built once. llguidance holds the GIL meanwhile, most of a second for a quarter of a million tokens."""
        with self._lock:
            if self._vocabulary is None:
                self.tokenizer.require_vocabulary("a schema")
                texts = [self.tokenizer.text(token, markers=True) for token in range(self.vocab_size)]
                compiled = _compile_vocabulary(texts, 32 * self.words)
                self._vocabulary = Vocabulary(compiled, _overshoots(texts, self.form.call_markers))
            return self._vocabulary

    def _rules(self, shape: Shape | None, tools: Tools, thinking: Thinking, enforced: EnforcedSchemas) -> Rules:
        limited = len(tools.allowed) < len(tools.offered) or any(tool.strict for tool in tools.allowed)
        if shape is None and not tools.required and not limited:
            return Rules()
        for name, schema in enforced.items():
            check_limits(schema, f"the schema of {name}")
        lark = Lark()
        rules = Rules()
        answers = []
        if shape is not None and not tools.required:
            answers.append(_shape_grammar(lark, shape))
        if tools.allowed and not answers and not tools.required and self.form.marker_is_optional:
            answers.append(text_or_calls_grammar(lark, self.form, tools, enforced))
        elif tools.allowed:
            calls = call_grammar(lark, self.form, tools, enforced)
            if answers or tools.required:
                answers.append(calls.whole)
            if limited and not tools.required:
                rules = Rules(after_call_marker=self._compile(lark.text(calls.after_marker)))
        if answers and thinking is not Thinking.OPEN:
            starts = answers + [literal(THINK)] * (thinking is Thinking.UNDECIDED)
            rules = rules._replace(from_start=self._compile(lark.text(" | ".join(starts))))
        if answers and thinking is not Thinking.CLOSED:
            rules = rules._replace(after_thinking=self._compile(lark.text(f"{GAP} ({' | '.join(answers)})")))
        return rules

    def _compile_anew(self, text: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary, limits = (
            self.vocabulary().compiled,
            LLParserLimits(max_items_in_row=_ROW_ITEMS, verbose_errors=False),
        )
        grammar = LLMatcher.grammar_from_lark(text.encode(errors="replace").decode())
        compiled = _on_deep_stack(partial(LLMatcher, vocabulary, grammar, log_level=0, limits=limits))
        matcher = Matcher(compiled, self.words)
        matcher.mask()
        return matcher


def _shape_grammar(lark: Lark, shape: Shape) -> str:
    if isinstance(shape, Gbnf):
        return shape.residual(lark)
    if isinstance(shape, str):
        return lark.terminal(f"/{regex(shape)}/")
    return lark.json(shape)


def _on_deep_stack(function: Callable[[], T]) -> T:
    """llguidance's compiler recurses, at several kilobytes a level, and a full stack would end the process."""
    if process_limits():  # ulimit leaves room for only one such stack
        return _kept_deep_thread().submit(function).result()
    with _new_deep_thread() as pool:
        return pool.submit(function).result()


def _new_deep_thread() -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(1)
    with _STACK_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            pool.submit(lambda: None)  # starts the thread
        finally:
            threading.stack_size(usual)
    return pool


_kept_deep_thread = cache(_new_deep_thread)


def _compile_vocabulary(texts: Sequence[bytes], size: int) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    class Tokens:
        # Requests differ in their stop tokens, so llguidance gets an end token of its own, beyond the masks.
        tokens = (*texts, *[b""] * (size - len(texts)), b"<end>")
        bos_token_id, eos_token_id, special_token_ids = None, size, (size,)

        def __call__(self, text: bytes) -> list[int]:
            return []

    return LLTokenizer(TokenizerWrapper(Tokens()), slices=_SLICES)


def _overshoots(texts: Sequence[bytes], call_markers: Sequence[str]) -> dict[bytes, list[int]]:
    found: dict[bytes, list[int]] = {}
    suspects = [(token, text) for token, text in enumerate(texts) if text.partition(b">")[2].strip()]
    for marker in map(str.encode, (END_THINK, *call_markers)):
        for size in range(1, len(marker)):
            tokens = [token for token, text in suspects if text.startswith(marker[size:])]
            found.setdefault(marker[:size], []).extend(tokens)
    return found
