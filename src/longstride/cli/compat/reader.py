"""Reads one source of flags: the command line, or the entries of a --config file."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from longstride.cli.compat.command_spec import CONFIG_FLAG, MODEL_FLAGS, CommandSpec, OwnFlag
from longstride.cli.compat.flag_values import FlagValues, JsonKey
from longstride.cli.compat.positionals import Positional
from longstride.cli.compat.words import FlagWord, looks_like_flag
from longstride.cli.secrets import SECRET_FLAGS
from longstride.config.compat.flags import IMPLIED_DEFAULTS, VALUE_SPELLINGS, Arity, ForeignFlag, find_foreign_flag
from longstride.config.error_collector import ErrorCollector
from longstride.errors import LongstrideError

# An unset shell variable must not pass for a choice. An empty --host would listen on every address.
_NEVER_BLANK = (*MODEL_FLAGS, CONFIG_FLAG, "--api-key", "--api-key-file", "--host", "--served-model-name")


class ConfigEntry(NamedTuple):
    """One `flag: value` of a --config file."""

    location: str  # the prefix of every error about it
    flag: str
    values: list[str]


class SourceReader:
    """Sorts the words of one source into its attributes. Foreign flags become notices or errors on the way."""

    def __init__(self, command: CommandSpec, errors: ErrorCollector) -> None:
        self.values = FlagValues()
        self.model: str | None = None
        self.positionals: list[Positional] = []
        self.config_files: list[str] = []
        self.implied_defaults: list[str] = []  # as `--flag=value` words
        self.notices: list[str] = []

        self._command = command
        self._errors = errors
        self._unread: deque[str] = deque()
        self._num_expected_positionals = len(command.positional_names)

    def read_argv(self, argv: Sequence[str]) -> None:
        if any(self._command.parse(text).name in MODEL_FLAGS for text in argv):
            self._num_expected_positionals -= 1

        self._unread = deque(argv)
        previous_flag = None
        follows_joined_value = False
        while self._unread:
            text = self._unread.popleft()
            if text == "--":
                self.positionals += map(Positional, self._unread)
                return

            if looks_like_flag(text):
                word = self._command.parse(text)
                with self._errors.collect():
                    self._read_flag(word)
                # An unknown flag may have a key glued to it, so errors about positionals must not name it.
                previous_flag = word.name if self._command.is_known(word.name) else None
                follows_joined_value = word.value is not None
            else:
                self.positionals.append(Positional(text, previous_flag, follows_joined_value))
                previous_flag = None

    def read_config_entries(self, entries: Sequence[ConfigEntry]) -> None:
        seen_settings: set[tuple[str, ...]] = set()
        for entry in entries:
            with self._errors.collect(entry.location):
                self._check_config_entry(entry, seen_settings)
                for value in entry.values:
                    self._read_flag(self._command.parse(f"{entry.flag}={value}"))

    def _check_config_entry(self, entry: ConfigEntry, seen_settings: set[tuple[str, ...]]) -> None:
        """Refuses what only a file can get wrong, and adds the entry to `seen_settings`."""
        word = self._command.parse(entry.flag)
        if word.name == CONFIG_FLAG:
            raise LongstrideError(f"a file cannot name another; give {CONFIG_FLAG} twice on the command line")
        if not self._command.is_known(word.name) or "=" in entry.flag:
            raise self._command.unknown_flag_error(word)

        setting = (self._command.canonical_name(word.name), *word.json_path)
        if setting in seen_settings:
            raise LongstrideError(f"{word.typed_name} repeats an earlier line's flag; keep one")
        seen_settings.add(setting)

        if len(entry.values) > 1 and not self._command.accepts_list(word.name):
            raise LongstrideError(f"{word.typed_name} takes one value, not a list")

    def _read_flag(self, word: FlagWord) -> None:
        """Reads a flag and its values."""
        own_flag = self._command.find_own_flag(word.name)
        foreign_flag = find_foreign_flag(word.name)

        if word.name in MODEL_FLAGS:
            self.model = self._take_value(word)
        elif word.name == CONFIG_FLAG:
            self.config_files.append(self._take_value(word))
        elif own_flag and (own_flag.is_json or not word.json_path):
            self._read_own_flag(word, own_flag)
        elif foreign_flag and not own_flag:
            self._read_foreign_flag(word, foreign_flag)
        else:
            while self._can_extend_list():
                self._unread.popleft()
            raise self._command.unknown_flag_error(word)

    def _read_own_flag(self, word: FlagWord, flag: OwnFlag) -> None:
        name = flag.canonical_name
        if flag.arity is Arity.SWITCH:
            is_negated = word.name not in flag.names
            self.values.switches[name] = word.switch_value() != is_negated
        elif word.json_path:
            key = JsonKey(name, word.json_path, self._take_value(word))
            self.values.json_keys.append(key)
        elif flag.arity is Arity.MANY:
            values = self._take_values(word)
            self.values.words.setdefault(name, []).extend(values)
        else:
            self.values.words[name] = [self._take_value(word)]

        is_off = flag.arity is Arity.SWITCH and not word.switch_value()
        is_foreign_spelling = word.typed_name not in self._command.own_flags
        if word.typed_name in IMPLIED_DEFAULTS and is_foreign_spelling and not is_off:
            self.implied_defaults.append(IMPLIED_DEFAULTS[word.typed_name])

    def _read_foreign_flag(self, word: FlagWord, flag: ForeignFlag) -> None:
        if flag.arity is Arity.SWITCH:
            is_negated = word.name != flag.name
            if flag.is_ignored:
                flag = flag._replace(name=word.name)  # so that the notice keeps a `no-`
            self._check_foreign_flag(flag, word.switch_value() != is_negated)
            return

        text = self._take_foreign_value(word, flag)
        translation = VALUE_SPELLINGS.get(f"{word.name} {text}")
        own_word = self._command.parse(translation) if translation else None

        if own_word and self._command.is_known(own_word.name):
            self._read_flag(own_word)
        elif word.json_path:
            json_object: dict[str, Any] = {}
            JsonKey(word.name, word.json_path, text).write_into(json_object, overwrite=True)
            self._check_foreign_flag(flag, json_object)
        else:
            self._check_foreign_flag(flag, text)

    def _check_foreign_flag(self, flag: ForeignFlag, value: object) -> None:
        notice = flag.check(value)
        if notice:
            self.notices.append(notice)

    def _take_foreign_value(self, word: FlagWord, flag: ForeignFlag) -> str:
        """Returns a list's values joined by spaces. A foreign list may be empty."""
        if flag.arity is Arity.ONE:
            return self._take_value(word)
        if word.value is None and not self._next_is_value():
            return ""
        return " ".join(self._take_values(word))

    def _take_value(self, word: FlagWord) -> str:
        value = self._take_first_value(word)
        _check_not_blank(word, [value])
        return value

    def _take_values(self, word: FlagWord) -> list[str]:
        values = [self._take_first_value(word)]
        while self._next_belongs_to(word):
            values.append(self._unread.popleft())

        _check_not_blank(word, values)
        return values

    def _next_belongs_to(self, word: FlagWord) -> bool:
        """Says whether the next word is one more value of a flag that takes a list."""
        if not self._can_extend_list():
            return False
        if len(self.positionals) >= self._num_expected_positionals:
            return True

        # A positional argument is still missing. It is never a number, and among keys it can only be the last word.
        if self._unread[0].isdecimal():
            return True
        takes_several_keys = word.name == "--api-key" and word.value is None
        return takes_several_keys and self._can_extend_list(index=1)

    def _take_first_value(self, word: FlagWord) -> str:
        if word.value is not None:
            return word.value
        if self._next_is_value():
            return self._unread.popleft()

        if word.name in SECRET_FLAGS and self._unread and not self._command.is_known(self._next_name()):
            self._unread.popleft()  # a key that looks like a flag must not be reported as an unknown one
            raise LongstrideError(f"{word.name} needs a value; join one that begins with -- to it by =")
        raise LongstrideError(f"{word.name} needs a value")

    def _next_name(self) -> str:
        return self._command.parse(self._unread[0]).name

    def _next_is_value(self) -> bool:
        return bool(self._unread) and not self._next_name().startswith("--")

    def _can_extend_list(self, index: int = 0) -> bool:
        """Says whether an unread word may be a list's value.

        A mistyped short flag must not join a list, where it and its value would become API keys.
        """
        if index >= len(self._unread):
            return False
        text = self._unread[index]
        return not self._command.parse(text).name.startswith("--") and not looks_like_flag(text)


def _check_not_blank(word: FlagWord, values: Sequence[str]) -> None:
    if word.name in _NEVER_BLANK and not all(value.strip() for value in values):
        raise LongstrideError(f"{word.name} is empty, perhaps from an unset variable; give a value or leave it out")
