"""Turns a request's JSON schema, regular expression, GBNF grammar and tools into a checked `GrammarSpec`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial

from longstride.config.sampling_params import SamplingParams
from longstride.engine.protocol import GrammarSpec, ReasoningState
from longstride.errors import RequestError
from longstride.frontend.grammar import harmony
from longstride.frontend.grammar.backend import GrammarBackend
from longstride.frontend.grammar.deep_stack import run_on_deep_stack
from longstride.frontend.grammar.enforceable import enforceable_part
from longstride.frontend.grammar.gbnf import add_gbnf
from longstride.frontend.grammar.lark import MAX_LARK_CHARACTERS, OPTIONAL_WHITESPACE, LarkBuilder, literal, regex_body
from longstride.frontend.grammar.tool_calls import (
    EnforcedSchemas,
    calls_grammar,
    single_call_grammar,
    text_or_calls_grammar,
)
from longstride.frontend.schemas.inspection import Schema, is_lenient
from longstride.frontend.schemas.json_values import plain_json
from longstride.frontend.schemas.limits import check_limits
from longstride.frontend.tool_calling.formats import ToolFormat
from longstride.frontend.tool_calling.reasoning_formats import HARMONY_ASSISTANT, THINK_TAGS, ReasoningFormat
from longstride.frontend.tool_calling.tools import Tool, Tools


@dataclass(frozen=True)
class _Regex:
    pattern: str


@dataclass(frozen=True)
class _Gbnf:
    grammar: str


class _AnyMessage:
    """Any text of one Harmony message."""


# What the whole content of an output must match.
_Constraint = Schema | _Regex | _Gbnf | _AnyMessage


@dataclass
class _Grammars:
    """The Lark text for each stretch of an output, as in `GrammarSpec`."""

    start: str | None = None
    after_reasoning: str | None = None
    tool_call: str | None = None


def has_structured_output(params: SamplingParams) -> bool:
    """Says whether a request has a JSON schema, a regular expression or a GBNF grammar."""
    return params.grammar is not None or bool(params.regex) or params.json_schema is not None


class GrammarCompiler:
    """Writes a request's grammars and compiles them once, so that a bad one is refused early. Any thread may use it."""

    def __init__(
        self, backend: GrammarBackend, tool_format: ToolFormat, reasoning_format: ReasoningFormat = THINK_TAGS
    ) -> None:
        self._backend = backend
        self._tool_format = tool_format
        self._reasoning_format = reasoning_format

    def compile(
        self, params: SamplingParams, tools: Tools, reasoning_state: ReasoningState, reasoning_budget: int | None
    ) -> GrammarSpec | None:
        """Returns None if the output needs no grammar matcher. Raises `RequestError` if it cannot be enforced."""
        if reasoning_state is ReasoningState.CLOSED:
            reasoning_budget = None
        constraint = _read_constraint(params)
        if constraint is None and reasoning_budget is not None and self._tool_format.is_harmony:
            constraint = _AnyMessage()  # or else the model could go on reasoning in a new message

        grammars = self._compile_with_fallbacks(constraint, tools, reasoning_state)
        if grammars == _Grammars() and reasoning_budget is None:
            return None

        end_marker = self._reasoning_format.end_marker
        reasoning_end_tokens = []
        if reasoning_budget is not None:
            reasoning_end_tokens = self._backend.tokenizer.encode(end_marker, add_special_tokens=False)
        return GrammarSpec(
            reasoning_state=reasoning_state,
            start_grammar=grammars.start,
            after_reasoning_grammar=grammars.after_reasoning,
            tool_call_grammar=grammars.tool_call,
            tool_call_markers=self._tool_format.start_markers,
            reasoning_budget=reasoning_budget,
            reasoning_end_tokens=tuple(reasoning_end_tokens),
            reasoning_start_marker=self._reasoning_format.start_marker,
            reasoning_end_marker=end_marker,
        )

    def _compile_with_fallbacks(
        self, constraint: _Constraint | None, tools: Tools, reasoning_state: ReasoningState
    ) -> _Grammars:
        """Tries every schema whole. If that fails, those that are not strict lose what cannot be enforced."""
        strict_schemas = {tool.name: tool.parameters for tool in tools.allowed if tool.strict}
        # A required call also holds the tools that are not strict to their schemas.
        lenient_tools = [tool for tool in tools.allowed if tools.is_call_required and not tool.strict]
        lenient_schemas = {tool.name: tool.parameters for tool in lenient_tools}

        try:
            return self._compile(constraint, tools, reasoning_state, strict_schemas | lenient_schemas)
        except RequestError:
            if isinstance(constraint, Mapping) and is_lenient(constraint):
                constraint = run_on_deep_stack(partial(enforceable_part, constraint))
            elif not lenient_tools:
                raise

        lenient_schemas = self._enforceable_schemas(lenient_tools)
        with suppress(RequestError):
            return self._compile(constraint, tools, reasoning_state, strict_schemas | lenient_schemas)

        # The lenient schemas may be too large together.
        return self._compile(constraint, tools, reasoning_state, strict_schemas)

    def _enforceable_schemas(self, tools: Sequence[Tool]) -> dict[str, Schema]:
        """Returns the enforceable part of each tool's schema. A tool whose part still does not compile is left out."""
        schemas = {}
        total_size = 0
        for tool in tools:
            total_size += len(json.dumps(tool.parameters))
            if total_size > MAX_LARK_CHARACTERS:
                break
            with suppress(RequestError):
                check_limits(tool.parameters, f"the schema of {tool.name}")
                schema = run_on_deep_stack(partial(enforceable_part, tool.parameters))
                lark = LarkBuilder()
                call = single_call_grammar(lark, self._tool_format.main_syntax, tool, schema)
                self._backend.check(lark.build(call), keep=False)
                schemas[tool.name] = schema
        return schemas

    def _compile(
        self, constraint: _Constraint | None, tools: Tools, reasoning_state: ReasoningState, schemas: EnforcedSchemas
    ) -> _Grammars:
        grammars = self._write_grammars(constraint, tools, reasoning_state, schemas)
        for grammar in astuple(grammars):
            if grammar is not None:
                self._backend.check(grammar)
        return grammars

    def _write_grammars(
        self, constraint: _Constraint | None, tools: Tools, reasoning_state: ReasoningState, schemas: EnforcedSchemas
    ) -> _Grammars:
        grammars = _Grammars()
        has_strict_tool = any(tool.strict for tool in tools.allowed)
        restricts_calls = has_strict_tool or len(tools.allowed) < len(tools.offered)
        if constraint is None and not tools.is_call_required and not restricts_calls:
            return grammars
        for name, schema in schemas.items():
            check_limits(schema, f"the schema of {name}")
        if self._tool_format.is_harmony:
            return self._write_harmony_grammars(constraint, tools, reasoning_state, schemas)

        lark = LarkBuilder()
        alternatives = []  # for the whole content after the reasoning; with none, it is free text
        if constraint is not None and not tools.is_call_required:
            alternatives.append(_constraint_grammar(lark, constraint))

        allows_free_text = constraint is None and not tools.is_call_required
        if tools.allowed and allows_free_text and self._tool_format.is_marker_optional:
            alternatives.append(text_or_calls_grammar(lark, self._tool_format, tools, schemas))
        elif tools.allowed:
            calls = calls_grammar(lark, self._tool_format, tools, schemas)
            if not allows_free_text:
                alternatives.append(calls.whole)
            if restricts_calls and not tools.is_call_required:
                grammars.tool_call = lark.build(calls.after_marker)
        if not alternatives:
            return grammars

        content = " | ".join(alternatives)
        if reasoning_state is ReasoningState.CLOSED:
            grammars.start = lark.build(content)
            return grammars
        if reasoning_state is ReasoningState.UNDECIDED:
            grammars.start = lark.build(f"{content} | {literal(self._reasoning_format.start_marker)}")
        grammars.after_reasoning = lark.build(f"{OPTIONAL_WHITESPACE} ({content})")
        return grammars

    def _write_harmony_grammars(
        self, constraint: _Constraint | None, tools: Tools, reasoning_state: ReasoningState, schemas: EnforcedSchemas
    ) -> _Grammars:
        """A call begins with no marker of its own, so one grammar holds all that follows the reasoning."""
        lark = LarkBuilder()
        calls = [harmony.harmony_call_grammar(lark, tool, schemas.get(tool.name)) for tool in tools.allowed]
        content = None
        if not tools.is_call_required:
            content = _constraint_grammar(lark, _AnyMessage() if constraint is None else constraint)
        if reasoning_state is ReasoningState.CLOSED:
            return _Grammars(start=lark.build(harmony.continuation_grammar(content, calls)))

        has_preamble = constraint is None and not tools.is_call_required
        messages = lark.add_rule(harmony.messages_grammar(lark, content, calls, has_preamble=has_preamble))
        grammars = _Grammars(after_reasoning=lark.build(f"{literal(HARMONY_ASSISTANT)} {messages}"))
        if reasoning_state is ReasoningState.UNDECIDED:
            grammars.start = lark.build(f"{messages} | {literal(self._reasoning_format.start_marker)}")
        return grammars


def _read_constraint(params: SamplingParams) -> _Constraint | None:
    if params.grammar is not None:
        return _Gbnf(params.grammar)
    if params.regex:
        return _Regex(params.regex)
    if params.json_schema is None:
        return None
    schema: Schema = plain_json(params.json_schema, "the JSON schema")
    check_limits(schema, "the JSON schema")
    return schema


def _constraint_grammar(lark: LarkBuilder, constraint: _Constraint) -> str:
    if isinstance(constraint, _AnyMessage):
        return harmony.free_text_grammar(lark)
    if isinstance(constraint, _Gbnf):
        return add_gbnf(lark, constraint.grammar)
    if isinstance(constraint, _Regex):
        return lark.add_terminal(f"/{regex_body(constraint.pattern)}/")
    return lark.add_json(constraint)
