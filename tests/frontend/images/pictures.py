"""Pictures for tests, and image processors that need no engine."""

import base64
import io
import json

import numpy as np
from PIL import Image

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.protocol import VisionInfo
from longstride.frontend.images.processor import ImageProcessor
from longstride.frontend.tokenization.tokenizer import Tokenizer
from tests.frontend.vocabularies import byte_level, save

TILE_SIZE = 32

# For each family, its image token and then its other special tokens.
IMAGE_TOKENS = {
    "qwen3_5": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "glm4v": ["<|image|>", "<|begin_of_image|>", "<|end_of_image|>"],
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<row_1_col_1>"],
}
_TOKEN_SIZES = {"qwen3_5": 32, "glm4v": 28, "idefics3": 16}


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def to_base64(image):
    return base64.b64encode(encode(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{to_base64(image)}"


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def write_processor(folder, family, preprocessor_config=None, **tokenizer_config):
    """Writes a tokenizer with the family's tokens, and a preprocessor_config.json. Returns the image token's id."""
    tokenizer = byte_level()
    tokenizer.add_special_tokens(IMAGE_TOKENS[family])
    save(tokenizer, folder, **tokenizer_config)
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor_config or {}))
    return tokenizer.token_to_id(IMAGE_TOKENS[family][0])


def new_processor(folder, family, image_token_id, max_image_tokens=4096, **options):
    vision = VisionInfo(
        family=family,
        image_token_id=image_token_id,
        token_size=_TOKEN_SIZES[family],
        max_image_tokens=max_image_tokens,
        tile_size=TILE_SIZE if family == "idefics3" else None,
    )
    source = ModelSource(folder)
    return ImageProcessor(vision, source, Tokenizer(source), EngineOptions(**options))
