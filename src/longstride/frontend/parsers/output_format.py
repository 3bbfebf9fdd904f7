"""How a model marks its reasoning and spells its tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from longstride.config.options import EngineOptions, flag
from longstride.engine.protocol import ReasoningState
from longstride.errors import LongstrideError
from longstride.frontend.parsers.parts import CALL, DSML, END_THINK, GRANITE_CALL, THINK
from longstride.frontend.parsers.tool_formats import ToolFormatName

T = TypeVar("T")

# SGLang's and vLLM's names.
_REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "qwen3_thinking", "deepseek_r1"), True),
    **dict.fromkeys(("deepseek_v4", "deepseekv4", "deepseek_v41", "deepseekv41"), True),
    "none": False,
}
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
# A template has the first form of which it holds every sign.
_SIGNS: dict[ToolFormatName, tuple[str, ...]] = {
    "spaced_dsml": (f"{DSML} ",),
    "dsml": (DSML,),
    "xml": (CALL, "<function="),
    "json": (CALL,),
    "granite": (GRANITE_CALL, "<|start_of_role|>"),
    "llama3": ("<|start_header_id|>ipython", '"parameters": '),
}


@dataclass(frozen=True)
class OutputFormat:
    thinks: bool
    form: ToolFormatName
    template_has_tools: bool  # if not, the messages must describe them

    @classmethod
    def choose(cls, template: str, options: EngineOptions) -> "OutputFormat":
        marked = THINK in template or END_THINK in template
        shown = next((form for form, signs in _SIGNS.items() if all(sign in template for sign in signs)), None)
        thinks = _named("reasoning_parser", options.reasoning_parser, _REASONING_PARSERS, marked)
        form = _named("tool_call_parser", options.tool_call_parser, _TOOL_CALL_PARSERS, shown)
        return cls(thinks, form, True) if form and "tools" in template else cls(thinks, "generic", False)

    def thinking_after(self, prompt: str, begun: str = "") -> ReasoningState:
        """Only the end of a prompt counts, and `begun`, the assistant's own words there: a user's may hold markers."""
        if not self.thinks:
            return ReasoningState.CLOSED
        prompt = prompt.rstrip()
        if prompt.endswith(THINK) or begun.rfind(THINK) > begun.rfind(END_THINK):
            return ReasoningState.OPEN
        return ReasoningState.CLOSED if begun or prompt.endswith(END_THINK) else ReasoningState.UNDECIDED


def _named(option: str, name: str | None, known: Mapping[str, T], automatic: T) -> T:
    key = str(name or "auto").lower().replace("-", "_")
    if key != "auto" and key not in known:
        raise LongstrideError(f"{flag(option)} {name} is not supported; use one of auto, {', '.join(known)}")
    return known.get(key, automatic)
