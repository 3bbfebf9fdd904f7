"""The images of Qwen3.5 and GLM-4.1V, which keep their shape and get a token for each square of pixels."""

import math

from PIL import Image

from longstride.config.images import ImageOptions
from longstride.engine.protocol import VisionInfo
from longstride.frontend.images.family import ResizedImage
from longstride.frontend.images.settings import ProcessorSettings, Size


class QwenImages:
    """Rounds each side to whole tokens, and scales a picture whose area is then outside the limits."""

    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    defaults = ProcessorSettings(
        size=Size(shortest_edge=256 * 256, longest_edge=4096 * 4096),
        resample=Image.Resampling.BICUBIC,
    )
    _num_frames = 1  # how many times the processor's limits count each pixel

    def __init__(self, vision: VisionInfo, settings: ProcessorSettings, options: ImageOptions) -> None:
        self._vision = vision
        self._resample = settings.resample

        token_area = vision.token_size**2
        min_area = (settings.min_pixels or settings.size.shortest_edge or 1) / self._num_frames
        max_area = (settings.max_pixels or settings.size.longest_edge or math.inf) / self._num_frames
        if options.image_min_tokens:
            min_area = options.image_min_tokens * token_area
        if options.image_max_tokens:
            max_area = options.image_max_tokens * token_area
        self._max_area = min(max_area, vision.max_image_tokens * token_area)
        self._min_area = min(min_area, self._max_area)

    def resize(self, image: Image.Image) -> ResizedImage:
        num_columns, num_rows = self._choose_grid(*image.size)

        # Only a very thin picture can still be too large for the tower, since its short side was rounded up.
        max_tokens = self._vision.max_image_tokens
        if num_columns >= num_rows:
            num_columns = min(num_columns, max_tokens // num_rows)
        else:
            num_rows = min(num_rows, max_tokens // num_columns)

        token_size = self._vision.token_size
        resized = image.resize((num_columns * token_size, num_rows * token_size), self._resample)
        return ResizedImage([resized], [self._vision.image_token_id] * (num_columns * num_rows))

    def _choose_grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of tokens. The order of the arithmetic decides ties as transformers does."""
        token_size = self._vision.token_size
        num_columns = round(width / token_size)
        num_rows = round(height / token_size)
        rounded_area = num_columns * num_rows * token_size**2

        if rounded_area > self._max_area:
            shrink = math.sqrt(width * height / self._max_area)
            num_columns = max(1, math.floor(width / shrink / token_size))
            num_rows = max(1, math.floor(height / shrink / token_size))
        elif rounded_area < self._min_area:
            growth = math.sqrt(self._min_area / (width * height))
            num_columns = math.ceil(width * growth / token_size)
            num_rows = math.ceil(height * growth / token_size)
        return num_columns, num_rows


class GlmImages(QwenImages):
    """Differs from Qwen in counting a picture as two frames, and in first enlarging one that is under a token wide."""

    placeholder = "<|begin_of_image|><|image|><|end_of_image|>"
    defaults = ProcessorSettings(
        size=Size(shortest_edge=112 * 112, longest_edge=28 * 28 * 12288),
        resample=Image.Resampling.BICUBIC,
        image_mean=(0.48145466, 0.4578275, 0.40821073),
        image_std=(0.26862954, 0.26130258, 0.27577711),
    )
    _num_frames = 2

    def _choose_grid(self, width: int, height: int) -> tuple[int, int]:
        growth = max(1, self._vision.token_size / min(width, height))
        return super()._choose_grid(int(width * growth), int(height * growth))
