"""Where Longstride keeps files that are safe to delete."""

import os
from pathlib import Path


def cache_folder(part: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "longstride")
    return Path(os.environ.get("LONGSTRIDE_CACHE") or usual, part)
