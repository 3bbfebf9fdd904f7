"""Maps a request's `reasoning_effort` to the nearest one that a chat template accepts."""

from collections.abc import Collection, Mapping
from typing import Any

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_nearest_effort(variables: Mapping[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Returns the template's variables with an accepted effort. An unknown effort is left for the template to judge."""
    variables = dict(variables)
    requested = variables["reasoning_effort"]
    if not isinstance(requested, str):
        return variables

    effort = requested.strip().lower()
    if effort in accepted:
        variables["reasoning_effort"] = effort
        return variables

    nearest = _nearest_effort(effort, accepted)
    if nearest is not None:
        variables["reasoning_effort"] = nearest
        if effort == "none":
            variables.setdefault("enable_thinking", False)
    return variables


def _nearest_effort(effort: str, accepted: Collection[str]) -> str | None:
    """Returns the nearest effort that reasons at all. Of two that are equally near, the higher wins."""
    if effort not in REASONING_EFFORTS:
        return None

    def distance(other: str) -> int:
        return abs(REASONING_EFFORTS.index(other) - REASONING_EFFORTS.index(effort))

    highest_first = [other for other in reversed(REASONING_EFFORTS) if other in accepted and other != "none"]
    return min(highest_first, key=distance, default=None)
