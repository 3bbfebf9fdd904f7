"""Writes the grammar of an output's tool calls, in a model's format."""

from collections.abc import Mapping
from typing import NamedTuple

from longstride.frontend.lark import GAP, Lark, literal, regex
from longstride.frontend.parsers.tool_formats import ToolFormat
from longstride.frontend.schemas import Schema
from longstride.frontend.tools import Tools

# By the tool's name. A tool that has none takes any arguments.
EnforcedSchemas = Mapping[str, Schema]


class CallGrammar(NamedTuple):
    whole: str
    after_marker: str


def call_grammar(lark: Lark, form: ToolFormat, tools: Tools, enforced: EnforcedSchemas) -> CallGrammar:
    spelling = form.spellings[0]
    bodies = [spelling.grammar(lark, tool.name, enforced.get(tool.name), tool.strict) for tool in tools.allowed]
    block = _block(form, tools, lark.rule(" | ".join(bodies)))
    after_marker = lark.rule(f"{GAP} {block}")
    marker = f"({' | '.join(map(literal, form.call_markers))})"
    if form.marker_is_optional:
        marker += "?"
    if form.one_block:
        lead = "" if form.marker_is_optional else GAP
        return CallGrammar(f"{lead} {marker} {after_marker}", after_marker)
    repeat = "+" if tools.parallel else ""
    return CallGrammar(f"({marker} {after_marker}){repeat}", after_marker)


def text_or_calls_grammar(lark: Lark, form: ToolFormat, tools: Tools, enforced: EnforcedSchemas) -> str:
    """For a format whose calls need no marker: calls, or any text that the parser will not take for one.

    The lexer is greedy, so a call's first lexeme runs to the end of its name, where it can no longer be text.
    """
    spelling = form.leading
    assert spelling is not None
    marker = regex(form.call.replace("|", r"\|"))
    bodies = []
    for tool in tools.allowed:
        head = spelling.head_pattern([tool.name], space=r"[ \n]{0,8}")
        rest = spelling.grammar_after_name(lark, enforced.get(tool.name), tool.strict)
        bodies.append(rf"/[ \n]{{0,4}}({marker})?{head}/ {rest}")
    any_space = r"[ \t\r\n]*"
    any_head = spelling.head_pattern([tool.name for tool in tools.allowed], any_space)
    text = lark.terminal(f"/(?s:.+)/ & ~/({any_space}{any_head}|(?s:.*){marker})(?s:.*)/")
    calls = lark.rule(" | ".join(bodies))
    if tools.parallel:
        calls = f"{calls} ({literal(form.separator)} {calls})*"
    return f"{text}? | {calls}"


def _block(form: ToolFormat, tools: Tools, call: str) -> str:
    """The calls that share one pair of markers, and the closing one."""
    parts = [literal(form.list_start), GAP, call] if form.list_start else [call]
    if form.one_block and tools.parallel:
        separator = f"{literal(form.separator)} {GAP}" if form.separator else ""
        parts.append(f"({separator} {call})*")
    if form.end_call:
        parts += [literal(form.end_call), GAP]
    return " ".join(parts)
