"""Keeps a public dataset in the user's cache."""

import hashlib
import logging
import os
import urllib.request
from http.client import HTTPException
from pathlib import Path

from longstride.errors import LongstrideError
from longstride.platform.user_cache import cache_folder

log = logging.getLogger("longstride")

_SECONDS = 30


def cached(url: str, sha256: str, name: str) -> Path:
    """The digest tells the dataset from a proxy's error page, half a file or a later edition."""
    file = cache_folder("datasets") / name
    try:
        if file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == sha256:
            return file
        log.info("downloading %s to %s", url, file)
        with urllib.request.urlopen(url, timeout=_SECONDS) as response:
            data = response.read()
        if hashlib.sha256(data).hexdigest() != sha256:
            raise ValueError("what came is not the known file")
        file.parent.mkdir(parents=True, exist_ok=True)
        (partial := file.with_suffix(f".{os.getpid()}")).write_bytes(data)
        partial.replace(file)
    except (OSError, HTTPException, ValueError) as error:
        raise LongstrideError(f"cannot download {url} ({error}); give a copy with --dataset-path") from None
    return file
