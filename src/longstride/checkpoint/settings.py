"""Type-checked access to a JSON object, with errors that name the file and the key."""

from collections.abc import Mapping
from typing import Any

from longstride.errors import LongstrideError


class Settings:
    """Holds the keys of config.json, of an object inside it, or of a GGUF header. A null value counts as absent.

    Every getter records its key in `used_keys`, so that a caller can refuse the settings that nothing has read. Reading
    `values` directly records nothing.
    """

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        self.values = without_nulls(values)
        self.file = file  # how errors refer to these settings
        self.used_keys: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.used_keys.add(key)
        return self.values.get(key, default)

    def get_size(self, key: str, default: int | None = None, multiple_of: int = 1) -> int:
        """Returns a positive integer."""
        value = self.get(key, default)
        if type(value) is int and value > 0 and value % multiple_of == 0:
            return value
        if multiple_of > 1:
            raise self.error_for(key, f"a positive multiple of {multiple_of}")
        raise self.error_for(key, "a positive integer")

    def get_float(self, key: str, default: float | None = None) -> float:
        """Returns a positive float."""
        value = self.get(key, default)
        if isinstance(value, int | float) and value > 0:
            return float(value)
        raise self.error_for(key, "a positive number")

    def get_indices(self, key: str, below: int) -> list[int]:
        """Returns a list of integers in `range(below)`, which is empty if the key is absent."""
        values = self.get(key, [])
        if isinstance(values, list) and all(_is_index(value, below) for value in values):
            return values
        raise self.error_for(key, f"a list of integers from 0 to {below - 1}")

    def get_token_id(self, key: str, default: int | None = None) -> int:
        """Returns a token id, which must be below these settings' `vocab_size`."""
        value = self.get(key, default)
        if type(value) is int and _is_index(value, self.get_size("vocab_size")):
            return value
        raise self.error_for(key, "a token id")

    def get_bool(self, key: str, default: bool = False) -> bool:
        """Returns a boolean. A string is refused, because "false" would count as true."""
        value = self.get(key, default)
        if isinstance(value, str):
            raise self.error_for(key, "true or false, without quotes")
        return bool(value)

    def get_dict(self, key: str) -> dict[str, Any]:
        """Returns a nested object, which is empty if the key is absent."""
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error_for(key, "an object")
        return value

    def get_section(self, key: str) -> "Settings":
        """Returns a nested object as settings of its own."""
        return Settings(self.get_dict(key), self.file)

    def expect(self, key: str, *supported: object) -> None:
        """Raises unless the key is absent or has a supported value.

        Use it for a setting whose other values change the maths in a way that is not implemented.
        """
        value = self.get(key)
        if value is not None and value not in supported:
            choices = " or ".join(map(repr, supported))
            raise self.error_for(key, choices or "none")

    def error_for(self, key: str, wanted: str) -> LongstrideError:
        """Builds the error for a key whose value is missing or is not what is `wanted`."""
        found = f"has {key} = {self.values[key]!r}" if key in self.values else f"lacks {key}"
        return LongstrideError(f"{self.file} {found}, where Longstride needs {wanted}; fix it or use another model")


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _is_index(value: object, length: int) -> bool:
    return type(value) is int and 0 <= value < length
