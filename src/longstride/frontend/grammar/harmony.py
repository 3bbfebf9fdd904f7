"""Writes the grammar of gpt-oss's messages. parsers/harmony_parser.py describes the format."""

from collections.abc import Sequence

from longstride.frontend.grammar.lark import LarkBuilder, literal, one_of, sequence, text_without
from longstride.frontend.schemas.inspection import Schema
from longstride.frontend.tokenization.markers import (
    HARMONY_CALL,
    HARMONY_CHANNEL,
    HARMONY_CONSTRAIN,
    HARMONY_END,
    HARMONY_MESSAGE,
)
from longstride.frontend.tool_calling.reasoning_formats import HARMONY_ASSISTANT
from longstride.frontend.tool_calling.syntaxes import HARMONY
from longstride.frontend.tool_calling.tools import Tool

_COMMENTARY = f"{HARMONY_CHANNEL}commentary"
_NEXT_MESSAGE = literal(HARMONY_END + HARMONY_ASSISTANT)
_JSON_TYPE = f'((" " {literal(HARMONY_CONSTRAIN)}? | {literal(HARMONY_CONSTRAIN)}) ("json" | "JSON"))?'
_TEXT = text_without(HARMONY_END, HARMONY_CALL)


def harmony_call_grammar(lark: LarkBuilder, tool: Tool, schema: Schema | None) -> str:
    """Returns an expression for a message that calls the tool, from after its role up to its stop token."""
    recipient = f" {HARMONY.opening}{tool.name}"
    address = one_of(literal(_COMMENTARY + recipient), literal(recipient + _COMMENTARY))
    header = lark.add_terminal(sequence(address, _JSON_TYPE, literal(HARMONY_MESSAGE)))
    return sequence(header, lark.add_arguments(schema, strict=tool.strict))


def free_text_grammar(lark: LarkBuilder) -> str:
    """Returns an expression for any text of one message."""
    return lark.add_terminal(f"/(?s:.+)/ & {_TEXT}") + "?"


def messages_grammar(lark: LarkBuilder, content: str | None, calls: Sequence[str], *, has_preamble: bool) -> str:
    """Returns an expression for what follows the reasoning and the next role: the final content, or a call.

    With `has_preamble`, a message to the user may come first.
    """
    alternatives = list(calls)
    if content is not None:
        final = sequence(literal(f"{HARMONY_CHANNEL}final"), _JSON_TYPE, literal(HARMONY_MESSAGE))
        alternatives.append(sequence(lark.add_terminal(final), one_of(content)))
    if not has_preamble:
        return one_of(*alternatives)

    preamble = lark.add_terminal(sequence(literal(_COMMENTARY + HARMONY_MESSAGE), _TEXT, _NEXT_MESSAGE))
    return sequence(f"{preamble}?", one_of(*alternatives))


def continuation_grammar(content: str | None, calls: Sequence[str]) -> str:
    """Returns the same for an output that begins inside the final message."""
    alternatives = [] if content is None else [content]
    if calls:
        alternatives.append(sequence(_NEXT_MESSAGE, one_of(*calls)))
    return one_of(*alternatives)
