"""The result of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One line of the output of `longstride check`."""

    name: str
    status: Literal["ok", "FAILED", "warning", "skipped"]
    detail: str
