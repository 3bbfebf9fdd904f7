"""Writes grammars in llguidance's dialect of Lark."""

import json
import re

from longstride.errors import RequestError
from longstride.frontend.grammar.schema_rewrites import prepare_for_llguidance
from longstride.frontend.schemas.inspection import Schema, is_leaf, is_lenient

MAX_LARK_CHARACTERS = 2**21

# All whitespace in these grammars is bounded, since a model can get stuck writing it.
OPTIONAL_WHITESPACE = r"/[ \n]{1,4}/?"
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# Without forcing, any tokens that spell the right bytes are allowed, and llguidance never calls the tokenizer.
_HEADER = '%llguidance {"no_forcing": true}'


def literal(text: str) -> str:
    """Returns an expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False)


def regex_body(pattern: str) -> str:
    """Returns a regular expression as it stands between slashes. `\\d` and `\\w` are ASCII, as in JSON Schema."""
    from llguidance import regex_to_lark

    return regex_to_lark(_without_surrogates(pattern), "dw")


def text_without(*markers: str) -> str:
    """Returns the body of a terminal for any text, even an empty one, that holds none of the markers."""
    any_marker = regex_body("|".join(map(re.escape, markers)))
    return f"(/(?s:.*)/ & ~/(?s:.*)({any_marker})(?s:.*)/)"


def sequence(*expressions: str) -> str:
    return " ".join(expressions)


def one_of(*expressions: str) -> str:
    return f"({' | '.join(expressions)})"


class LarkBuilder:
    """Collects the definitions of a grammar. Equal definitions share one name."""

    def __init__(self) -> None:
        self._names_by_body: dict[str, str] = {}
        self._definitions: list[str] = []
        self._num_characters = 0

    def add_rule(self, body: str) -> str:
        """Defines a rule, and returns its name."""
        return self._add("rule", body)

    def add_terminal(self, body: str) -> str:
        """Defines a terminal, which the lexer matches as one lexeme, and returns its name."""
        return self._add("TERMINAL", body)

    def add_json(self, schema: Schema, *, strict: bool = True) -> str:
        """Defines a rule for the JSON that fits a schema. Unless strict, it ignores what no grammar can enforce."""
        lenient = not strict or is_lenient(schema)
        options = {**_JSON_LAYOUT, "lenient": lenient, "coerce_one_of": lenient}
        prepared = {**prepare_for_llguidance(schema), "x-guidance": options}
        return self.add_rule("%json " + json.dumps(prepared))

    def add_arguments(self, schema: Schema | None, *, strict: bool) -> str:
        """Defines a rule for a tool's arguments as a JSON object. Without a schema, any object fits."""
        schema = schema or {}
        if is_leaf(schema):
            schema = {**schema, "type": "object"}
        return self.add_json(schema, strict=strict)

    def define(self, name: str, body: str) -> None:
        """Defines a rule of this name, or a terminal if the name is in upper case."""
        self._definitions.append(f"{name}: {body}")
        self._num_characters += len(body)
        if self._num_characters > MAX_LARK_CHARACTERS:
            raise RequestError("the schemas are too large to enforce together; send fewer or smaller ones")

    def build(self, start: str) -> str:
        """Returns the text of the grammar that matches the expression `start`."""
        lines = [_HEADER, f"start: {start}", *self._definitions]
        return _without_surrogates("\n".join(lines))

    def _add(self, prefix: str, body: str) -> str:
        name = self._names_by_body.get(body)
        if name is None:
            name = f"{prefix}_{len(self._names_by_body)}"
            self._names_by_body[body] = name
            self.define(name, body)
        return name


def _without_surrogates(text: str) -> str:
    """Replaces lone surrogates, which can be passed neither to llguidance nor to another process."""
    return text.encode(errors="replace").decode()
