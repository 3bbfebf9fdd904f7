"""The plain data from which a request's grammar matcher is built."""

from dataclasses import dataclass
from enum import StrEnum


class ReasoningState(StrEnum):
    """Whether an output is inside its reasoning."""

    UNDECIDED = "undecided"  # the model reasons if its output begins with <think>
    OPEN = "open"
    CLOSED = "closed"


@dataclass(frozen=True)
class GrammarSpec:
    """Describes the grammars and the reasoning budget of one output. It can be sent to another process.

    Each grammar is text in llguidance's dialect of Lark, which the front end has already compiled once to check it.
    Where a grammar is None, that stretch of the output is free.
    """

    reasoning_state: ReasoningState  # before the output's first token
    start_grammar: str | None
    after_reasoning_grammar: str | None
    tool_call_grammar: str | None  # it starts after each of `tool_call_markers` in free text
    tool_call_markers: tuple[str, ...]
    reasoning_budget: int | None  # in tokens
    reasoning_end_tokens: tuple[int, ...]  # these are forced once the budget is spent
