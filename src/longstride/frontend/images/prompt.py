"""Prompts with images, and the writing of each image's tokens into them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import structs

from longstride.engine.protocol import ImageInput
from longstride.errors import PromptTooLongError, RequestError
from longstride.frontend.images.cache import PreparedImage

if TYPE_CHECKING:  # a model that reads only text does not wait for Pillow's import
    from longstride.frontend.images.processor import ImageProcessor

MAX_PROMPT_PIXELS = 2**28  # of all the images of a prompt, once they are resized


@dataclass(frozen=True)
class ImagePrompt:
    """A text or token ids with one image token for each image, or with all the tokens of each."""

    prompt: str | Sequence[int]
    images: Sequence[object]  # URLs, paths, the bytes of files or Pillow's images


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt as the engine takes it."""

    token_ids: list[int]
    images: tuple[ImageInput, ...] = ()

    def keep_last(self, num_tokens: int) -> "EncodedPrompt":
        """Returns the prompt's end. An image that would be cut, or would come first, is left out whole."""
        cut = len(self.token_ids) - num_tokens
        if cut <= 0:
            return self

        images = []
        for image in self.images:
            if image.start > cut:
                images.append(structs.replace(image, start=image.start - cut))
            else:
                cut = max(cut, image.end)
        return EncodedPrompt(self.token_ids[cut:], tuple(images))


class PromptImages:
    """Collects the images of one prompt, in its order. It stops at the first that makes the prompt too large."""

    def __init__(self, processor: "ImageProcessor", context_length: int | None, cache_salt: str | None) -> None:
        self.placeholder = processor.family.placeholder
        self._processor = processor
        self._context_length = context_length
        self._cache_salt = cache_salt
        self._reader = processor.new_reader()
        self._images: list[PreparedImage] = []

    @property
    def inputs(self) -> tuple[ImageInput, ...]:
        """The tower's inputs, for `ImageProcessor.locate`."""
        return tuple(each for image in self._images for each in image.inputs)

    def prepare(self, source: object) -> PreparedImage:
        """Raises `RequestError` if this image is at fault. Its message does not say where in the request that is."""
        return self._processor.prepare(source, self._reader, self._cache_salt)

    def add(self, image: PreparedImage) -> None:
        self._images.append(image)

        num_tokens = sum(len(each.token_ids) for each in self._images)
        if self._context_length and num_tokens >= self._context_length:
            raise PromptTooLongError.of(f"over {num_tokens}", self._context_length)
        if count_pixels(self.inputs) > MAX_PROMPT_PIXELS:
            raise RequestError(
                f"the prompt's images have over {MAX_PROMPT_PIXELS:,} pixels once resized; "
                "send fewer, or lower --image-max-tokens"
            )

    def expand(self, token_ids: list[int]) -> list[int]:
        """Replaces each image token in a prompt by the tokens of the next image."""
        image_token_id = self._processor.image_token_id
        num_placeholders = token_ids.count(image_token_id)
        if num_placeholders != len(self._images):
            raise RequestError(
                f"the prompt has {num_placeholders} image tokens for {len(self._images)} images; "
                f"it, or the chat template, must write {self.placeholder} once for each"
            )

        expanded: list[int] = []
        position = 0
        for image in self._images:
            placeholder_position = token_ids.index(image_token_id, position)
            expanded += token_ids[position:placeholder_position]
            expanded += image.token_ids
            position = placeholder_position + 1
        return expanded + token_ids[position:]


def count_pixels(inputs: Sequence[ImageInput]) -> int:
    return sum(image.width * image.height for image in inputs)


def encode_with_images(
    processor: "ImageProcessor",
    token_ids: list[int],
    sources: Sequence[object],
    context_length: int | None,
    cache_salt: str | None,
) -> EncodedPrompt:
    max_images = processor.options.max_images
    if len(sources) > max_images:
        raise RequestError(f"the prompt has {len(sources)} images, and --limit-mm-per-prompt allows {max_images}")

    images = PromptImages(processor, context_length, cache_salt)
    for index, source in enumerate(sources):
        try:
            image = images.prepare(source)
        except RequestError as error:
            raise RequestError(f"image {index}: {error}") from None
        images.add(image)

    # Trainers send what transformers' processor has made, in which every image has its tokens already.
    num_image_tokens = sum(image.num_tokens for image in images.inputs)
    if token_ids.count(processor.image_token_id) != num_image_tokens:
        token_ids = images.expand(token_ids)
    return EncodedPrompt(token_ids, processor.locate(token_ids, images.inputs))
