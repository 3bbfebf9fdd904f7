"""Describes a command's own flags and positional arguments to the translator."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from longstride.cli.compat.words import FlagWord, parse_flag_word
from longstride.cli.secrets import SECRET_FLAGS
from longstride.config.compat.flags import FOREIGN_FLAGS, SPELLINGS, Arity, find_foreign_flag, negate_flag
from longstride.errors import LongstrideError

# Every command has these flags. The translator consumes them, so Typer never sees them.
MODEL_FLAGS = ("--model-path", "--model")
CONFIG_FLAG = "--config"


class OwnFlag(NamedTuple):
    """One of the command's own flags."""

    names: Sequence[str]
    arity: Arity
    is_json: bool = False  # it accepts `--flag.key value`

    @property
    def canonical_name(self) -> str:
        return self.names[0]


class CommandSpec:
    """Looks names up among a command's own flags and the table of foreign ones."""

    def __init__(self, flags: Sequence[OwnFlag], positional_names: Sequence[str]) -> None:
        """The first positional argument is the model."""
        self.positional_names = positional_names
        self.own_flags: dict[str, OwnFlag] = {}
        for flag in flags:
            for name in flag.names:
                self.own_flags[name] = flag

    def parse(self, word: str) -> FlagWord:
        return parse_flag_word(word, self.own_flags)

    def find_own_flag(self, name: str) -> OwnFlag | None:
        """Returns the command's flag of that name, or the switch that the name turns off."""
        if name in self.own_flags:
            return self.own_flags[name]

        negated = self.own_flags.get(negate_flag(name))
        if negated and negated.arity is Arity.SWITCH and name not in FOREIGN_FLAGS:  # --mmproj takes a file
            return negated
        return None

    def is_known(self, name: str) -> bool:
        if name in MODEL_FLAGS or name == CONFIG_FLAG:
            return True
        return self.find_own_flag(name) is not None or find_foreign_flag(name) is not None

    def accepts_list(self, name: str) -> bool:
        """Says whether a config file may give this known flag a list. A foreign flag's values are checked singly."""
        own_flag = self.find_own_flag(name)
        if own_flag:
            return own_flag.arity is Arity.MANY
        return name not in MODEL_FLAGS

    def canonical_name(self, name: str) -> str:
        """Returns the one name that all the names of a known flag share."""
        if name in MODEL_FLAGS:
            return MODEL_FLAGS[0]
        own_flag = self.find_own_flag(name)
        return own_flag.canonical_name if own_flag else name

    def unknown_flag_error(self, word: FlagWord) -> LongstrideError:
        """The error shows no more of the word than can be a name, since an API key may be glued to it."""
        dotted_name = ".".join([word.name, *word.json_path])
        shown = re.split(r"[^\w.-]", dotted_name)[0]
        for secret_flag in SECRET_FLAGS:
            # One more character is a typo, such as a plural.
            if shown.startswith(secret_flag) and len(shown) > len(secret_flag) + 1:
                shown = secret_flag + "..."

        known_names = [*self.own_flags, *MODEL_FLAGS, CONFIG_FLAG, *FOREIGN_FLAGS, *SPELLINGS]
        [nearest] = difflib.get_close_matches(shown, known_names, n=1, cutoff=0)
        if nearest == shown:
            return LongstrideError(f"{shown} is not a flag of this command, or its value is not set apart from it")
        return LongstrideError(f"unknown flag {shown}; the nearest is {nearest}")
