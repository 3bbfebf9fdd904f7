"""Decides which of a chat's images the model sees, and writes a note in place of each of the others."""

import math
import re

from longstride.errors import RequestError
from longstride.frontend.chat.content_parts import ImagePart
from longstride.frontend.chat.image_marks import IMAGE_MARK, make_mark
from longstride.frontend.chat.messages import Message
from longstride.frontend.images.prompt import PromptImages

_DROPPED_NOTE = "[An earlier image is left out here, because the conversation holds too many.]"
_DROPPED_SHARE = 1 / 4  # of the limit, at a time


class ChatImages:
    """Follows the images of one chat from its parts to its prompt."""

    def __init__(self, prompt_images: PromptImages, max_images: int) -> None:
        self._prompt_images = prompt_images
        self._max_images = max_images
        self._parts_by_mark: dict[str, ImagePart] = {}

    def mark(self, part: ImagePart) -> str:
        """Returns the text that keeps an image's place. The image is not read yet."""
        mark = make_mark(len(self._parts_by_mark))
        self._parts_by_mark[mark] = part
        return mark

    def load(self, messages: list[Message]) -> list[Message]:
        """Prepares the newest images, whose marks stay in the messages. The older ones are never read."""
        if not self._parts_by_mark:
            return messages
        marks = [mark for message in messages for mark in IMAGE_MARK.findall(message["content"])]
        num_dropped = self._count_dropped(len(marks), messages[-1])
        replacements = {mark: self._load_image(mark) for mark in marks[num_dropped:]}

        def replace(mark: re.Match[str]) -> str:
            return replacements.get(mark[0], _DROPPED_NOTE)

        return [message | {"content": IMAGE_MARK.sub(replace, message["content"])} for message in messages]

    def _count_dropped(self, num_images: int, last_message: Message) -> int:
        """Images are dropped several at a time, since the prompt is computed again from the first new note on."""
        num_last = len(IMAGE_MARK.findall(last_message["content"]))
        if last_message["role"] == "user" and num_last > self._max_images:  # the answer would be wrong
            raise RequestError(
                f"the last message has {num_last} images, and --limit-mm-per-prompt allows {self._max_images}"
            )

        num_excess = max(0, num_images - self._max_images)
        step = max(1, int(self._max_images * _DROPPED_SHARE))
        num_dropped = math.ceil(num_excess / step) * step
        return min(num_dropped, num_images - min(num_last, self._max_images))

    def _load_image(self, mark: str) -> str:
        """Returns the mark, or a note if a tool gave a bad image: a client cannot take that out of its history."""
        part = self._parts_by_mark[mark]
        try:
            image = self._prompt_images.prepare(part.source)
        except RequestError as error:
            if part.is_tool_result:
                return f"[The tool returned an image, which is left out: {error}.]"
            raise RequestError(f"{part.where}: {error}") from None

        self._prompt_images.add(image)
        return mark
