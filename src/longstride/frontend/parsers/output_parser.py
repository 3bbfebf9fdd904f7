"""Divides a chat's answer, as it comes, into reasoning, text and tool calls."""

import re
from contextlib import suppress

from longstride.engine.protocol import ReasoningState
from longstride.frontend.parsers.parts import END_THINK, THINK, Emit, Kind, Part, tool_calls
from longstride.frontend.parsers.scanner import SPACE, Reading, Scanner, discard
from longstride.frontend.parsers.tool_formats import Spelling, ToolFormat
from longstride.frontend.parsers.wrapped_arguments import ArgumentsUnwrapper
from longstride.frontend.schemas import parse_json
from longstride.frontend.tools import Tools

_STRAY_CLOSERS = re.compile(r"(?:[\s\]};,]|</[^<>]*>)*")


class OutputParser:
    """Drops the markers and the spaces that set them off, and nothing else. What is not a call stays as text."""

    def __init__(self, thinking: ReasoningState, tools: Tools, form: ToolFormat) -> None:
        self.parts: list[Part] = []
        self.called = False
        self.done = False  # nothing more may follow
        self.thought_start: int | None = None  # in characters, once it is known
        self.thought_end: int | None = None
        self.seeks_markers = thinking is not ReasoningState.CLOSED or bool(tools.allowed)
        self._tools = tools
        self._form = form
        self._calls = form.call_markers if tools.allowed else ()
        self._scan = Scanner()
        self._reading = self._read(thinking)

    def add(self, text: str, *, last: bool = False, cut: bool = False) -> None:
        self._scan.feed(text, last=last, cut=cut)
        next(self._reading, None)

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append(Part(kind, text))
            self.called |= kind == "call"

    def _read(self, thinking: ReasoningState) -> Reading[None]:
        scan, prose = self._scan, _Prose("text", self._emit, holds_spaces=bool(self._calls))
        drafts: list[tuple[str, list[Part]]] = []
        if thinking is ReasoningState.UNDECIDED:
            if (yield from scan.phrase(THINK)):
                thinking = ReasoningState.OPEN
                yield from scan.take("\n")
            else:
                prose.write(scan.kept())
        if thinking is ReasoningState.OPEN:
            drafts = yield from self._read_thought()
        yield from self._read_answer(prose)
        # A call made while thinking stands, unless the model went on to make others or was not allowed to finish.
        if not self.called:
            for text, parts in drafts if self._tools.parallel else drafts[:1]:
                for part in [Part("reasoning", text)] if scan.cut else parts:
                    self._emit(*part)

    def _read_thought(self) -> Reading[list[tuple[str, list[Part]]]]:
        scan, prose, drafts = self._scan, _Prose("reasoning", self._emit), []
        self.thought_start = scan.position
        while (marker := (yield from scan.until((END_THINK, *self._calls), prose.write))) in self._calls:
            scan.keep()
            yield from scan.take(str(marker))
            yield from self._skip_calls()
            if parts := self._whole_calls(text := scan.kept()):
                drafts.append((text, parts))
            else:
                prose.write(text)
        if marker:
            self.thought_end = scan.position
            yield from scan.take(END_THINK)
            yield from scan.spaces()
        elif not drafts:
            prose.flush()
        return drafts

    def _skip_calls(self) -> Reading[None]:
        """Passes over what seem to be calls, after their marker."""
        scan, form = self._scan, self._form
        yield from scan.phrase(form.list_start)
        while spelling := (yield from self._next_spelling()):
            if not form.separator:
                yield from scan.until((form.end_call, END_THINK, form.call), discard)
                break
            # The bracket that closes a list may also be inside it.
            yield from spelling.read(scan, self._tools, lambda kind, text: None)
            if not (yield from scan.phrase(form.separator)):
                break
        yield from scan.take(form.end_call)

    def _whole_calls(self, text: str) -> list[Part]:
        reader = OutputParser(ReasoningState.CLOSED, self._tools, self._form)
        reader.add(text, last=True, cut=True)
        with suppress(ValueError):
            if [parse_json(call.arguments) for call in tool_calls(reader.parts)]:
                return reader.parts
        return []

    def _read_answer(self, prose: "_Prose") -> Reading[None]:
        scan = self._scan
        found = yield from self._read_leading_call(prose)
        while found or (yield from self._read_to_call(prose)):
            found = False
            prose.forget_spaces()
            yield from self._close_call(prose)
            if self._tools.parallel:
                yield from scan.spaces()
            if not self._tools.parallel or (yield from self._has_run_past_calls()):
                self.done = not scan.cut
                return
        prose.flush()

    def _has_run_past_calls(self) -> Reading[bool]:
        scan = self._scan
        return self._form.ends_with_calls and not (yield from scan.sees(self._form.call))

    def _read_leading_call(self, prose: "_Prose") -> Reading[bool]:
        """Reads a call that begins the output without a marker. JSON that names no allowed tool is text."""
        scan, form = self._scan, self._form
        if form.leading is None or not self._calls:
            return False
        scan.keep()
        yield from scan.phrase(form.list_start)
        name, name_is_first = yield from form.leading.read_name(scan)
        # Only a call that begins with its name can have been held to a grammar.
        constrained = form.marker_is_optional and name_is_first
        is_call = any(tool.name == name and (constrained or not tool.strict) for tool in self._tools.allowed)
        scan.rewind()
        if is_call and (yield from self._read_first_call()):
            return True
        prose.write(scan.kept())
        return False

    def _read_to_call(self, prose: "_Prose") -> Reading[bool]:
        """Reads text, and the call that ends it. Returns False if the output ends first."""
        scan, form = self._scan, self._form
        openings = form.unmarked[:1] if form.unmarked else ()
        while marker := (yield from scan.until(self._calls and (*self._calls, *form.misspelt, *openings), prose.write)):
            taken = "" if marker in openings else (yield from scan.take(marker)) + (yield from scan.spaces())
            if marker not in self._calls and not (yield from self._sees_unmarked_call()):
                prose.write(taken or (yield from scan.take(marker)))
                continue
            scan.keep()
            if (yield from self._read_first_call()):
                return True
            prose.write(taken + scan.kept())
        return False

    def _sees_unmarked_call(self) -> Reading[bool]:
        """Models leave out the opening marker after prose. No grammar began then, so no strict tool is called."""
        assert self._form.unmarked is not None
        names = [tool.name for tool in self._tools.allowed if not tool.strict]
        before, after = self._form.unmarked
        return (yield from self._scan.sees_any(before + name + after for name in names))

    def _close_call(self, prose: "_Prose") -> Reading[None]:
        """More calls may share its markers. Stray closing tags are dropped, and anything else stays as text."""
        scan, form = self._scan, self._form
        while True:
            yield from scan.spaces()
            scan.keep()
            yield from scan.take(form.separator)
            spelling = yield from self._next_spelling()
            if spelling and not self._tools.parallel:
                return
            if not spelling or not (yield from self._read_call(spelling)):
                break
        if not spelling and (yield from scan.take(form.end_call)):
            return
        # An output may be cut short inside the next tag.
        if spelling and scan.cut and scan.ends_within(form.end_call or form.call):
            return
        if not spelling and (scan.ends_within(form.end_call, form.spellings[0].OPENING) or form.ends_with_calls):
            return
        rest = scan.kept()
        scan.keep()
        if form.end_call:
            yield from scan.until((form.end_call, *self._calls), discard)
        rest += scan.kept()
        end = yield from scan.take(form.end_call)
        if not _STRAY_CLOSERS.fullmatch(rest):
            prose.write(rest + end)

    def _read_first_call(self) -> Reading[bool]:
        yield from self._scan.phrase(self._form.list_start)
        spelling = yield from self._next_spelling()
        return spelling is not None and (yield from self._read_call(spelling))

    def _read_call(self, spelling: Spelling) -> Reading[bool]:
        unwrapper = ArgumentsUnwrapper(self._tools, self._emit)
        is_call = yield from spelling.read(self._scan, self._tools, unwrapper.emit)
        unwrapper.finish()
        return is_call

    def _next_spelling(self) -> Reading[Spelling | None]:
        """Of the call that seems to begin after any spaces."""
        yield from self._scan.spaces()
        for spelling in self._form.spellings:
            if (yield from self._scan.sees(spelling.OPENING)):
                return spelling
        return None


class _Prose:
    """Holds back the spaces at the end of a text, since a marker may follow them."""

    def __init__(self, kind: Kind, emit: Emit, *, holds_spaces: bool = True) -> None:
        self._kind = kind
        self._emit = emit
        self._held = SPACE * holds_spaces
        self._spaces: list[str] = []

    def write(self, text: str) -> None:
        if solid := text.rstrip(self._held):
            self._spaces.append(solid)
            self.flush()
        self._spaces.append(text[len(solid) :])

    def flush(self) -> None:
        self._emit(self._kind, "".join(self._spaces))
        self.forget_spaces()

    def forget_spaces(self) -> None:
        self._spaces = []
