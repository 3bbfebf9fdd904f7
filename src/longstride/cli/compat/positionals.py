"""Decides which words are the model and the other positional arguments.

A misplaced word may be an API key or part of one, so no error here repeats a word.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from longstride.cli.secrets import SECRET_FLAGS
from longstride.config.error_collector import ErrorCollector

PathExists = Callable[[str], bool]

_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+(:\S+)?", re.ASCII)  # owner/name, or owner/name:Q4_K_M


class Positional(NamedTuple):
    """A word that is neither a flag nor a flag's value."""

    text: str
    previous_flag: str | None = None  # the flag that comes, with its values, directly before this word
    follows_joined_value: bool = False  # that flag was written as `--flag=value`


def resolve_positionals(
    given: Sequence[Positional],
    names: Sequence[str],
    errors: ErrorCollector,
    path_exists: PathExists,
    *,
    model_from_flag: str | None,
    model_from_file: str | None,
) -> list[str]:
    """Returns one word for each name, the model first. After an error they are blank, and must not be used."""
    positionals = list(given)
    if model_from_flag is not None:
        positionals.insert(0, Positional(model_from_flag))
    elif model_from_file and len(positionals) < len(names):
        positionals.insert(0, Positional(model_from_file))

    blanks = [""] * len(names)
    if len(positionals) < len(names):
        if not errors.messages:  # otherwise the word may have gone with an unknown flag or an unreadable file
            errors.add(f"{names[len(positionals)]} is missing (see --help)")
        return blanks

    error = _find_misplaced_word(positionals, names, path_exists, has_model_in_file=bool(model_from_file))
    if error:
        errors.add(error)
        return blanks
    return [positional.text for positional in positionals]


def _find_misplaced_word(
    positionals: Sequence[Positional], names: Sequence[str], path_exists: PathExists, *, has_model_in_file: bool
) -> str | None:
    """Returns the error to report, if there is one."""
    if len(positionals) > len(names):
        previous_flags = [positional.previous_flag for positional in positionals if positional.previous_flag]
        place = f" after {previous_flags[-1]}" if previous_flags else ""
        return f"there is a stray word{place}; give {' and '.join(names)} first, and quote a value that has spaces"

    # A model's name is printed and sent to the hub, so a word that may be a key is never taken for one.
    model = positionals[0]
    if _may_be_a_key(model, path_exists, has_model_in_file=has_model_in_file):
        return f"a word after {model.previous_flag} may be a key or the model; give the model first, or as --model"

    if model.text.lstrip().startswith("--"):
        return "a flag and its value are quoted as one word; give two words, or join them with ="
    return None


def _may_be_a_key(word: Positional, path_exists: PathExists, *, has_model_in_file: bool) -> bool:
    if word.follows_joined_value:
        may_be_second_key = has_model_in_file and word.previous_flag == "--api-key"
        return may_be_second_key and not _looks_like_model(word.text, path_exists)
    if has_model_in_file:  # the line needs no model, so nothing suggests that the word is one
        return word.previous_flag in SECRET_FLAGS

    # Of the secrets, only --api-key takes any number of words.
    return word.previous_flag == "--api-key" and not _looks_like_model(word.text, path_exists)


def _looks_like_model(text: str, path_exists: PathExists) -> bool:
    if _HUB_NAME.fullmatch(text):
        return True
    folder, _, _ = text.rpartition(":")  # as in FOLDER:Q4_K_M
    return path_exists(text) or path_exists(folder)
