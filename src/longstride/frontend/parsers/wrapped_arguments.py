"""Unwraps arguments that a model has put inside a single parameter, as in {"arguments": {"path": "tides.txt"}}."""

from longstride.frontend.parsers.parts import Emit, PartKind
from longstride.frontend.schemas.inspection import listed_properties, required_by_any_branch
from longstride.frontend.schemas.json_values import dump_json, parse_json
from longstride.frontend.tool_calling.tools import Tools

_WRAPPER_KEY = "arguments"
# A tool that lists no parameters takes any, so these could be meant for it.
_OTHER_WRAPPER_KEYS = ("parameters", "args", "input")


class ArgumentsUnwrapper:
    """Passes one call's parts on. It holds the arguments back only while they may be wrapped."""

    def __init__(self, tools: Tools, emit: Emit) -> None:
        self._tools = tools
        self._emit = emit
        self._held: list[str] = []
        # Both of these run up to the first colon, and have no whitespace.
        self._head = ""  # how the arguments begin
        self._wrapped_heads: list[str] = []  # how they may still begin if they are wrapped

    def emit(self, kind: PartKind, text: str) -> None:
        if kind == "call":
            self._wrapped_heads = [f'{{"{key}":' for key in self._wrapper_keys(text)]
            self._emit(kind, text)
            return

        self._held.append(text)
        if not self._head.endswith(":"):
            self._extend_head(text)
        if not self._wrapped_heads:
            self._emit(kind, "".join(self._held))
            self._held = []

    def finish(self) -> None:
        """Emits the arguments that were held back, at the end of the call."""
        self._emit("arguments", _unwrap("".join(self._held)))

    def _extend_head(self, text: str) -> None:
        compact_text = "".join(text.split())
        before_colon, colon, _ = compact_text.partition(":")
        self._head += before_colon + colon
        self._wrapped_heads = [head for head in self._wrapped_heads if head.startswith(self._head)]

    def _wrapper_keys(self, tool_name: str) -> list[str]:
        if tool_name not in self._tools.offered:
            return []
        schema = self._tools.parameters_of(tool_name)
        own_keys = listed_properties(schema).keys() | required_by_any_branch(schema)
        if not own_keys:
            return [_WRAPPER_KEY]
        return [key for key in (_WRAPPER_KEY, *_OTHER_WRAPPER_KEYS) if key not in own_keys]


def _unwrap(arguments: str) -> str:
    """Returns the only member of the arguments if it is an object, or the JSON text of one. Other arguments stay."""
    try:
        [inner] = parse_json(arguments).values()
        if isinstance(inner, str):
            inner = parse_json(inner)
        return dump_json(inner) if isinstance(inner, dict) else arguments
    except (ValueError, RecursionError):
        return arguments
