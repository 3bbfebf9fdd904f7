"""Chooses a model's reasoning parser and tool format, from its chat template or from the options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from longstride.config.fields import to_flag
from longstride.config.options import EngineOptions
from longstride.engine.protocol import ReasoningState
from longstride.errors import LongstrideError
from longstride.frontend.tokenization.markers import DSML, END_THINK, GRANITE_TOOL_CALL, THINK, TOOL_CALL
from longstride.frontend.tool_calling.formats import ToolFormatName

T = TypeVar("T")

# SGLang's and vLLM's names for --reasoning-parser, and whether each looks for <think>.
_REASONING_PARSERS = {
    "qwen3": True,
    "qwen3_thinking": True,
    "deepseek_r1": True,
    "deepseek_v4": True,
    "deepseekv4": True,
    "deepseek_v41": True,
    "deepseekv41": True,
    "none": False,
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
    "llama3_json": "llama3",
    "llama3": "llama3",
}
# A template has the first tool format of which it contains every text.
_TEMPLATE_SIGNATURES: dict[ToolFormatName, tuple[str, ...]] = {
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

    @classmethod
    def choose(cls, template: str, options: EngineOptions) -> Self:
        """Follows the options where they name a parser, and else the text of the chat template."""
        has_reasoning = _look_up_parser("reasoning_parser", options.reasoning_parser, _REASONING_PARSERS)
        if has_reasoning is None:
            has_reasoning = THINK in template or END_THINK in template

        tool_format = _look_up_parser("tool_call_parser", options.tool_call_parser, _TOOL_CALL_PARSERS)
        if tool_format is None:
            tool_format = _detect_tool_format(template)

        if tool_format is None or "tools" not in template:
            return cls(has_reasoning, "generic", template_has_tools=False)
        return cls(has_reasoning, tool_format, template_has_tools=True)

    def reasoning_state_after(self, prompt: str, continued_text: str = "") -> ReasoningState:
        """Returns the reasoning state in which an output starts after this prompt.

        A user's text may hold markers, so only the very end of the prompt counts, and `continued_text`: the assistant's
        own message at that end, if the output continues one.
        """
        if not self.has_reasoning:
            return ReasoningState.CLOSED

        prompt = prompt.rstrip()
        continues_reasoning = continued_text.rfind(THINK) > continued_text.rfind(END_THINK)
        if prompt.endswith(THINK) or continues_reasoning:
            return ReasoningState.OPEN
        if prompt.endswith(END_THINK) or continued_text:
            return ReasoningState.CLOSED
        return ReasoningState.UNDECIDED


def _look_up_parser(option: str, name: str | None, parsers: Mapping[str, T]) -> T | None:
    """Returns None if the option leaves the choice to the template."""
    key = str(name or "auto").lower().replace("-", "_")
    if key == "auto":
        return None
    if key not in parsers:
        raise LongstrideError(f"{to_flag(option)} {name} is not supported; use one of auto, {', '.join(parsers)}")
    return parsers[key]


def _detect_tool_format(template: str) -> ToolFormatName | None:
    for name, signature in _TEMPLATE_SIGNATURES.items():
        if all(text in template for text in signature):
            return name
    return None
