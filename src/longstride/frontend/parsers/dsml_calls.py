"""DeepSeek's form of a tool call: an invoke tag around parameter tags, each of which says whether it holds a string."""

import re
from functools import partial

from longstride.errors import RequestError
from longstride.frontend import schemas
from longstride.frontend.lark import GAP, Lark, literal
from longstride.frontend.parsers.bare_values import needs_quotes, strings
from longstride.frontend.parsers.parts import DSML, Emit
from longstride.frontend.parsers.scanner import Reading, Scanner
from longstride.frontend.parsers.tagged_calls import Head, ParameterReader, Tags
from longstride.frontend.schemas import Schema
from longstride.frontend.tools import NAME, Tools

_KEY = re.compile(r'[^"\n]*')


class DsmlCalls:
    """The versions differ in the names of their tags."""

    def __init__(self, calls: str, invoke: str, parameter: str) -> None:
        self.call, self.end_call = f"<{DSML}{calls}>", f"</{DSML}{calls}>"
        self.OPENING, self._end_invoke = f'<{DSML}{invoke} name="', f"</{DSML}{invoke}>"
        self._parameter, self._end_parameter = f'<{DSML}{parameter} name="', f"</{DSML}{parameter}>"
        self._tags = Tags(
            self.OPENING, self._end_invoke, self._parameter, self._end_parameter, self.end_call, key_end='"'
        )

    def read(self, scan: Scanner, tools: Tools, emit: Emit) -> Reading[bool]:
        yield from scan.take(self.OPENING)
        name = yield from scan.run(NAME)
        if not name or not (yield from scan.take('"')):
            return False
        is_empty = yield from scan.phrase("/")  # V4 sometimes ends a call without parameters so
        if not (yield from scan.take(">")):
            return False
        emit("call", name)
        if is_empty:
            emit("arguments", "{}")
            return True
        reader = ParameterReader(scan, self._tags, tools.parameters(name), partial(emit, "arguments"))
        yield from reader.read(f'{self.OPENING}{name}">', self._read_head)
        return True

    def _read_head(self, scan: Scanner, root: Schema) -> Reading[Head | None]:
        """The schema overrules a tag that names a type which it forbids."""
        key = yield from scan.run(_KEY)
        flag = "false"
        if (yield from scan.phrase('"', 'string="')):
            flag = yield from scan.run(_KEY)
            yield from scan.take('"')
        if flag not in ("true", "false") or not (yield from scan.phrase(">")):
            return None
        types = schemas.types(schemas.properties(root).get(key), root)
        is_string = flag == "true" and bool(types & {"string", "any"})
        return Head(f'{self._parameter}{key}" string="{flag}">', key, is_string)

    def grammar(self, lark: Lark, name: str, parameters: Schema | None, strict: bool) -> str:
        if parameters is None or not (strict or schemas.properties(parameters)):
            head = rf'{literal(self._parameter)} /[^"\n]{{1,256}}" string="(true|false)">/'
            body = [f"({head} {self._bare(lark, strings({}, (DSML,)))})*"]
        else:
            body, required = [], schemas.required(parameters, f"the schema of {name}")
            members = schemas.properties(parameters)
            for key in members | dict.fromkeys(required):
                if not _KEY.fullmatch(key):
                    raise RequestError(f"this model cannot spell the parameter {key!r} of {name}; rename it")
                spellings = self._spellings(lark, key, members.get(key, {}), parameters, strict)
                body.append(f"({' | '.join(spellings)})" + "?" * (key not in required))
        # V4.1 leaves an empty line in a call without parameters.
        return " ".join([literal(f'{self.OPENING}{name}">\n'), *body, r'"\n"?', literal(self._end_invoke), GAP])

    def _spellings(self, lark: Lark, key: str, schema: object, root: Schema, strict: bool) -> list[str]:
        types, texts, spellings = schemas.types(schema, root), [], []
        # A branch that names no type stands for any only if no other names one.
        if not needs_quotes(schema, root) and ("any" not in types or types == {"any"}):
            leaves = filter(schemas.is_leaf, schemas.branches(schema, root))
            texts = [each for leaf in leaves for each in strings(leaf, (DSML,))]
        head = f'{self._parameter}{key}" string='
        if texts:
            spellings.append(" ".join([literal(head + '"true">'), self._bare(lark, texts)]))
        if not texts or types != {"string"}:
            value = lark.json(schemas.standalone(schema, root), strict=strict)
            spellings.append(" ".join([literal(head + '"false">'), value, literal(f"{self._end_parameter}\n")]))
        return spellings

    def _bare(self, lark: Lark, texts: list[str]) -> str:
        end = literal(f"{self._end_parameter}\n")
        return lark.terminal(f"({' | '.join(texts)}) {end}")
