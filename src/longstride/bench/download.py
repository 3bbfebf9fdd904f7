"""Downloads a public dataset into the user's cache."""

import hashlib
import logging
import os
import urllib.request
from http.client import HTTPException
from pathlib import Path

from longstride.errors import LongstrideError
from longstride.platform.user_cache import cache_folder

log = logging.getLogger("longstride")

_TIMEOUT_SECONDS = 30


def download_dataset(url: str, sha256: str, file_name: str) -> Path:
    """Returns the cached copy of a dataset, and downloads it if there is none.

    The digest tells the dataset from a proxy's error page, half a file or a later edition.
    """
    file = cache_folder("datasets") / file_name
    try:
        is_cached = file.is_file() and _digest(file.read_bytes()) == sha256
        if not is_cached:
            _download(url, sha256, file)
    except (OSError, HTTPException, ValueError) as error:
        raise LongstrideError(f"cannot download {url} ({error}); give a copy with --dataset-path") from None
    return file


def _download(url: str, sha256: str, file: Path) -> None:
    log.info("downloading %s to %s", url, file)
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        data = response.read()
    if _digest(data) != sha256:
        raise ValueError("what came is not the known file")

    # The file appears whole or not at all, even if another process is downloading it too.
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_suffix(f".{os.getpid()}")
    temporary_file.write_bytes(data)
    temporary_file.replace(file)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
