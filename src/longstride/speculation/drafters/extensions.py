"""Longstride's extensions to a drafter's config.json: one optional object, which docs/training.md specifies."""

import math
from typing import Any, NamedTuple

from longstride.checkpoint.config import ModelConfig
from longstride.errors import LongstrideError

CONFIG_KEY = "longstride"
FORMAT_VERSION = 1

Calibration = tuple[tuple[float, float], ...]  # a scale and a shift for the log-odds of each draft position


class ConfigExtensions(NamedTuple):
    """The object's contents. The fields' names are its keys."""

    head_from_target: bool = False  # a reduced vocabulary's LM head is not stored, but taken from the target's rows
    calibration: Calibration = ()

    def as_config(self) -> dict[str, Any]:
        return {CONFIG_KEY: {"format_version": FORMAT_VERSION, **self._asdict()}}


def read_extensions(config: ModelConfig) -> ConfigExtensions:
    values = config.values.get(CONFIG_KEY, {"format_version": FORMAT_VERSION})
    if not isinstance(values, dict):
        raise config.error_for(CONFIG_KEY, "an object")
    extensions = ModelConfig(values, f"the {CONFIG_KEY} object of {config.file}")

    version = extensions.get_size("format_version")
    if version > FORMAT_VERSION:
        raise LongstrideError(
            f"{extensions.file} has format_version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade Longstride"
        )

    pairs = extensions.values.get("calibration", [])
    if not isinstance(pairs, list) or not all(map(_is_number_pair, pairs)):
        raise extensions.error_for("calibration", "a list of [scale, shift] pairs")
    return ConfigExtensions(
        head_from_target=extensions.get_bool("head_from_target"),
        calibration=tuple((scale, shift) for scale, shift in pairs),
    )


def _is_number_pair(pair: object) -> bool:
    if not isinstance(pair, list) or len(pair) != 2:
        return False
    return all(type(value) in (int, float) and math.isfinite(value) for value in pair)
