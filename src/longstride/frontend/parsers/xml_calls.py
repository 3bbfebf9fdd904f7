"""Parses a tool call in Qwen3.5's syntax: <function=add><parameter=x>1</parameter></function>."""

from functools import partial
from itertools import product

from longstride.frontend.parsers.parts import Emit
from longstride.frontend.parsers.scanner import Parsing, Scanner
from longstride.frontend.parsers.tagged_calls import ParameterTag, TaggedCallReader
from longstride.frontend.schemas.inspection import Schema, allowed_types, listed_properties
from longstride.frontend.tool_calling.bare_strings import is_bare_string
from longstride.frontend.tool_calling.syntaxes import TaggedSyntax, XmlSyntax
from longstride.frontend.tool_calling.tools import NAME_CHARACTERS, Tools

# A value that is only null or None, up to the start of the tag after it.
_NULL_VALUES = ["".join(pieces) for pieces in product(("", "\n"), ("null", "None"), ("\n<", "</"))]


def parse_xml_call(scanner: Scanner, syntax: XmlSyntax, tools: Tools, emit: Emit) -> Parsing[bool]:
    """Emits the call that begins here, and says whether it was one."""
    yield from scanner.take(syntax.opening)
    name = yield from scanner.take_run(NAME_CHARACTERS)
    if not name:
        return False
    if not (yield from scanner.take(">")):
        return False

    emit("call", name)
    schema = tools.parameters_of(name)
    reader = TaggedCallReader(scanner, syntax, _read_parameter_tag, schema, partial(emit, "arguments"))
    yield from reader.read(function_tag=f"{syntax.opening}{name}>")
    return True


def _read_parameter_tag(scanner: Scanner, syntax: TaggedSyntax, root: Schema) -> Parsing[ParameterTag | None]:
    written_key = yield from scanner.take_run(syntax.key_characters)
    if not (yield from scanner.take(">")):
        return None
    if (yield from scanner.peek(">\n")):  # the model doubled the bracket
        yield from scanner.take(">")

    properties = listed_properties(root)
    key = _intended_key(written_key, properties)
    if key is None:
        return None

    schema = properties.get(key)
    is_null = False
    if "null" in allowed_types(schema, root):
        is_null = yield from scanner.peek_any(_NULL_VALUES)
    is_string = not is_null and is_bare_string(schema, root)
    return ParameterTag(f"{syntax.parameter_start}{written_key}>", key, is_string)


def _intended_key(written_key: str, properties: Schema) -> str | None:
    """Forgives stray quotes and spaces around a key that the schema lists. Any other key must be flawless."""
    if written_key in properties:
        return written_key
    key = written_key.strip(" =\"'")
    if key in properties:
        return key
    if not key or "<" in key or key != written_key:
        return None
    return key
