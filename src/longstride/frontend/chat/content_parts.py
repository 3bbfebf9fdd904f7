"""Reads the text out of a message's content, which is a string or a list of parts. `where` names it in an error."""

from longstride.errors import RequestError

# What a part holds, by its type in the APIs of OpenAI, Anthropic and MCP.
_MEDIA_TYPES = {
    "image": "an image",
    "image_url": "an image",
    "input_image": "an image",
    "computer_screenshot": "an image",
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


def text_parts(content: object, where: str) -> list[str]:
    """Returns the texts that are not empty. It refuses a part that is not text."""
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts")
    texts = [_text_of_part(part, f"{where}[{index}]") for index, part in enumerate(parts)]
    return [text for text in texts if text]


def tool_result_parts(content: object, where: str) -> list[str]:
    """Returns the texts of a tool's result, with a note in place of each image or other medium.

    A client cannot take a result out of its history, so refusing one would end the conversation.
    """
    if isinstance(content, list | tuple):
        content = [media_note(part) or part for part in content]
    return text_parts(content, where)


def media_note(part: object) -> str | None:
    """Returns the text that stands for an image or other medium in a tool's result, or None for any other part."""
    match part:
        case {"type": str(kind)} if kind in _MEDIA_TYPES:
            return f"[The tool returned {_MEDIA_TYPES[kind]}, which is left out because this model reads only text.]"
    return None


def reasoning_of_part(part: object) -> str | None:
    """Returns the text of a part that holds the assistant's reasoning, or None for any other part."""
    match part:
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "reasoning": str(text)}:
            return text
    return None


def _text_of_part(part: object, where: str) -> str:
    match part:
        case str():
            return part
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError(f"{where} has the type {kind!r}, which is not supported; send only text")
    raise RequestError(f'{where} must look like {{"type": "text", "text": "..."}}')
