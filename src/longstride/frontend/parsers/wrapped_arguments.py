"""Unwraps arguments that a model has put inside a single parameter, as in {"arguments": {"path": "tides.txt"}}."""

from contextlib import suppress

from longstride.frontend import schemas
from longstride.frontend.parsers.bare_values import as_json
from longstride.frontend.parsers.parts import Emit, Kind
from longstride.frontend.tools import Tools

_WRAPPER = "arguments"
# A tool that lists no parameters takes any, so these could be meant for it.
_OTHER_WRAPPERS = ("parameters", "args", "input")


class ArgumentsUnwrapper:
    """Passes one call's parts on. Holds its arguments back only while they may be wrapped."""

    def __init__(self, tools: Tools, emit: Emit) -> None:
        self._tools = tools
        self._emit = emit
        self._openings: list[str] = []  # how wrapped arguments would begin, without spaces
        self._start = ""  # how these begin, without spaces
        self._held: list[str] = []

    def emit(self, kind: Kind, text: str) -> None:
        if kind == "call":
            self._openings = [f'{{"{key}":' for key in self._wrappers(text)]
            self._emit(kind, text)
            return
        self._held.append(text)
        if not self._start.endswith(":"):
            start, colon, _ = (self._start + "".join(text.split())).partition(":")
            self._start = start + colon
            self._openings = [opening for opening in self._openings if opening.startswith(self._start)]
        if not self._openings:
            self._emit(kind, "".join(self._held))
            self._held = []

    def finish(self) -> None:
        text = "".join(self._held)
        with suppress(ValueError, RecursionError):
            (inner,) = schemas.parse_json(text).values()
            if isinstance(inner, str):
                inner = schemas.parse_json(inner)
            if isinstance(inner, dict):
                text = as_json(inner)
        self._emit("arguments", text)

    def _wrappers(self, name: str) -> list[str]:
        if name not in self._tools.offered:
            return []
        schema = self._tools.parameters(name)
        own = schemas.properties(schema).keys() | schemas.required_names(schema)
        keys = (_WRAPPER, *_OTHER_WRAPPERS) if own else (_WRAPPER,)
        return [key for key in keys if key not in own]
