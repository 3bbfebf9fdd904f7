"""Prepares an image for a model: reads, decodes and resizes it, and finds its tokens."""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import nullcontext

from msgspec import structs
from PIL import Image

from longstride.checkpoint.source import ModelSource
from longstride.config.images import ImageOptions
from longstride.engine.protocol import ImageInput, VisionInfo
from longstride.errors import RequestError
from longstride.frontend.images.cache import ImageCache, PreparedImage
from longstride.frontend.images.decoding import decode_image, open_image
from longstride.frontend.images.dynamic_resolution import GlmImages, QwenImages
from longstride.frontend.images.family import ImageFamily
from longstride.frontend.images.settings import read_settings
from longstride.frontend.images.sources import ImageReader, check_allowed_folder
from longstride.frontend.images.tiling import Idefics3Images
from longstride.frontend.tokenization.tokenizer import Tokenizer

# Decoding takes up to 20 bytes a pixel, however small the file is, so pictures larger than a 4K screen take turns.
_MAX_CONCURRENT_PIXELS = 2**23


class ImageProcessor:
    """Prepares images for one model, with the pixels and tokens of its processor in transformers.

    Any thread may use it. Pillow releases the GIL while it decodes and resizes.
    """

    def __init__(self, vision: VisionInfo, source: ModelSource, tokenizer: Tokenizer, options: ImageOptions) -> None:
        check_allowed_folder(options)
        self.options = options
        self.image_token_id = vision.image_token_id
        self._token_size = vision.token_size
        self._cache = ImageCache(options.image_cache_bytes)
        self._large_image_lock = threading.Lock()

        self.family: ImageFamily
        if vision.family == "idefics3":
            self._settings = read_settings(source, vision, options, Idefics3Images.defaults)
            self.family = Idefics3Images(vision, self._settings, options, tokenizer)
        else:
            family_type = GlmImages if vision.family == "glm4v" else QwenImages
            self._settings = read_settings(source, vision, options, family_type.defaults)
            self.family = family_type(vision, self._settings, options)

    def new_reader(self) -> ImageReader:
        return ImageReader(self.options)

    def prepare(self, source: object, reader: ImageReader, cache_salt: str | None = None) -> PreparedImage:
        """Takes a Pillow image, or what `reader` reads. Only prompts with the same salt share cached images."""
        if isinstance(source, Image.Image):
            return self._prepare_opened(source)  # it has no bytes by which to find it, and may have been drawn on

        data = reader.read(source)
        key = (cache_salt, hashlib.sha256(data).digest())
        prepared = self._cache.get(key)
        if prepared is None:
            prepared = self._prepare_opened(open_image(data))
            self._cache.put(key, prepared)
        return prepared

    def locate(self, token_ids: list[int], inputs: Sequence[ImageInput]) -> tuple[ImageInput, ...]:
        """Gives each input the position of its tokens in the finished prompt."""
        located = []
        position = 0
        for image in inputs:
            start = token_ids.index(self.image_token_id, position)
            if start == 0:
                raise RequestError(f"a prompt cannot begin with the image token; write {self.family.placeholder}")
            position = start + image.num_tokens
            if token_ids[start:position].count(self.image_token_id) != image.num_tokens:
                raise RequestError(
                    f"the image at position {start} needs {image.num_tokens} image tokens in a row; "
                    f"write {self.family.placeholder} once for each image"
                )
            located.append(structs.replace(image, start=start))
        return tuple(located)

    def _prepare_opened(self, image: Image.Image) -> PreparedImage:
        is_large = image.width * image.height > _MAX_CONCURRENT_PIXELS
        with self._large_image_lock if is_large else nullcontext():
            resized = self.family.resize(decode_image(image))
        return PreparedImage(tuple(map(self._to_input, resized.tiles)), resized.token_ids)

    def _to_input(self, tile: Image.Image) -> ImageInput:
        mean = self._settings.image_mean
        std = self._settings.image_std
        pixels = tile.tobytes()

        digest = hashlib.sha256(repr((tile.size, mean, std)).encode())
        digest.update(pixels)
        return ImageInput(
            digest=digest.digest(),
            start=0,
            num_tokens=tile.width * tile.height // self._token_size**2,
            height=tile.height,
            width=tile.width,
            pixels=pixels,
            mean=mean,
            std=std,
        )
