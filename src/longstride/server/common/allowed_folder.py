"""Keeps the folders that clients name inside the one that a flag allows."""

import os
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated

from pydantic import Field

from longstride.errors import LongstrideError, RequestError

ClientPath = Annotated[str, Field(min_length=1, max_length=4096)]


def confine(path: str, allowed_folder: Path, list_files: Callable[[Path], Iterable[Path]], refusal: str) -> Path:
    """Returns the folder at `path`, which is absolute or relative to `allowed_folder`.

    It and each file that will be read from it must exist and lie inside, after all links. A file is checked before
    `list_files` is asked for the next. Every refusal has the same words, and so tells nothing of other files.
    """
    try:
        folder = Path(os.path.realpath(allowed_folder / path))
        paths = chain([folder], list_files(folder))
        if all(each.resolve(strict=True).is_relative_to(allowed_folder) for each in paths):
            return folder
    except (OSError, RuntimeError, ValueError, LongstrideError):  # a missing or damaged file, a loop of links, or a NUL
        pass
    raise RequestError(refusal)
