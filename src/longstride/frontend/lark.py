"""Writes grammars in llguidance's dialect of Lark."""

import json

from longstride.errors import RequestError
from longstride.frontend.schemas import Schema, for_grammar, is_lenient

MAX_CHARACTERS = 2**21
GAP = r"/[ \n]{1,4}/?"  # bounded, like every space in these grammars, since a model can get stuck writing spaces

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    """To stand between slashes. Its digits and word characters are those of ASCII, as in JSON Schema."""
    from llguidance import regex_to_lark

    return regex_to_lark(pattern.encode(errors="replace").decode(), "dw")


class Lark:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._definitions: list[str] = []
        self._size = 0

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def json(self, schema: Schema, *, strict: bool = True) -> str:
        """Unless strict, it passes over the keywords that no grammar can enforce."""
        strict = strict and not is_lenient(schema)
        options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule("%json " + json.dumps({**for_grammar(schema), "x-guidance": options}))

    def text(self, start: str) -> str:
        # Without forcing, any tokens that spell the right bytes are allowed, and the tokenizer is never called back.
        text = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._definitions])
        return text.encode(errors="replace").decode()

    def define(self, name: str, body: str) -> None:
        """Adds a rule, or a terminal if the name is in upper case."""
        self._definitions.append(f"{name}: {body}")
        self._size += len(body)
        if self._size > MAX_CHARACTERS:
            raise RequestError("the schemas are too large to enforce together; send fewer or smaller ones")

    def _named(self, kind: str, body: str) -> str:
        if body not in self._names:
            self._names[body] = f"{kind}_{len(self._names)}"
            self.define(self._names[body], body)
        return self._names[body]
