"""Chooses a model's reasoning parser and tool format, from its chat template or from the options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from longstride.config.fields import to_flag
from longstride.config.options import EngineOptions
from longstride.engine.protocol import ReasoningState
from longstride.errors import LongstrideError
from longstride.frontend.tokenization import markers
from longstride.frontend.tokenization.markers import DSML, GRANITE_TOOL_CALL, TOOL_CALL
from longstride.frontend.tool_calling.formats import ToolFormatName
from longstride.frontend.tool_calling.reasoning_formats import (
    GEMMA_THOUGHT,
    HARMONY_ANALYSIS,
    MISTRAL_THINK_TAGS,
    TAGGED_FORMATS,
    THINK_TAGS,
    ReasoningFormat,
)

T = TypeVar("T")

# SGLang's and vLLM's names for --reasoning-parser.
_REASONING_PARSERS: dict[str, ReasoningFormat | None] = {
    "qwen3": THINK_TAGS,
    "qwen3_thinking": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "deepseek_v4": THINK_TAGS,
    "deepseekv4": THINK_TAGS,
    "deepseek_v41": THINK_TAGS,
    "deepseekv41": THINK_TAGS,
    "nano_v3": THINK_TAGS,
    "super_v3": THINK_TAGS,
    "nemotron_3": THINK_TAGS,
    "nemotron_v3": THINK_TAGS,
    "mistral": MISTRAL_THINK_TAGS,
    "gemma4": GEMMA_THOUGHT,
    "openai_gptoss": HARMONY_ANALYSIS,
    "gpt_oss": HARMONY_ANALYSIS,
    "none": None,
}
# Their names for --tool-call-parser.
_TOOL_CALL_PARSERS: dict[str, ToolFormatName] = {
    "qwen3_coder": "xml",
    "qwen3_xml": "xml",
    "qwen": "json",
    "qwen25": "json",
    "hermes": "json",
    "deepseek_v4": "dsml",
    "deepseekv4": "dsml",
    "deepseek_v41": "spaced_dsml",
    "deepseekv41": "spaced_dsml",
    "granite": "granite",
    "granite4": "json",
    "nemotron_json": "nemotron",
    "llama3_json": "llama3",
    "llama3": "llama3",
    "mistral": "mistral",
    "gemma4": "gemma4",
    "openai": "harmony",
    "gpt_oss": "harmony",
}
# A template has the first tool format of which it contains every text.
_TEMPLATE_SIGNATURES: dict[ToolFormatName, tuple[str, ...]] = {
    "harmony": (markers.HARMONY_CHANNEL, markers.HARMONY_MESSAGE),
    "gemma4": (markers.GEMMA_TOOL_CALL,),
    "mistral_named": (markers.MISTRAL_TOOL_CALLS, markers.MISTRAL_ARGUMENTS),
    "mistral": (markers.MISTRAL_TOOL_CALLS,),
    "nemotron": (markers.NEMOTRON_TOOL_CALL,),
    "spaced_dsml": (f"{DSML} ",),
    "dsml": (DSML,),
    "xml": (TOOL_CALL, "<function="),
    "json": (TOOL_CALL,),
    "granite": (GRANITE_TOOL_CALL, "<|start_of_role|>"),
    "llama3": ("<|start_header_id|>ipython", '"parameters": '),
}


@dataclass(frozen=True)
class OutputFormat:
    """Describes how a model marks its reasoning and writes its tool calls."""

    has_reasoning: bool
    tool_format_name: ToolFormatName
    template_has_tools: bool  # if not, the messages must describe them
    reasoning_format: ReasoningFormat = THINK_TAGS

    @classmethod
    def choose(cls, template: str, options: EngineOptions) -> Self:
        """Follows the options where they name a parser, and else the text of the chat template."""
        detected_reasoning = _detect_reasoning_format(template)
        reasoning = _look_up_parser(
            "reasoning_parser", options.reasoning_parser, _REASONING_PARSERS, detected_reasoning
        )

        detected_tools = _detect_tool_format(template)
        tool_format = _look_up_parser("tool_call_parser", options.tool_call_parser, _TOOL_CALL_PARSERS, detected_tools)
        if tool_format == "mistral" and detected_tools == "mistral_named":  # one name stands for both
            tool_format = detected_tools

        has_tools = "tools" in template
        if tool_format == "harmony" or reasoning is HARMONY_ANALYSIS:  # one parser reads reasoning, content and calls
            return cls(True, "harmony", has_tools, HARMONY_ANALYSIS)
        if tool_format is None or not has_tools:
            tool_format = "generic"
            has_tools = False
        return cls(reasoning is not None, tool_format, has_tools, reasoning or THINK_TAGS)

    def reasoning_state_after(self, prompt: str, continued_text: str = "") -> ReasoningState:
        """Returns the reasoning state in which an output starts after this prompt.

        A user's text may hold markers, so only the very end of the prompt counts, and `continued_text`: the assistant's
        own message at that end, if the output continues one.
        """
        if not self.has_reasoning:
            return ReasoningState.CLOSED

        prompt = prompt.rstrip()
        start_marker = self.reasoning_format.start_marker
        end_marker = self.reasoning_format.end_marker
        if continued_text and prompt.removesuffix(continued_text.strip()).rstrip().endswith(start_marker):
            continued_text = start_marker + continued_text  # the template has opened the reasoning in front of it
        continues_reasoning = continued_text.rfind(start_marker) > continued_text.rfind(end_marker)
        if prompt.endswith(start_marker) or continues_reasoning:
            return ReasoningState.OPEN
        if prompt.endswith(end_marker) or continued_text or not prompt.endswith(self.reasoning_format.turn_opening):
            return ReasoningState.CLOSED
        return ReasoningState.UNDECIDED


def _look_up_parser(option: str, name: str | None, parsers: Mapping[str, T], detected: T | None) -> T | None:
    """Returns `detected` if the option leaves the choice to the template."""
    key = str(name or "auto").lower().replace("-", "_")
    if key == "auto":
        return detected
    if key not in parsers:
        raise LongstrideError(f"{to_flag(option)} {name} is not supported; use one of auto, {', '.join(parsers)}")
    return parsers[key]


def _detect_reasoning_format(template: str) -> ReasoningFormat | None:
    for reasoning in TAGGED_FORMATS:
        if reasoning.start_marker in template or reasoning.end_marker in template:
            return reasoning
    return None


def _detect_tool_format(template: str) -> ToolFormatName | None:
    for name, signature in _TEMPLATE_SIGNATURES.items():
        if all(text in template for text in signature):
            return name
    return None
