"""The documents of retrieval-augmented generation, and their place in a prompt whose template has none for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.errors import RequestError
from longstride.frontend.chat.messages import Message, ensure_user_message

Document = Mapping[str, Any]

_BAD_DOCUMENTS = 'documents must be a list of objects like {"title": "...", "text": "..."}'


def normalize_documents(documents: object) -> list[Document]:
    """Checks a request's documents. A string becomes the text of one."""
    if not isinstance(documents, list | tuple):
        raise RequestError(_BAD_DOCUMENTS)

    normalized: list[Document] = []
    for document in documents:
        if isinstance(document, str):
            normalized.append({"text": document})
        elif isinstance(document, Mapping):
            normalized.append(document)
        else:
            raise RequestError(_BAD_DOCUMENTS)
    return normalized


def has_text(document: Document) -> bool:
    """Says whether a template can read the document. It would show one without a text as empty."""
    text = document.get("text")
    return isinstance(text, str) and bool(text)


def inline_documents(messages: list[Message], documents: Sequence[Document]) -> list[Message]:
    """Puts the documents before the first user message's text, where they gain no system message's authority."""
    messages = list(ensure_user_message(messages))
    roles = [message["role"] for message in messages]
    index = roles.index("user")

    texts = [_format_document(document) for document in documents]
    texts.append(messages[index]["content"])
    messages[index] = messages[index] | {"content": "\n\n".join(texts)}
    return messages


def _format_document(document: Document) -> str:
    lines = ["<document>"]
    for key, value in document.items():
        if key != "text" and value is not None:
            lines.append(f"{key}: {_format_value(value)}")
    if document.get("text") is not None:
        lines.append(_format_value(document["text"]))
    lines.append("</document>")
    return "\n".join(lines)


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
