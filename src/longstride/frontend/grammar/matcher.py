"""Holds an answer to its thinking budget and its grammars."""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from longstride.engine.grammar_matcher import Allowed
from longstride.errors import RequestError
from longstride.frontend.grammar.compiler import Grammars, Mask, Matcher, Rules
from longstride.frontend.parsers.parts import END_THINK, THINK, Thinking
from longstride.frontend.parsers.scanner import SPACE

_THINK, _END_THINK = THINK.encode(), END_THINK.encode()
_DRAFT_SECONDS = 0.005  # of CPU time for one block's masks; the drafts that it does not reach go unverified


class _State(NamedTuple):
    thinking: Thinking
    grammar: Matcher | None = None
    depth: int = 0  # the tokens that the grammar has taken
    spent: int = 0  # the tokens of thought
    tail: bytes = b""  # the latest text, enough to find a marker in


class AnswerGuide:
    """Markers are found in the text, as `OutputParser` finds them, so it does not matter how they are tokenised."""

    def __init__(
        self, grammars: Grammars, rules: Rules, thinking: Thinking, budget: int | None, stop_tokens: Collection[int]
    ) -> None:
        self._grammars = grammars
        self._rules = Rules(*(matcher and matcher.copy() for matcher in rules))
        self._state = _State(thinking, self._rules.from_start)
        self._budget = budget
        self._call_markers = [marker.encode() for marker in grammars.form.call_markers]
        self._tail_size = max(map(len, self._call_markers)) - 1  # they are longer than the thinking markers
        self._closing = [] if budget is None else grammars.tokenizer.encode(END_THINK, add_special_tokens=False)
        self._overshoots = grammars.vocabulary().overshoots if any(rules) else {}
        # With ignore_eos, these pad an answer that is complete.
        self._ends = frozenset(stop_tokens or grammars.tokenizer.stop_tokens)
        self._end_mask = self._mask_of(self._ends)
        self._everything = np.full(grammars.words, -1, np.int32)
        self._everything[-1] = np.uint32(2**32 - 1 >> -grammars.vocab_size % 32).view(np.int32)

    def allowed(self, drafts: Sequence[int]) -> list[Allowed]:
        state, deadline = self._state, time.thread_time() + _DRAFT_SECONDS
        masks, first = [self._allowed(state)], state.grammar
        with suppress(RequestError):  # the answer may never come to where a draft failed
            for token in drafts:
                if (mask := masks[-1]) is not None and not mask[token // 32] >> token % 32 & 1:
                    break
                state = self._after(state, token)
                # A matcher that started over could not be rewound to where the answer stands.
                if (first and state.grammar is not first) or time.thread_time() > deadline:
                    break
                masks.append(self._allowed(state))
        return masks

    def advance(self, token: int) -> None:
        self._state = self._after(self._state, token)

    def _after(self, state: _State, token: int) -> _State:
        thinking, grammar, depth, spent, tail = state
        rules, text = self._rules, self._grammars.tokenizer.text(token, markers=True)
        tail += text
        if thinking is Thinking.OPEN and _END_THINK in tail:
            return _State(Thinking.CLOSED, rules.after_thinking)
        if thinking is Thinking.UNDECIDED:
            tail = tail.lstrip(SPACE.encode())
            if tail.startswith(_THINK):
                return _State(Thinking.OPEN)
            thinking = thinking if _THINK.startswith(tail) else Thinking.CLOSED
        if grammar is None:
            grammar = rules.after_call_marker if any(marker in tail for marker in self._call_markers) else None
        elif self._forced(state) is None:
            grammar.rewind(depth)
            if not (token in self._ends and grammar.complete):
                grammar.take(token)
                depth += 1
            if grammar is rules.after_call_marker and grammar.complete:
                grammar, depth = None, 0
        return _State(thinking, grammar, depth, spent + (thinking is Thinking.OPEN), tail[-self._tail_size :])

    def _forced(self, state: _State) -> int | None:
        if state.thinking is not Thinking.OPEN or self._budget is None or state.spent < self._budget:
            return None
        return self._closing[(state.spent - self._budget) % len(self._closing)]

    def _allowed(self, state: _State) -> Allowed:
        if (forced := self._forced(state)) is not None:
            return self._mask_of([forced])
        if state.grammar is None:
            return self._free(state)
        state.grammar.rewind(state.depth)
        mask = state.grammar.mask()
        if state.grammar.complete:
            mask |= self._end_mask
        elif (unended := mask & ~self._end_mask).any():
            mask = unended
        if not mask.any():
            raise RequestError("no token of this model can go on with or end the answer; change the schema")
        return mask

    def _free(self, state: _State) -> Allowed:
        """Anything, except to end before a demanded answer, or to run past a marker unseen by the grammar it starts."""
        demanded = state.thinking is Thinking.OPEN and self._rules.after_thinking
        banned = list(self._ends) if demanded else []
        if demanded or self._rules.after_call_marker:
            banned += self._overshoots.get(state.tail[state.tail.rfind(b"<") :], ())
        return self._everything & ~self._mask_of(banned) if banned else None

    def _mask_of(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(self._grammars.words, np.uint32)
        for token in tokens:
            if token < self._grammars.vocab_size:
                mask[token // 32] |= 1 << token % 32
        return mask.view(np.int32)
