"""Compiles a request's grammars for a tiny tokenizer, and feeds texts and random tokens to their matchers."""

import datetime
import random
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from longstride.checkpoint.source import ModelSource
from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import ReasoningState
from longstride.frontend.grammar.compiler import GrammarCompiler
from longstride.frontend.grammar.factory import MatcherFactory
from longstride.frontend.parsers.output_parser import OutputParser
from longstride.frontend.tokenization.detokenizer import Detokenizer
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.frontend.tool_calling.formats import TOOL_FORMATS
from longstride.frontend.tool_calling.tools import Tools
from tests.frontend.agents import EOS, allows_token, tool, write_tokenizer

VOCAB_SIZE = 333  # more than the tokenizer's, and no multiple of 32
NO_TOOLS = Tools()
MAX_RANDOM_TOKENS = 6000


class Place(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    x: int = Field(ge=0, le=99)
    near: "Place | None" = None


class Trip(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    note: str = Field(max_length=4)
    code: str = Field(pattern=r"^[0-9]{2}$")
    mode: Literal["1", "true"] | None
    place: Place
    day: datetime.date | None = None
    seats: Literal[1, "1"] = 1
    paid: bool | None = None


STRICT_TOOL = {"type": "function", "function": {"name": "trip", "parameters": Trip.model_json_schema(), "strict": True}}
LOOSE_TOOL = tool("loose", {"tags": {"type": "array", "uniqueItems": True, "maxItems": 0}}, additionalProperties=False)


def new_tokenizer(folder, markers="added"):
    return Tokenizer(ModelSource(write_tokenizer(folder, markers)))


def allowed_tokens(bitmask):
    bits = np.unpackbits(bitmask.view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def next_bitmask(matcher):
    [bitmask] = matcher.allowed([])
    return bitmask


def accepts(matcher, tokens):
    """Feeds the tokens to the matcher, and says whether it allowed them all."""
    for token in tokens:
        if not allows_token(next_bitmask(matcher), token):
            return False
        matcher.advance(token)
    return True


class GrammarHarness:
    """A compiler and a matcher factory for one tool format. `constraint` is one of `SamplingParams`' three."""

    def __init__(self, tokenizer, tool_format="json", vocab_size=VOCAB_SIZE):
        self._tokenizer = tokenizer
        self._tool_format = TOOL_FORMATS[tool_format]
        self._factory = MatcherFactory(tokenizer, vocab_size)
        self._compiler = GrammarCompiler(self._factory.backend, self._tool_format)

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def compile(self, *, state=ReasoningState.CLOSED, tools=NO_TOOLS, budget=None, **constraint):
        return self._compiler.compile(SamplingParams(**constraint), tools, state, budget)

    def new_matcher(self, *, stop_tokens=(EOS,), **request):
        return self._factory.grammar_matcher(self.compile(**request), stop_tokens)

    def allows_start(self, text, **request):
        """Says whether an output may begin with the text."""
        return accepts(self.new_matcher(**request), self.encode(text))

    def allows_output(self, text, **request):
        """Says whether an output may be the text and then end."""
        return accepts(self.new_matcher(**request), [*self.encode(text), EOS])

    def random_output(self, start, seed, *, state, tools=NO_TOOLS, **constraint):
        """Continues a text with random allowed tokens, ends as soon as it may, and returns the parsed parts."""
        rng = random.Random(seed)
        matcher = self.new_matcher(state=state, tools=tools, **constraint)
        tokens = self.encode(start)
        assert accepts(matcher, tokens)

        bitmask = next_bitmask(matcher)
        while not allows_token(bitmask, EOS):
            token = rng.choice(allowed_tokens(bitmask))
            tokens.append(token)
            assert len(tokens) < MAX_RANDOM_TOKENS
            matcher.advance(token)
            bitmask = next_bitmask(matcher)

        detokenizer = Detokenizer(self._tokenizer, keep_markers=True)
        text = "".join(map(detokenizer.add, tokens))
        parser = OutputParser(state, tools, self._tool_format)
        parser.add(text, is_last=True)
        return parser.parts
