"""Reads a call's parameters from tags, as Qwen's XML and DeepSeek's DSML have them, and writes them as JSON.

Values are not escaped, so a tag may be markup or part of a file that the model writes, and models damage their markup.
The JSON object is closed only if the call has one plain meaning. Otherwise it stays broken, and no client runs it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher

from longstride.frontend import schemas
from longstride.frontend.parsers.bare_values import as_json, typed
from longstride.frontend.parsers.scanner import SPACE, Reading, Scanner, Sink, discard
from longstride.frontend.schemas import Schema

_TAG_REMNANT = re.compile(r"^<|</|[<>]$")
_TAG_WORDS = ("parameter", "name=", "string=")


@dataclass(frozen=True)
class Tags:
    function: str  # up to the tool's name
    end_function: str
    parameter: str  # up to the key
    end_parameter: str
    end_call: str
    key_end: str
    values_on_own_lines: bool = False  # the line ends around a value are markup, and a tag within a line is text


@dataclass(frozen=True)
class Head:
    """A parameter's opening tag."""

    text: str
    key: str
    is_string: bool  # so its value can be streamed


HeadReader = Callable[[Scanner, Schema], Reading[Head | None]]


class ParameterReader:
    """Reads one call, from the end of its function's opening tag."""

    def __init__(self, scan: Scanner, tags: Tags, schema: Schema, write: Sink) -> None:
        self._scan = scan
        self._tags = tags
        self._schema = schema
        self._properties = schemas.properties(schema)
        self._write = write
        self._values: dict[str, str] = {}
        self._ends = (tags.end_function, tags.end_call, tags.function)

    def read(self, function_tag: str, read_head: HeadReader) -> Reading[None]:
        scan = self._scan
        while (yield from scan.phrase(function_tag)):
            pass  # the tag was doubled
        if (yield from scan.sees("{")):  # the arguments as JSON, in place of tags
            self._write((yield from self._read_rest()))
        else:
            self._write("{")
            if (yield from self._read_parameters(read_head)) and (yield from self._read_end()):
                self._write("}")
                return
            yield from scan.until(self._ends, discard)
        yield from scan.take(self._tags.end_function)

    def _read_parameters(self, read_head: HeadReader) -> Reading[bool]:
        scan = self._scan
        while (yield from scan.phrase(self._tags.parameter)):
            head = yield from read_head(scan, self._schema)
            if head is None:
                return False
            while (yield from scan.take(head.text)) or (yield from scan.take(f"\n{head.text}")):
                pass  # the tag was doubled
            separator = ", " if self._values else ""
            self._write(f"{separator}{as_json(head.key)}: ")
            value = yield from self._read_value(head)
            if value is None or self._values.setdefault(head.key, value) != value:
                return False
        return True

    def _read_end(self) -> Reading[bool]:
        """Reads the function's closing tag, and says whether the parameters before it were all."""
        scan, tags = self._scan, self._tags
        rest = yield from self._read_rest()
        if rest and not _is_damaged(rest, tags.end_function):
            return False
        if (yield from scan.take(tags.end_function)):
            return not (yield from scan.phrase(tags.parameter))
        if not (yield from scan.sees_any(self._ends)) and (scan.cut or rest == "<"):
            return False
        if rest or (yield from scan.sees(tags.end_call)):
            return True
        # Without a closing tag, only the schema can tell a finished call from an abandoned one.
        has_required = self._values.keys() >= schemas.required_names(self._schema)
        return has_required and bool(self._values or not self._properties)

    def _read_rest(self) -> Reading[str]:
        texts: list[str] = []
        yield from self._scan.until(self._ends, texts.append)
        return "".join(texts).strip(SPACE)

    def _read_value(self, head: Head) -> Reading[str | None]:
        """Writes a value as JSON, a string as it comes. Returns its text, or None if its end is unclear."""
        texts: list[str] = []

        def collect(text: str) -> None:
            texts.append(text)
            if head.is_string:
                self._write(as_json(text)[1:-1])

        if head.is_string:
            self._write('"')
        unread = [key for key in self._properties if key != head.key and key not in self._values]
        reader = _ValueReader(self._scan, self._tags, unread if self._properties else None, collect)
        if not (yield from reader.read()):
            return None
        text = "".join(texts)
        if head.is_string:
            self._write('"')
            return text
        types = schemas.types(self._properties.get(head.key), self._schema)
        if not types & {"string", "any"} and (text.startswith(">") or text.endswith("<")):
            return None  # a part of a tag
        self._write(typed(text, types))
        return text


class _ValueReader:
    """Finds the end of one value."""

    def __init__(self, scan: Scanner, tags: Tags, unread_keys: list[str] | None, sink: Sink) -> None:
        self._scan = scan
        self._tags = tags
        self._sink = sink
        self._next_tags = (tags.parameter, tags.end_function, tags.end_call, tags.function)
        # The tags that end a value whose closing tag was left out.
        self._next_parameters = [tags.parameter]
        if unread_keys is not None:
            self._next_parameters = [tags.parameter + key + tags.key_end for key in unread_keys]
        self._is_block = False  # it began on a line of its own
        self._line: list[str] = []  # its latest line
        self._has_lines = False  # more than one
        self._holds_closing_tag = False
        self._open_elements = 0  # of an XML file's own <parameter> elements

    def read(self) -> Reading[bool]:
        """Passes the value's text on, and says whether it is surely whole."""
        scan, tags = self._scan, self._tags
        if tags.values_on_own_lines:
            self._is_block = bool((yield from scan.take("\n")) or (yield from scan.take("\r\n")))
        starts_line = self._is_block
        while True:
            position = scan.position
            if not (yield from scan.until(("\n", "<"), self._add)):
                return False
            newline = yield from scan.take("\n")
            starts_line = bool(newline) or (starts_line and scan.position == position)
            if (yield from scan.sees(tags.end_parameter)):
                is_whole = yield from self._at_closing_tag(newline, starts_line)
            else:
                is_whole = yield from self._at_other_tag(newline, starts_line)
            if is_whole is not None:
                return is_whole
            starts_line = False

    def _at_closing_tag(self, newline: str, starts_line: bool) -> Reading[bool | None]:
        """Returns None if the tag is part of the value."""
        scan, tags = self._scan, self._tags
        yield from scan.take(tags.end_parameter)
        spaces = yield from scan.spaces()
        is_last = (yield from scan.sees_any(self._next_tags)) or (yield from scan.sees_end(*self._next_tags))
        is_markup = not self._open_elements and (starts_line or not self._is_block)
        is_markup = is_markup and not (yield from self._sees_sentence_go_on(spaces))
        if not is_last and not is_markup:
            self._holds_closing_tag |= not self._open_elements
            self._open_elements = max(0, self._open_elements - 1)
            self._add(newline + tags.end_parameter)
            # A final line end may belong to the next closing tag.
            self._add(spaces.removesuffix("\n"))
            scan.put_back(spaces[len(spaces.removesuffix("\n")) :])
            return None
        if not tags.values_on_own_lines:
            self._add(newline)
        while (yield from scan.phrase(tags.end_parameter)):
            pass  # the tag was doubled
        return starts_line or not self._is_block or "".join(self._line) != "<"

    def _sees_sentence_go_on(self, spaces: str) -> Reading[bool]:
        """Whether the tag before these spaces was only mentioned."""
        if not spaces:
            return (yield from self._scan.sees_any(",.;)`"))
        return "\n" not in spaces and not (yield from self._scan.sees_any(_TAG_WORDS))

    def _at_other_tag(self, newline: str, starts_line: bool) -> Reading[bool | None]:
        """Returns None unless a tag follows that ends the value, whose own closing tag was then left out."""
        scan, tags = self._scan, self._tags
        if not tags.values_on_own_lines:
            is_end = yield from scan.sees_any(self._next_tags)
        elif (starts_line or not self._is_block) and (yield from scan.sees(tags.parameter)):
            is_end = True
        else:
            is_end = yield from self._sees_end_of_call(starts_line or not self._is_block)
        if is_end:
            if (yield from scan.sees(tags.parameter)) and not (yield from scan.sees_any(self._next_parameters)):
                return False
            return not self._holds_closing_tag and not self._ends_in_remnant()
        if scan.ends_within(*self._next_tags, tags.end_parameter):
            return False
        element = tags.end_parameter.replace("/", "").removesuffix(">")
        if not newline and tags.values_on_own_lines and (yield from scan.sees_any((f"{element}>", f"{element} "))):
            self._open_elements += 1
        self._add(newline or (yield from scan.take("<")))
        return None

    def _ends_in_remnant(self) -> bool:
        """Whether the last line may be what is left of a closing tag, or of the line that the tag stood on."""
        line = "".join(self._line).strip(SPACE)
        if not line:
            return self._tags.values_on_own_lines and self._has_lines
        return bool(_TAG_REMNANT.search(line))

    def _sees_end_of_call(self, is_place_for_tag: bool) -> Reading[bool]:
        scan, tags = self._scan, self._tags
        if is_place_for_tag:
            followers = (tags.end_call, tags.function)
            if (yield from scan.sees_any(tags.end_function + gap + tag for gap in ("\n", "") for tag in followers)):
                return True
            if (yield from scan.sees_last(tags.end_function)):
                return True
        for start in ("", f"{tags.end_function}\n"):
            for end in ("", "\n"):
                if (yield from scan.sees_last(start + tags.end_call + end)):
                    return True
        return False

    def _add(self, text: str) -> None:
        self._sink(text)
        _, newline, last_line = text.rpartition("\n")
        if newline:
            self._line = []
            self._has_lines = True
        self._line.append(last_line)


def _is_damaged(text: str, tag: str) -> bool:
    """Whether the text is that tag, cut short or misspelt."""
    if tag.startswith(text):
        return True
    return len(text) < 2 * len(tag) and SequenceMatcher(None, text, tag).ratio() > 0.9
