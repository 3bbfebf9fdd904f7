"""What Longstride adds to a drafter's config.json: one optional object, which docs/training.md specifies."""

import math
from typing import Any, NamedTuple

from longstride.checkpoint.config import ModelConfig
from longstride.errors import LongstrideError

KEY = "longstride"
VERSION = 1


class Additions(NamedTuple):
    head_from_target: bool = False  # a reduced vocabulary's head is not stored: it is the target's rows
    calibration: tuple[tuple[float, float], ...] = ()  # a scale and a shift for the log-odds at each place in a chain

    def as_config(self) -> dict[str, Any]:
        return {KEY: {"format_version": VERSION, **self._asdict()}}


def read_additions(config: ModelConfig) -> Additions:
    values = config.values.get(KEY, {"format_version": VERSION})
    if not isinstance(values, dict):
        raise config.refuse(KEY, "an object")
    own = ModelConfig(values, f"the {KEY} object of {config.file}")
    if (version := own.size("format_version")) > VERSION:
        raise LongstrideError(
            f"{own.file} has format_version {version}, and this release reads up to {VERSION}; upgrade Longstride"
        )
    pairs = own.values.get("calibration", [])
    if not isinstance(pairs, list) or not all(map(_is_pair, pairs)):
        raise own.refuse("calibration", "a list of [scale, shift] pairs")
    return Additions(own.flag("head_from_target"), tuple((scale, shift) for scale, shift in pairs))


def _is_pair(pair: object) -> bool:
    return isinstance(pair, list) and [type(x) in (int, float) and math.isfinite(x) for x in pair] == [True, True]
