"""config.json, read with checks that name the key at fault."""

from typing import Any

from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError


class ModelConfig:
    """A model's settings. Those of a multimodal model's text part lie over the top level's. Null counts as absent."""

    def __init__(self, values: dict[str, Any], file: str = "config.json", source: ModelSource | None = None) -> None:
        self.file, self.source = file, source
        self.used: set[str] = set()  # the keys that have been read or checked
        text = values.get("text_config")
        levels = [values, text] if isinstance(text, dict) else [values]
        self.values = {key: value for level in levels for key, value in level.items() if value is not None}
        if values.get("tie_word_embeddings") is not None:  # the head belongs to the outer model
            self.values["tie_word_embeddings"] = values["tie_word_embeddings"]

    @classmethod
    def read(cls, source: ModelSource) -> "ModelConfig":
        source.require("config.json")
        return cls(source.json("config.json"), source.name if source.gguf else "config.json", source)

    def get(self, key: str, default: Any = None) -> Any:
        self.used.add(key)
        return self.values.get(key, default)

    def size(self, key: str, default: int | None = None, multiple_of: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value <= 0 or value % multiple_of:
            raise self.refuse(key, "a positive " + (f"multiple of {multiple_of}" if multiple_of > 1 else "integer"))
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not value > 0:
            raise self.refuse(key, "a positive number")
        return float(value)

    def integers(self, key: str, below: int) -> list[int]:
        """A list, which is empty if the key is absent."""
        values = self.get(key, [])
        if not isinstance(values, list) or not all(type(value) is int and 0 <= value < below for value in values):
            raise self.refuse(key, f"a list of integers from 0 to {below - 1}")
        return values

    def token(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 <= value < self.size("vocab_size"):
            raise self.refuse(key, "a token id")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if isinstance(value, str):  # "false" would count as true
            raise self.refuse(key, "true or false, without quotes")
        return bool(value)

    def layer_types(self, default: list[str], *supported: str, key: str = "layer_types") -> list[str]:
        """One kind for each layer, of which there are as many as in `default`."""
        kinds = self.get(key, default)
        if not isinstance(kinds, list) or len(kinds) != len(default) or any(kind not in supported for kind in kinds):
            raise self.refuse(key, f"{' or '.join(supported)} for each of {len(default)} layers")
        return kinds

    def expect(self, key: str, *supported: object) -> None:
        """Refuses a setting that would change the maths in a way that is not implemented."""
        if self.get(key) not in (None, *supported):
            raise self.refuse(key, " or ".join(map(repr, supported)) or "none")

    def refuse(self, key: str, wanted: str) -> LongstrideError:
        found = f"has {key} = {self.values[key]!r}" if key in self.values else f"lacks {key}"
        return LongstrideError(f"{self.file} {found}, where Longstride needs {wanted}; mend it or use another model")
