"""The grammar matcher, which holds one output to its grammars and its reasoning budget."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from longstride.engine.protocol import GrammarSpec, ReasoningState, TokenBitmask
from longstride.errors import RequestError
from longstride.frontend.grammar.backend import GrammarBackend
from longstride.frontend.grammar.bitmask import BitmaskWords, bitmask_of, full_bitmask, is_allowed
from longstride.frontend.grammar.rewindable import RewindableMatcher
from longstride.frontend.tokenization.markers import WHITESPACE

_WHITESPACE = WHITESPACE.encode()

# The CPU time for the bitmasks of one request's drafts. The drafts that it does not reach are not verified.
_MAX_DRAFT_SECONDS = 0.005


class _Position(NamedTuple):
    """Where an output stands after some tokens. Drafts make new positions, and leave the output's own as it is."""

    reasoning_state: ReasoningState
    grammar: RewindableMatcher | None = None  # None in free text
    num_grammar_tokens: int = 0
    num_reasoning_tokens: int = 0
    tail: bytes = b""  # the latest text, enough to find a marker in


class StructuredOutputMatcher:
    """Implements the engine's `GrammarMatcher` for a `GrammarSpec`.

    Markers such as </think> switch from one grammar to the next. They are found in the text, as the output parser
    finds them, so it does not matter how they are tokenized.
    """

    def __init__(self, backend: GrammarBackend, spec: GrammarSpec, stop_tokens: Collection[int]) -> None:
        self._spec = spec
        self._tokenizer = backend.tokenizer
        self._vocab_size = backend.vocab_size

        start_grammar = _new_matcher(backend, spec.start_grammar)
        self._after_reasoning_grammar = _new_matcher(backend, spec.after_reasoning_grammar)
        self._tool_call_grammar = _new_matcher(backend, spec.tool_call_grammar)
        self._position = _Position(spec.reasoning_state, start_grammar)

        self._tool_call_markers = [marker.encode() for marker in spec.tool_call_markers]
        self._reasoning_start = spec.reasoning_start_marker.encode()
        self._reasoning_end = spec.reasoning_end_marker.encode()
        self._tail_size = max(map(len, [self._reasoning_start, self._reasoning_end, *self._tool_call_markers])) - 1
        self._overshooting_tokens: Mapping[bytes, list[int]] = {}
        if self._after_reasoning_grammar or self._tool_call_grammar:
            self._overshooting_tokens = backend.overshooting_tokens(
                (spec.reasoning_end_marker, *spec.tool_call_markers)
            )

        # Under ignore_eos the request has no stop tokens, and the tokenizer's pad an output that is complete.
        self._stop_tokens = frozenset(stop_tokens or self._tokenizer.stop_tokens)
        self._stop_bitmask = bitmask_of(self._stop_tokens, self._vocab_size)
        self._full_bitmask = full_bitmask(self._vocab_size)

    def allowed(self, drafts: Sequence[int]) -> list[TokenBitmask]:
        """Returns the bitmask of the next token, and one after each draft token, as far as the drafts are allowed."""
        deadline = time.thread_time() + _MAX_DRAFT_SECONDS
        position = self._position
        current_grammar = position.grammar
        bitmasks = [self._bitmask_at(position)]

        with suppress(RequestError):  # the output may never come to where a draft failed
            for token in drafts:
                if not is_allowed(bitmasks[-1], token):
                    break
                position = self._position_after(position, token)
                # If the current grammar started over, it could not be rewound to where the output stands.
                if current_grammar is not None and position.grammar is not current_grammar:
                    break
                if time.thread_time() > deadline:
                    break
                bitmasks.append(self._bitmask_at(position))
        return bitmasks

    def advance(self, token: int) -> None:
        """Accepts the output's next token."""
        self._position = self._position_after(self._position, token)

    def _position_after(self, position: _Position, token: int) -> _Position:
        reasoning_state = position.reasoning_state
        tail = position.tail + self._tokenizer.output_bytes(token, keep_markers=True)
        if reasoning_state is ReasoningState.OPEN and self._reasoning_end in tail:
            return _Position(ReasoningState.CLOSED, self._after_reasoning_grammar)
        if reasoning_state is ReasoningState.UNDECIDED:
            tail = tail.lstrip(_WHITESPACE)
            if tail.startswith(self._reasoning_start):
                return _Position(ReasoningState.OPEN)
            if not self._reasoning_start.startswith(tail):
                reasoning_state = ReasoningState.CLOSED

        grammar = position.grammar
        num_grammar_tokens = position.num_grammar_tokens
        if grammar is None:
            if any(marker in tail for marker in self._tool_call_markers):
                grammar = self._tool_call_grammar
        elif self._forced_token(position) is None:
            grammar.rewind_to(num_grammar_tokens)
            is_padding = token in self._stop_tokens and grammar.is_complete
            if not is_padding:
                grammar.accept_token(token)
                num_grammar_tokens += 1
            if grammar is self._tool_call_grammar and grammar.is_complete:
                grammar = None  # free text goes on after the call
                num_grammar_tokens = 0

        num_reasoning_tokens = position.num_reasoning_tokens
        if reasoning_state is ReasoningState.OPEN:
            num_reasoning_tokens += 1
        tail = tail[-self._tail_size :]
        return _Position(reasoning_state, grammar, num_grammar_tokens, num_reasoning_tokens, tail)

    def _forced_token(self, position: _Position) -> int | None:
        """Returns the next token of the reasoning's end marker if the reasoning budget is spent."""
        budget = self._spec.reasoning_budget
        if budget is None or position.reasoning_state is not ReasoningState.OPEN:
            return None
        num_forced = position.num_reasoning_tokens - budget
        if num_forced < 0:
            return None
        end_tokens = self._spec.reasoning_end_tokens
        return end_tokens[num_forced % len(end_tokens)]

    def _bitmask_at(self, position: _Position) -> TokenBitmask:
        forced_token = self._forced_token(position)
        if forced_token is not None:
            return bitmask_of([forced_token], self._vocab_size)
        if position.grammar is None:
            return self._free_text_bitmask(position)
        position.grammar.rewind_to(position.num_grammar_tokens)
        return self._grammar_bitmask(position.grammar)

    def _grammar_bitmask(self, grammar: RewindableMatcher) -> BitmaskWords:
        """Allows stop tokens once the grammar is complete, and before that only if nothing else can go on with it."""
        bitmask = grammar.next_token_bitmask()
        if grammar.is_complete:
            bitmask |= self._stop_bitmask
        else:
            without_stop_tokens = bitmask & ~self._stop_bitmask
            if without_stop_tokens.any():
                return without_stop_tokens
        if not bitmask.any():
            raise RequestError("no token of this model can go on with or end the output; change the schema")
        return bitmask

    def _free_text_bitmask(self, position: _Position) -> TokenBitmask:
        """Bans only stopping before a structured output, and running past a marker with text that no grammar sees."""
        is_reasoning = position.reasoning_state is ReasoningState.OPEN
        awaits_grammar = is_reasoning and self._after_reasoning_grammar is not None

        banned: list[int] = []
        if awaits_grammar:
            banned += self._stop_tokens
        if awaits_grammar or self._tool_call_grammar is not None:
            marker_start = max(position.tail.rfind(b"<"), position.tail.rfind(b"["))
            banned += self._overshooting_tokens.get(position.tail[marker_start:], ())

        if not banned:
            return None
        return self._full_bitmask & ~bitmask_of(banned, self._vocab_size)


def _new_matcher(backend: GrammarBackend, grammar: str | None) -> RewindableMatcher | None:
    return None if grammar is None else backend.new_matcher(grammar)
