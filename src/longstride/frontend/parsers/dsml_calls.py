"""Parses a tool call in DeepSeek's syntax: an invoke tag around parameter tags."""

from functools import partial

from longstride.frontend.parsers.parts import Emit
from longstride.frontend.parsers.scanner import Parsing, Scanner
from longstride.frontend.parsers.tagged_calls import ParameterTag, TaggedCallReader
from longstride.frontend.schemas.inspection import Schema, allowed_types, allows_strings, listed_properties
from longstride.frontend.tool_calling.syntaxes import DsmlSyntax, TaggedSyntax
from longstride.frontend.tool_calling.tools import NAME_CHARACTERS, Tools


def parse_dsml_call(scanner: Scanner, syntax: DsmlSyntax, tools: Tools, emit: Emit) -> Parsing[bool]:
    """Emits the call that begins here, and says whether it was one."""
    yield from scanner.take(syntax.opening)
    name = yield from scanner.take_run(NAME_CHARACTERS)
    if not name:
        return False
    if not (yield from scanner.take('"')):
        return False
    is_self_closing = yield from scanner.take_sequence("/")  # V4 sometimes ends a call without parameters so
    if not (yield from scanner.take(">")):
        return False

    emit("call", name)
    if is_self_closing:
        emit("arguments", "{}")
        return True
    schema = tools.parameters_of(name)
    reader = TaggedCallReader(scanner, syntax, _read_parameter_tag, schema, partial(emit, "arguments"))
    yield from reader.read(function_tag=f'{syntax.opening}{name}">')
    return True


def _read_parameter_tag(scanner: Scanner, syntax: TaggedSyntax, root: Schema) -> Parsing[ParameterTag | None]:
    key = yield from scanner.take_run(syntax.key_characters)
    string_attribute = "false"
    has_attribute = yield from scanner.take_sequence('"', 'string="')
    if has_attribute:
        string_attribute = yield from scanner.take_run(syntax.key_characters)
        yield from scanner.take('"')
    if string_attribute not in ("true", "false"):
        return None
    if not (yield from scanner.take_sequence(">")):
        return None

    # The schema overrules a tag that names a type which it forbids.
    schema = listed_properties(root).get(key)
    is_string = string_attribute == "true" and allows_strings(allowed_types(schema, root))
    return ParameterTag(f'{syntax.parameter_start}{key}" string="{string_attribute}">', key, is_string)
