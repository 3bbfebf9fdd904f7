"""What the scheduler hands to the runner."""

from dataclasses import dataclass, field

from longstride.engine.request import Request
from longstride.kernels.layout import Row


@dataclass(slots=True)
class Batch:
    """One step, and the room left in it."""

    tokens_left: int
    outputs_left: int
    generated_left: int
    rows: dict[Request, Row] = field(default_factory=dict)
    drafted: list[Request] = field(default_factory=list)  # a draft step follows for these
    awaited: bool = False  # whether the next batch needs this one's results
    discarded: list[Request] = field(default_factory=list)  # their rows were launched, but the results are not wanted

    # What the device needs first.
    admitted: list[Request] = field(default_factory=list)  # their settings
    written: list[tuple[int, int, list[int]]] = field(default_factory=list)  # tokens, by slot and position
    guessed: list[tuple[int, int, list[int]]] = field(default_factory=list)  # the same for anchors with their drafts
    grown: dict[Request, None] = field(default_factory=dict)  # their pages
    restored: dict[int, int] = field(default_factory=dict)  # slot: the checkpoint that it starts from

    saved: dict[int, int] = field(default_factory=dict)  # checkpoint: the slot whose state it gets after the step
