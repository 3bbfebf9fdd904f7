"""Writes the grammar of an output's tool calls, in a model's tool format."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from longstride.frontend.grammar.gemma_calls import gemma_call_grammar
from longstride.frontend.grammar.harmony import harmony_call_grammar
from longstride.frontend.grammar.lark import OPTIONAL_WHITESPACE, LarkBuilder, literal, one_of, regex_body, sequence
from longstride.frontend.grammar.tagged_calls import dsml_call_grammar, xml_call_grammar
from longstride.frontend.schemas.inspection import Schema
from longstride.frontend.tokenization.markers import MISTRAL_ARGUMENTS, MISTRAL_CALL_ID
from longstride.frontend.tool_calling.formats import ToolFormat
from longstride.frontend.tool_calling.syntaxes import (
    CallSyntax,
    DsmlSyntax,
    GemmaSyntax,
    HarmonySyntax,
    JsonSyntax,
    NamedJsonSyntax,
    XmlSyntax,
)
from longstride.frontend.tool_calling.tools import Tool, Tools

# The schema that each tool is held to, by its name. A tool that has none takes any arguments.
EnforcedSchemas = Mapping[str, Schema]

_COLON = "/: ?/"
_COMMA = "/, ?/"
_BOUNDED_WHITESPACE = r"[ \n]{0,8}"
_ANY_WHITESPACE = r"[ \t\r\n]*"


class CallsGrammar(NamedTuple):
    whole: str  # all of an output's calls, with their markers
    after_marker: str  # the rest of one block of calls, after its start marker


def calls_grammar(lark: LarkBuilder, tool_format: ToolFormat, tools: Tools, schemas: EnforcedSchemas) -> CallsGrammar:
    """Returns expressions for calls of the allowed tools."""
    calls = []
    for tool in tools.allowed:
        calls.append(single_call_grammar(lark, tool_format.main_syntax, tool, schemas.get(tool.name)))
    any_call = lark.add_rule(" | ".join(calls))
    after_marker = lark.add_rule(_rest_of_block(tool_format, tools, any_call))

    marker = one_of(*map(literal, tool_format.start_markers))
    if tool_format.is_marker_optional:
        marker += "?"

    if not tool_format.has_single_block:
        repetition = "+" if tools.allows_parallel_calls else ""
        whole = f"({marker} {after_marker}){repetition}"
    elif tool_format.is_marker_optional:
        whole = sequence(marker, after_marker)
    else:
        whole = sequence(OPTIONAL_WHITESPACE, marker, after_marker)
    return CallsGrammar(whole, after_marker)


def text_or_calls_grammar(lark: LarkBuilder, tool_format: ToolFormat, tools: Tools, schemas: EnforcedSchemas) -> str:
    """Returns an expression for calls that need no marker, or for any text that the parser will not take for one.

    The lexer is greedy, so a call's first lexeme runs to the end of its name, where it can no longer be text.
    """
    syntax = tool_format.leading_syntax
    assert syntax is not None
    marker = regex_body(tool_format.start_marker.replace("|", r"\|"))

    calls = []
    for tool in tools.allowed:
        head = _json_head_pattern([tool.name], _BOUNDED_WHITESPACE)
        rest = _json_after_name(lark, syntax, tool, schemas.get(tool.name))
        calls.append(rf"/[ \n]{{0,4}}({marker})?{head}/ {rest}")

    any_head = _json_head_pattern([tool.name for tool in tools.allowed], _ANY_WHITESPACE)
    holds_call = f"/({_ANY_WHITESPACE}{any_head}|(?s:.*){marker})(?s:.*)/"
    text = lark.add_terminal(f"/(?s:.+)/ & ~{holds_call}")

    any_call = lark.add_rule(" | ".join(calls))
    if tools.allows_parallel_calls:
        return f"{text}? | {any_call} ({literal(tool_format.separator)} {any_call})*"
    return f"{text}? | {any_call}"


def single_call_grammar(lark: LarkBuilder, syntax: CallSyntax, tool: Tool, schema: Schema | None) -> str:
    """Returns an expression for one call of the tool, whose arguments fit `schema` if there is one."""
    if isinstance(syntax, XmlSyntax):
        return xml_call_grammar(lark, syntax, tool, schema)
    if isinstance(syntax, DsmlSyntax):
        return dsml_call_grammar(lark, syntax, tool, schema)
    if isinstance(syntax, GemmaSyntax):
        return gemma_call_grammar(lark, tool, schema)
    if isinstance(syntax, HarmonySyntax):
        return harmony_call_grammar(lark, tool, schema)
    if isinstance(syntax, NamedJsonSyntax):
        call_id = f"({literal(MISTRAL_CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
        head = lark.add_terminal(sequence(literal(tool.name), call_id, literal(MISTRAL_ARGUMENTS)))
        return sequence(head, lark.add_arguments(schema, strict=tool.strict))

    # These are the lexemes of a JSON object, so that the lexer can follow a call and a JSON output at once.
    head = sequence(literal("{"), literal('"name"'), _COLON, literal(f'"{tool.name}"'))
    return sequence(head, _json_after_name(lark, syntax, tool, schema))


def _rest_of_block(tool_format: ToolFormat, tools: Tools, call: str) -> str:
    """Returns an expression for the calls that share one pair of markers, and for the end marker."""
    items = [OPTIONAL_WHITESPACE]
    if tool_format.list_start:
        items += [literal(tool_format.list_start), OPTIONAL_WHITESPACE]
    items.append(call)

    if tool_format.has_single_block and tools.allows_parallel_calls:
        next_call = call
        if tool_format.separator:
            next_call = sequence(literal(tool_format.separator), OPTIONAL_WHITESPACE, call)
        items.append(f"({next_call})*")

    if tool_format.end_marker:
        items += [literal(tool_format.end_marker), OPTIONAL_WHITESPACE]
    return sequence(*items)


def _json_after_name(lark: LarkBuilder, syntax: JsonSyntax, tool: Tool, schema: Schema | None) -> str:
    key = literal(f'"{syntax.arguments_key}"')
    arguments = lark.add_arguments(schema, strict=tool.strict)
    return sequence(_COMMA, key, _COLON, arguments, literal("}"), OPTIONAL_WHITESPACE)


def _json_head_pattern(names: Iterable[str], whitespace: str) -> str:
    """Returns a regular expression for a JSON call of one of these tools, up to the end of its name."""
    any_name = regex_body("|".join(map(re.escape, names)))
    type_member = whitespace.join(JsonSyntax.type_member) + whitespace
    return whitespace.join([r"\{", f'({type_member})?"name"', ":", f'"({any_name})"'])
