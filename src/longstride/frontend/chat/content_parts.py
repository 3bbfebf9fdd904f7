"""Reads the texts and images of a message's content, which is a string or a list. `where` names it in an error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from longstride.errors import RequestError

NO_IMAGES = "this model reads only text, since it has no vision tower or is served without it"

_IMAGE = "an image"

# What a part holds, by its type in the APIs of OpenAI, Anthropic and MCP.
_MEDIA_TYPES = {
    "image": _IMAGE,
    "image_url": _IMAGE,
    "image_pil": _IMAGE,
    "input_image": _IMAGE,
    "computer_screenshot": _IMAGE,
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "video": "a video",
    "video_url": "a video",
    "input_video": "a video",
    "file": "a file",
    "input_file": "a file",
    "document": "a file",
}


@dataclass(frozen=True)
class ImagePart:
    """An image in a message, which has not been read yet."""

    fields: Mapping[str, Any]  # the part as the client sent it
    where: str
    is_tool_result: bool

    @property
    def source(self) -> object:
        """Where the image is, in a form that `ImageProcessor` takes. It is None if the part does not say."""
        match self.fields:
            case {"image_url": {"url": source}} | {"source": {"type": "url", "url": source}}:
                return source
            case {"source": {"type": "base64", "data": str(data)}} | {"data": str(data)}:  # Anthropic's and MCP's
                return f"data:;base64,{data}"
            case {"file_id": str()} | {"source": {"type": "file"}} if not self.fields.get("image_url"):
                raise RequestError("this server stores no files; send the image itself")

        for key in ("image_url", "image_pil", "image", "url"):  # the last two are transformers'
            if key in self.fields:
                return self.fields[key]
        return None


ContentPart = str | ImagePart


def text_parts(content: object, where: str) -> list[str]:
    """Returns the texts that are not empty. It refuses a part that is not text."""
    texts = [_text_of_part(part, f"{where}[{index}]") for index, part in enumerate(_list_parts(content, where))]
    return [text for text in texts if text]


def input_parts(content: object, where: str, *, is_tool_result: bool = False) -> list[ContentPart]:
    """Returns the images, and the texts that are not empty.

    Any other medium is refused, except in a tool's result, where a note replaces it. A client cannot take a result out
    of its history, so refusing one would end the conversation.
    """
    parts: list[ContentPart] = []
    for index, part in enumerate(_list_parts(content, where)):
        part_where = f"{where}[{index}]"
        match part:
            case ImagePart():
                parts.append(part)
            case {"type": str(kind)} if _MEDIA_TYPES.get(kind) == _IMAGE:
                parts.append(ImagePart(part, part_where, is_tool_result))
            case _:
                note = media_note(part) if is_tool_result else None
                parts.append(note or _text_of_part(part, part_where))
    return [part for part in parts if part]


def refuse_image(part: ImagePart) -> str:
    """Treats an image as a model that reads only text must: it returns a note for a tool's, and refuses any other."""
    if part.is_tool_result:
        return f"[The tool returned {_IMAGE}, which is left out because this model reads only text.]"
    raise RequestError(f"{part.where} has the type {part.fields['type']!r}, which is not supported: {NO_IMAGES}")


def media_note(part: object) -> str | None:
    """Returns the text that stands for an image or other medium in a tool's result, or None for any other part."""
    match part:
        case {"type": str(kind)} if kind in _MEDIA_TYPES:
            return f"[The tool returned {_MEDIA_TYPES[kind]}, which is left out because this model cannot read it.]"
    return None


def reasoning_of_part(part: object) -> str | None:
    """Returns the text of a part that holds the assistant's reasoning, or None for any other part."""
    match part:
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "reasoning": str(text)}:
            return text
    return None


def _list_parts(content: object, where: str) -> Sequence[Any]:
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts")
    return parts


def _text_of_part(part: object, where: str) -> str:
    match part:
        case str():
            return part
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError(f"{where} has the type {kind!r}, which is not supported here; send it as text")
    raise RequestError(f'{where} must look like {{"type": "text", "text": "..."}}')
