"""Parses a tool call that is written as JSON: {"name": "add", "arguments": {"x": 1}}.

If the name comes first, the arguments are streamed. With its keys in another order, a call is judged only when whole.
"""

from functools import partial
from typing import Any, NamedTuple

from longstride.frontend.parsers.json_members import peek_more_members, read_members
from longstride.frontend.parsers.parts import Emit, ToolCall
from longstride.frontend.parsers.scanner import Parsing, Scanner, Sink
from longstride.frontend.schemas.inspection import Schema, listed_properties
from longstride.frontend.schemas.json_values import dump_json, parse_json
from longstride.frontend.tokenization.markers import MISTRAL_ARGUMENTS, MISTRAL_CALL_ID
from longstride.frontend.tool_calling.syntaxes import JsonSyntax
from longstride.frontend.tool_calling.tools import NAME_CHARACTERS, Tools, is_tool_name

_ARGUMENT_KEYS = ("arguments", "parameters")
_QUOTED_ARGUMENT_KEYS = tuple(f'"{key}"' for key in _ARGUMENT_KEYS)
_IGNORED_KEYS = {"type", "id", "index"}  # a call may have these beside its name and arguments


class CallName(NamedTuple):
    name: str  # empty if the text is no call
    precedes_arguments: bool


def parse_json_call(scanner: Scanner, tools: Tools, emit: Emit) -> Parsing[bool]:
    """Emits the call that begins here, and says whether it was one."""
    start = scanner.position
    name = yield from _read_head(scanner)
    if name:
        emit("call", name)
        yield from _stream_arguments(scanner, tools.parameters_of(name), partial(emit, "arguments"))
        return True

    scanner.rewind_to(start)
    call = yield from _read_whole_call(scanner)
    if call is None:
        return False
    emit("call", call.name)
    emit("arguments", call.arguments)
    return True


def parse_named_json_call(scanner: Scanner, emit: Emit) -> Parsing[bool]:
    """Emits a call of the form add[ARGS]{"x": 1} that begins here, and says whether it was one."""
    name = yield from scanner.take_run(NAME_CHARACTERS)
    if name and (yield from scanner.take(MISTRAL_CALL_ID)):
        yield from scanner.take_run(NAME_CHARACTERS)
    if not name or not (yield from scanner.take_sequence(MISTRAL_ARGUMENTS, "{")):
        return False

    emit("call", name)
    emit("arguments", "{")
    missing_closers = yield from read_members(scanner, partial(emit, "arguments"))
    if missing_closers == "" and (yield from scanner.take("}")):
        emit("arguments", "}")
    return True


def read_call_name(scanner: Scanner) -> Parsing[CallName]:
    """Reads as little as tells whether a call begins here, and of which tool."""
    yield from scanner.take_whitespace()
    start = scanner.position
    name = yield from _read_head(scanner)
    if name:
        return CallName(name, precedes_arguments=True)

    is_object = scanner.position > start
    if is_object and (yield from scanner.peek_any((*_QUOTED_ARGUMENT_KEYS, '"function"'))):
        scanner.rewind_to(start)
        call = yield from _read_whole_call(scanner)
        if call is not None:
            name = call.name
    return CallName(name, precedes_arguments=False)


def _read_head(scanner: Scanner) -> Parsing[str]:
    """Reads a call up to its arguments, if its name comes before them. Returns the name, or else the empty string."""
    if not (yield from scanner.take("{")):
        return ""
    yield from scanner.take_whitespace()

    before_name: tuple[str, ...] = ('"name"', ":", '"')
    if (yield from scanner.peek('"type"')):
        before_name = JsonSyntax.type_member + before_name
    if not (yield from scanner.take_sequence(*before_name)):
        return ""
    name = yield from scanner.take_run(NAME_CHARACTERS)
    if not (yield from scanner.take_sequence('"', ",")):
        return ""

    yield from scanner.take_whitespace()
    if not (yield from scanner.take_first(*_QUOTED_ARGUMENT_KEYS)):
        return ""
    if not (yield from scanner.take_sequence(":")):
        return ""
    yield from scanner.take_whitespace()
    has_object = yield from scanner.peek("{")
    return name if has_object else ""


def _read_whole_call(scanner: Scanner) -> Parsing[ToolCall | None]:
    """Reads a whole object, and returns the call that it spells, if any."""
    members: list[str] = []
    yield from scanner.take("{")
    missing_closers = yield from read_members(scanner, members.append)
    if missing_closers is None:
        return None
    is_closed = yield from scanner.take("}")
    if not is_closed or (yield from peek_more_members(scanner)):
        return None

    try:
        return _as_tool_call(_parse_members(members))
    except (ValueError, RecursionError):
        return None


def _as_tool_call(call: dict[str, Any]) -> ToolCall | None:
    # OpenAI's form has the name and the arguments under "function".
    if call.keys() - _IGNORED_KEYS == {"function"} and isinstance(call["function"], dict):
        call = call["function"]

    name = call.get("name")
    if not isinstance(name, str) or not is_tool_name(name):
        return None
    other_keys = call.keys() - _IGNORED_KEYS - {"name"}
    if len(other_keys) > 1 or not other_keys.issubset(_ARGUMENT_KEYS):
        return None

    arguments = call[other_keys.pop()] if other_keys else None
    if arguments is None or arguments == "":
        arguments = {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(arguments, dict):
        return None
    return ToolCall(name, dump_json(arguments))


def _stream_arguments(scanner: Scanner, schema: Schema, sink: Sink) -> Parsing[None]:
    """Streams the arguments. Their last brace waits until the end of the call shows that it was theirs."""
    chunks: list[str] = []

    def write(text: str) -> None:
        chunks.append(text)
        sink(text)

    opening_brace = yield from scanner.take("{")
    write(opening_brace)
    missing_closers = yield from read_members(scanner, write)
    if missing_closers is None:
        return

    is_call_closed = False
    has_closing_brace = yield from scanner.take("}")
    if has_closing_brace:
        has_lost_argument = yield from _read_trailing_members(scanner, schema)
        if has_lost_argument:
            return
        is_call_closed = yield from scanner.take_repeats("}")
        if (yield from peek_more_members(scanner)):
            return

    closers = missing_closers + "}"
    if is_call_closed or _can_only_close_at_end("".join(chunks) + closers, schema):
        sink(closers)


def _read_trailing_members(scanner: Scanner, schema: Schema) -> Parsing[bool]:
    """Reads the members of a call after its arguments. Says whether one may be an argument that lost its place."""
    has_comma = yield from scanner.take_sequence(",")
    if not has_comma:
        return False
    yield from scanner.take_whitespace()
    if (yield from scanner.peek("{")):  # the next call of a list
        return False

    members: list[str] = []
    yield from read_members(scanner, members.append)
    try:
        keys = set(_parse_members(members))
    except ValueError:
        return True
    harmless_keys = _IGNORED_KEYS - listed_properties(schema).keys()
    return not keys.issubset(harmless_keys)


def _parse_members(members: list[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = parse_json("{" + "".join(members) + "}")
    return parsed


def _can_only_close_at_end(arguments: str, root: Schema) -> bool:
    """Says whether the brackets that the model left out can only belong at the end of these arguments."""
    try:
        pending: list[tuple[Any, object]] = [(parse_json(arguments), root)]
    except ValueError:
        return True  # they are broken with or without the brackets

    while pending:
        value, schema = pending.pop()
        if isinstance(value, list):
            for item in value:
                if isinstance(item, list) and len(item) > 1:
                    return False  # its later items may belong to the outer list
                pending.append((item, None))
        elif isinstance(value, dict):
            properties = listed_properties(schema, root)
            for key, member in value.items():
                if _may_hold_outer_members(member, properties.get(key), properties, root):
                    return False
                pending.append((member, properties.get(key)))
    return True


def _may_hold_outer_members(value: object, schema: object, outer_properties: Schema, root: Schema) -> bool:
    """Says whether the value is an object in which a key after the first may belong to the object around it."""
    if not isinstance(value, dict):
        return False
    inner_only_keys = listed_properties(schema, root).keys() - outer_properties.keys()
    later_keys = list(value)[1:]
    return not inner_only_keys.issuperset(later_keys)
