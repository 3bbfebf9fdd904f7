"""How a model marks its reasoning and spells its tool calls."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from longstride.engine.options import EngineOptions, flag
from longstride.errors import LongstrideError
from longstride.text.parts import CALL, END_THINK, THINK, Thinking

Form = Literal["xml", "json"]
T = TypeVar("T")

# SGLang's and vLLM's names.
_REASONING_PARSERS = {"qwen3": True, "qwen3_thinking": True, "deepseek_r1": True, "none": False}
_TOOL_CALL_PARSERS: dict[str, Form] = {
    "qwen3_coder": "xml",
    "qwen3_xml": "xml",
    "qwen": "json",
    "qwen25": "json",
    "hermes": "json",
}


@dataclass(frozen=True)
class Markup:
    thinks: bool
    form: Form
    template_has_tools: bool  # if not, the messages must describe them

    @classmethod
    def choose(cls, template: str, options: EngineOptions) -> "Markup":
        form: Form = "xml" if "<function=" in template else "json"
        stated = options.tool_call_parser not in (None, "auto")
        return cls(
            _named(
                "reasoning_parser",
                options.reasoning_parser,
                _REASONING_PARSERS,
                THINK in template or END_THINK in template,
            ),
            _named("tool_call_parser", options.tool_call_parser, _TOOL_CALL_PARSERS, form),
            "tools" in template and (stated or CALL in template),
        )

    def thinking_after(self, prompt: str, begun: str = "") -> Thinking:
        """Only the end of a prompt counts, and `begun`, the assistant's own words there: a user's may hold markers."""
        if not self.thinks:
            return Thinking.CLOSED
        prompt = prompt.rstrip()
        if prompt.endswith(THINK) or begun.rfind(THINK) > begun.rfind(END_THINK):
            return Thinking.OPEN
        return Thinking.CLOSED if begun or prompt.endswith(END_THINK) else Thinking.UNDECIDED


def _named(option: str, name: str | None, known: dict[str, T], automatic: T) -> T:
    key = str(name or "auto").lower().replace("-", "_")
    if key != "auto" and key not in known:
        raise LongstrideError(f"{flag(option)} {name} is not supported; use one of auto, {', '.join(known)}")
    return known.get(key, automatic)
