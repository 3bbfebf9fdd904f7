"""The images of Idefics3 and SmolVLM, which are cut into square tiles and followed by a small view of the whole."""

import math

from PIL import Image

from longstride.config.images import ImageOptions
from longstride.engine.protocol import VisionInfo
from longstride.frontend.images.family import ResizedImage
from longstride.frontend.images.settings import ProcessorSettings, Size
from longstride.frontend.tokenization.tokenizer import Tokenizer

_MAX_SIDE = 4096  # transformers' processor scales no side beyond this
_IMAGE = "<image>"
_BORDER = "<fake_token_around_image>"


class Idefics3Images:
    """Scales a picture's long side to a fixed length, and then stretches both sides to whole tiles."""

    placeholder = _IMAGE
    defaults = ProcessorSettings(size=Size(longest_edge=2048), resample=Image.Resampling.LANCZOS)

    def __init__(
        self, vision: VisionInfo, settings: ProcessorSettings, options: ImageOptions, tokenizer: Tokenizer
    ) -> None:
        assert vision.tile_size is not None
        self._tile_size = vision.tile_size
        self._tile_text = _IMAGE * (vision.tile_size // vision.token_size) ** 2
        self._settings = settings
        self._tokenizer = tokenizer

        max_area = settings.max_pixels or _MAX_SIDE**2
        if options.image_max_tokens:
            max_area = options.image_max_tokens * vision.token_size**2
        max_side = max(1, math.isqrt(max_area) // self._tile_size) * self._tile_size
        self._long_side = min(settings.size.longest_edge or _MAX_SIDE, max_side, _MAX_SIDE)

    def resize(self, image: Image.Image) -> ResizedImage:
        resample = self._settings.resample
        tile_size = self._tile_size
        image = image.resize(self._scale_long_side(*image.size), resample)
        if self._settings.do_image_splitting:
            image = image.resize(self._stretch_to_tiles(*image.size), resample)

        tiles = []
        text = ""
        if self._settings.do_image_splitting and max(image.size) > tile_size:
            for row, top in enumerate(range(0, image.height, tile_size), start=1):
                for column, left in enumerate(range(0, image.width, tile_size), start=1):
                    tiles.append(image.crop((left, top, left + tile_size, top + tile_size)))
                    text += f"{_BORDER}<row_{row}_col_{column}>{self._tile_text}"
                text += "\n"
            text += "\n"

        tiles.append(image.resize((tile_size, tile_size), resample))
        text += f"{_BORDER}<global-img>{self._tile_text}{_BORDER}"
        return ResizedImage(tiles, self._tokenizer.encode(text, add_special_tokens=False))

    def _scale_long_side(self, width: int, height: int) -> tuple[int, int]:
        """The short side is rounded up to an even length."""
        short_side = _find_short_side(self._long_side, width, height)
        short_side = max(1, short_side + short_side % 2)
        return (self._long_side, short_side) if width >= height else (short_side, self._long_side)

    def _stretch_to_tiles(self, width: int, height: int) -> tuple[int, int]:
        long_side = self._round_up_to_tiles(max(width, height))
        short_side = self._round_up_to_tiles(_find_short_side(long_side, width, height))
        return (long_side, short_side) if width >= height else (short_side, long_side)

    def _round_up_to_tiles(self, length: int) -> int:
        return max(1, math.ceil(length / self._tile_size)) * self._tile_size


def _find_short_side(long_side: int, width: int, height: int) -> int:
    """Keeps a picture's shape. The floating-point arithmetic decides ties as transformers does."""
    aspect_ratio = width / height
    return int(long_side / aspect_ratio) if width >= height else int(long_side * aspect_ratio)
