"""Collects the server's API keys from flags, files and the environment. No message contains a key."""

import csv
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from longstride.config.error_collector import ErrorCollector
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

KEY_FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"


def collect_api_keys(flag_keys: Sequence[str], key_files: Sequence[str]) -> tuple[str, ...]:
    """Returns the keys of --api-key and --api-key-file, or if there are none, those of the environment."""
    errors = ErrorCollector()
    keys = []
    for key in flag_keys:
        with errors.collect():
            keys.append(clean_api_key(key, "--api-key"))
    if any("," in key for key in keys):
        log.warning("a comma in --api-key is part of the key; give several keys as separate words")

    for path in key_files:
        with errors.collect():
            keys += _read_key_file(path, "--api-key-file")

    environment_keys = _read_environment(errors)
    errors.raise_if_any()
    return tuple(keys or environment_keys)


def clean_api_key(key: str, source: str) -> str:
    """Strips the white space around a key, which no HTTP header can carry. An error names the key's `source`."""
    key = key.strip()
    if not key:
        raise LongstrideError(f"{source} is empty, perhaps from an unset variable; give a key or leave it out")
    if not key.isprintable():
        raise LongstrideError(f"{source} holds a line break or an invisible character; remove it")
    return key


def _read_environment(errors: ErrorCollector) -> list[str]:
    readers = {
        "LONGSTRIDE_API_KEY": _read_single_key,
        "VLLM_API_KEY": _read_single_key,
        "LLAMA_API_KEY": _read_comma_separated_keys,
        KEY_FILE_VARIABLE: _read_key_file,
    }
    keys = []
    for variable, read in readers.items():
        if variable in os.environ:
            with errors.collect():
                keys += read(os.environ[variable], variable)

    if "SGLANG_ADMIN_API_KEY" in os.environ:
        errors.add("SGLANG_ADMIN_API_KEY is not supported: --api-key guards every route; unset it")
    return keys


def _read_single_key(text: str, source: str) -> list[str]:
    return [clean_api_key(text, source)]


def _read_comma_separated_keys(text: str, source: str) -> list[str]:
    [keys] = csv.reader([clean_api_key(text, source)])
    return [clean_api_key(key, f"a key in {source}") for key in keys]


def _read_key_file(path: str, source: str) -> list[str]:
    """Reads llama-server's format: one key a line, and comment lines that begin with #."""
    if not path.strip():
        raise LongstrideError(f"{source} is empty, perhaps from an unset variable; name a file or leave it out")

    try:
        text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")
    except OSError as error:
        # The path is not shown, since a key may have been given in its place.
        raise LongstrideError(f"cannot read the file of {source} ({error.strerror}); check its path") from None
    except UnicodeError:
        raise LongstrideError(f"{path} is not UTF-8 text; save it as UTF-8") from None

    keys = []
    for line_number, line in enumerate(text.split("\n"), start=1):
        content = line.strip()
        if content and not content.startswith("#"):
            keys.append(clean_api_key(content, f"line {line_number} of {path}"))

    if not keys:
        raise LongstrideError(f"{path} holds no key; write one a line, or leave {source} out")
    return keys
