"""Parses the model's Markdown for the chat page, into a tree from which the page builds its elements.

The page never parses HTML. In the tree, a node is a string of text, or an object with a `tag` and `children`.
"""

from collections.abc import Iterable, Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

from longstride.server.common.encoding import Json

Node = str | Json

_MAX_DEPTH = 32  # emphasis can nest without limit
_LINK_SCHEMES = ("http://", "https://", "mailto:")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any other link stays text. That includes a relative one, which would lead to this server's routes."""
        return url.lower().startswith(_LINK_SCHEMES)


# Without `image`, a picture becomes a link, so nothing is fetched unasked. Without `reference`, the tree's size is
# proportional to the text's.
_PARSER = _Parser("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["image", "reference"])


def parse_markdown(text: str) -> list[Node]:
    """Returns the top-level blocks."""
    blocks: list[Node] = []
    open_children = [blocks]  # the children of each open element, the innermost last
    for token in _flatten(_PARSER.parse(text)):
        siblings = open_children[-1]
        if token.nesting < 0:
            open_children.pop()
        elif token.nesting == 0:
            siblings.append(_to_leaf(token))
        elif token.hidden or len(open_children) > _MAX_DEPTH:  # a tight list's paragraphs are hidden
            open_children.append(siblings)
        else:
            element = _to_element(token)
            siblings.append(element)
            open_children.append(element["children"])
    return blocks


def _flatten(tokens: Iterable[Token]) -> Iterator[Token]:
    for token in tokens:
        if token.type == "inline":
            yield from token.children or ()
        else:
            yield token


def _to_element(token: Token) -> Json:
    """Returns an empty element, with a link's `href`, a list's `start` or a cell's `align`."""
    element: Json = {"tag": token.tag, "children": []}
    for name in ("href", "start"):
        if name in token.attrs:
            element[name] = token.attrs[name]
    if "style" in token.attrs:
        element["align"] = str(token.attrs["style"]).removeprefix("text-align:")
    return element


def _to_leaf(token: Token) -> Node:
    match token.type:
        case "fence" | "code_block":
            return {"tag": "pre", "children": [token.content], "language": token.info.strip()}
        case "code_inline":
            return {"tag": "code", "children": [token.content]}
        case "softbreak" | "hardbreak" | "hr":  # in a chat, a line break is meant as one
            return {"tag": token.tag, "children": []}
        case _:
            return token.content
