"""Finds the server's API keys. No message holds a key."""

import csv
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from longstride.config.refusals import Refusals
from longstride.errors import LongstrideError

log = logging.getLogger("longstride")

SECRET_FLAGS = ("--api-key", "--admin-api-key", "--hf-token", "--ssl-keyfile-password", "--connect-code")


def server_keys(keys: Sequence[str], files: Sequence[str]) -> tuple[str, ...]:
    """The keys of --api-key and --api-key-file, or else those of the environment."""
    refusals = Refusals()
    given: list[str] = []
    for key in keys:
        with refusals.collect():
            given.append(clean_key(key, "--api-key"))
    if any("," in key for key in given):
        log.warning("a comma in --api-key is part of the key; give several keys as separate words")
    for file in files:
        with refusals.collect():
            given += _file_keys(file, "--api-key-file")
    inherited = _environment_keys(refusals)
    refusals.raise_if_any()
    return tuple(given or inherited)


def clean_key(key: str, source: str) -> str:
    """A key without the white space around it, which no HTTP header can carry."""
    key = key.strip()
    if not key:
        raise LongstrideError(f"{source} is empty, perhaps from an unset variable; give a key or leave it out")
    if not key.isprintable():
        raise LongstrideError(f"{source} holds a line break or an invisible character; remove it")
    return key


def without_secrets(message: str, arguments: Sequence[str]) -> str:
    """A usage error without the words that follow a secret's flag."""
    secret = False
    for argument in arguments:
        words = re.split(r"[=\s]", argument, maxsplit=1)
        if argument.startswith("--"):
            secret = words.pop(0).replace("_", "-") in SECRET_FLAGS
        else:
            words = [argument]
        if secret and any(words):
            message = re.sub(rf"(?<![\w-]){re.escape(words[0])}(?![\w-])", "***", message)
    return message


def _environment_keys(refusals: Refusals) -> list[str]:
    readers = {
        "LONGSTRIDE_API_KEY": _one_key,
        "VLLM_API_KEY": _one_key,
        "LLAMA_API_KEY": _comma_separated_keys,
        "LLAMA_ARG_API_KEY_FILE": _file_keys,
    }
    keys: list[str] = []
    for variable, read in readers.items():
        if variable in os.environ:
            with refusals.collect():
                keys += read(os.environ[variable], variable)
    if "SGLANG_ADMIN_API_KEY" in os.environ:
        refusals.add("SGLANG_ADMIN_API_KEY is not supported: --api-key guards every route; unset it")
    return keys


def _one_key(text: str, source: str) -> list[str]:
    return [clean_key(text, source)]


def _comma_separated_keys(text: str, source: str) -> list[str]:
    [keys] = csv.reader([clean_key(text, source)])
    return [clean_key(key, f"a key in {source}") for key in keys]


def _file_keys(file: str, source: str) -> list[str]:
    """Reads llama-server's format: a key a line, and comments after #. A key given as the path must not be shown."""
    if not file.strip():
        raise LongstrideError(f"{source} is empty, perhaps from an unset variable; name a file or leave it out")
    try:
        text = Path(os.path.expanduser(file)).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LongstrideError(f"cannot read the file of {source} ({error.strerror}); check its path") from None
    except UnicodeError:
        raise LongstrideError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    keys = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip() and not line.strip().startswith("#"):
            keys.append(clean_key(line, f"line {number} of {file}"))
    if not keys:
        raise LongstrideError(f"{file} holds no key; write one a line, or leave {source} out")
    return keys
