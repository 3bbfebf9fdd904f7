"""Translates the keywords of `LLM(...)` into the names of options, as the command line translates flags."""

import difflib
import logging
from collections.abc import Collection, Mapping
from typing import Any

from longstride.config.compat.flags import SPELLINGS, find_foreign_flag, negate_flag
from longstride.config.error_collector import ErrorCollector
from longstride.config.fields import OptionInfo, to_flag
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")


def translate_keywords(
    keywords: Mapping[str, Any], options: Mapping[str, OptionInfo], errors: ErrorCollector
) -> dict[str, Any]:
    """Returns the values by their options' names. A keyword that names no option gets a notice or an error."""
    option_by_flag = {}
    for option in options.values():
        for name in option.flags:
            option_by_flag[name] = option.name

    values = {}
    for keyword, value in keywords.items():
        name = to_flag(keyword)
        spelled_name, _, fixed_value = SPELLINGS.get(name, "").partition("=")
        negated_name = negate_flag(name)

        if name in option_by_flag:
            values[option_by_flag[name]] = value
        elif spelled_name in option_by_flag and not fixed_value:
            values[option_by_flag[spelled_name]] = value
        elif spelled_name in option_by_flag and isinstance(value, bool):
            if value:  # a switch that stands for a flag with a value, as `cpu_moe` does
                values[option_by_flag[spelled_name]] = int(fixed_value) if fixed_value.isdecimal() else fixed_value
        elif negated_name in option_by_flag and isinstance(value, bool):
            values[option_by_flag[negated_name]] = not value
        else:
            with errors.collect():
                _check_foreign_keyword(keyword, value, own_flags=option_by_flag)
    return values


def _check_foreign_keyword(keyword: str, value: object, own_flags: Collection[str]) -> None:
    name = to_flag(keyword)
    foreign = find_foreign_flag(name)
    if foreign is None:
        [nearest_flag] = difflib.get_close_matches(name, own_flags, n=1, cutoff=0)
        nearest = nearest_flag.removeprefix("--").replace("-", "_")
        raise LongstrideError(f"unknown option {keyword}; the nearest is {nearest}")

    is_negated = foreign.name != name
    if is_negated:
        value = value is False
    notice = foreign.check(value)
    if notice:
        log.warning("%s", notice)
