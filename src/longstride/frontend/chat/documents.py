"""The documents of retrieval-augmented generation, and their place in a prompt whose template has none for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.errors import RequestError
from longstride.frontend.chat.messages import Message, with_a_user_message

Document = Mapping[str, Any]


def plain_documents(documents: object) -> list[Document]:
    """Checks a request's documents. A string becomes the text of one."""
    if not isinstance(documents, list | tuple) or not all(isinstance(each, str | Mapping) for each in documents):
        raise RequestError('documents must be a list of objects like {"title": "...", "text": "..."}')
    return [{"text": each} if isinstance(each, str) else each for each in documents]


def all_have_text(documents: Sequence[Document]) -> bool:
    """Whether a template can read them. It would show a document without a text as empty."""
    return all(isinstance(document.get("text"), str) and document["text"] for document in documents)


def with_documents_in_text(messages: list[Message], documents: Sequence[Document]) -> list[Message]:
    """Puts the documents before the first user message's text, where they gain no system message's authority."""
    messages = list(with_a_user_message(messages))
    first = next(index for index, message in enumerate(messages) if message["role"] == "user")
    texts = [*map(_as_text, documents), messages[first]["content"]]
    messages[first] = messages[first] | {"content": "\n\n".join(texts)}
    return messages


def _as_text(document: Document) -> str:
    lines = [f"{key}: {_spelled(value)}" for key, value in document.items() if key != "text" and value is not None]
    if document.get("text") is not None:
        lines.append(_spelled(document["text"]))
    return "\n".join(["<document>", *lines, "</document>"])


def _spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
