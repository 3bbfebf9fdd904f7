"""What a package hands back, and which matrices it is asked for."""

import re
from typing import NamedTuple

from torch import Tensor

from longstride.checkpoint.tensors import Shape

NUM_ROWS = 256  # that are compared of each matrix


class Sample(NamedTuple):
    """A matrix, or one for each expert, and its first rows as the package decodes them."""

    name: str
    shape: Shape
    rows: Tensor


def one_of_each_kind(types: dict[str, str]) -> list[str]:
    """Takes the type of each weight by name. Weights of one kind differ only in their layer or expert."""
    names: dict[tuple[str, str], str] = {}
    for name, stored_type in types.items():
        names.setdefault((re.sub(r"\.\d+\.", ".", name), stored_type), name)
    return list(names.values())
