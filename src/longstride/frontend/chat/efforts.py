"""Maps a reasoning effort to the nearest one that a chat template takes."""

from collections.abc import Collection, Mapping
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_nearest_effort(variables: Mapping[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Of two efforts that are equally near, the higher wins. An unknown effort is left to the template."""
    mapped = dict(variables)
    effort = variables["reasoning_effort"]
    name = effort.strip().lower() if isinstance(effort, str) else None
    if name in accepted:
        mapped["reasoning_effort"] = name
        return mapped
    thinking_efforts = [each for each in reversed(EFFORTS[1:]) if each in accepted]
    if name not in EFFORTS or not thinking_efforts:
        return mapped
    rank = EFFORTS.index(name)
    mapped["reasoning_effort"] = min(thinking_efforts, key=lambda each: abs(EFFORTS.index(each) - rank))
    if name == "none":
        mapped.setdefault("enable_thinking", False)
    return mapped
