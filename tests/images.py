"""Small random vision-language models, prompts with images, and what transformers computes for them."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
import transformers

from longstride.engine.protocol import ImageInput
from tests.checkpoints import COMMON, glm4v_text_config, qwen3_5_text_config, save_random, text_values
from tests.engines import random_prompt

IMAGE_TOKEN_ID = 202  # the last of the vocabulary
PATCH_SIZE = 4
MERGE_SIZE = 2
TOKEN_SIZE = PATCH_SIZE * MERGE_SIZE
TILE_TOKENS = 4  # along a side of Idefics3's tile
MEAN = (0.48, 0.45, 0.4)
STD = (0.27, 0.26, 0.3)

_TOWER = {"hidden_size": 48, "intermediate_size": 40, "patch_size": PATCH_SIZE}
_QWEN_STYLE = _TOWER | {"depth": 2, "num_heads": 2, "spatial_merge_size": MERGE_SIZE, "out_hidden_size": 64}


class Picture(NamedTuple):
    """An image of noise. Its sides are in tokens."""

    rows: int
    columns: int
    seed: int = 0

    def pixels(self):
        shape = (self.rows * TOKEN_SIZE, self.columns * TOKEN_SIZE, 3)
        return np.random.default_rng(self.seed).integers(0, 256, shape, dtype=np.uint8)


class ImagePrompt(list):
    """Token ids that carry their images, as `tests.engines.submit` takes them."""

    def __init__(self, *parts):
        """Each part is a `Picture`, a list of token ids, or a number of random ones."""
        self.images = ()
        for part in parts:
            if isinstance(part, Picture):
                self.images += (image_input(part.pixels(), len(self), TOKEN_SIZE),)
                self += [IMAGE_TOKEN_ID] * self.images[-1].num_tokens
            elif isinstance(part, int):
                self += random_prompt(part, seed=len(self), vocab_size=IMAGE_TOKEN_ID)
            else:
                self += part


def image_input(pixels, start, token_size, mean=MEAN, std=STD):
    height, width, _ = pixels.shape
    return ImageInput(
        digest=hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest(),
        start=start,
        num_tokens=(height // token_size) * (width // token_size),
        height=height,
        width=width,
        pixels=pixels.tobytes(),
        mean=mean,
        std=std,
    )


def write_vision_model(folder, family="qwen3_5", *, dtype=torch.float32, image_token_id=IMAGE_TOKEN_ID, **overrides):
    """Saves a Qwen3.5, Qwen4, "glm4v" or "idefics3" with its tower, and returns it in float32."""
    torch.manual_seed(1)
    if family == "idefics3":
        prefix = "Idefics3"
        tile = {"image_size": TILE_TOKENS * TOKEN_SIZE, "num_hidden_layers": 2, "num_attention_heads": 2}
        text_config = COMMON | overrides | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]}
        parts = {"text_config": text_config, "vision_config": _TOWER | tile}
        parts |= {"scale_factor": MERGE_SIZE, "pad_token_id": None}
    elif family == "glm4v":
        prefix, values = text_values(family, overrides)
        parts = {"text_config": glm4v_text_config(values), "vision_config": _QWEN_STYLE | {"image_size": 20}}
    else:
        prefix, values = text_values(family, {"head_dim": 64} | overrides)
        tower = _QWEN_STYLE | {"num_position_embeddings": 25}
        parts = {"text_config": qwen3_5_text_config(values), "vision_config": tower}

    config = getattr(transformers, f"{prefix}Config")(**parts, image_token_id=image_token_id, tie_word_embeddings=False)
    return save_random(getattr(transformers, f"{prefix}ForConditionalGeneration")(config), folder, dtype=dtype)


def transformers_inputs(model, request):
    """Returns what a model's processor would give for a request's images, beside the token ids."""
    normalized = []
    for image in request.images:
        pixels = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8).view(image.height, image.width, 3)
        normalized.append(((pixels / 255 - torch.tensor(image.mean)) / torch.tensor(image.std)).permute(2, 0, 1))
    if not normalized:
        return {}
    if model.config.model_type == "idefics3":
        return {"pixel_values": torch.stack(normalized)[None]}

    patches = []
    grids = []
    is_image = torch.zeros(1, len(request.tokens) - 1, dtype=torch.int32)
    for image, pixels in zip(request.images, normalized, strict=True):
        rows = image.height // TOKEN_SIZE
        columns = image.width // TOKEN_SIZE
        frames = pixels.expand(2, -1, -1, -1)
        split = frames.reshape(2, 3, rows, MERGE_SIZE, PATCH_SIZE, columns, MERGE_SIZE, PATCH_SIZE)
        patches.append(split.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(rows * columns * MERGE_SIZE**2, -1))
        grids.append([1, rows * MERGE_SIZE, columns * MERGE_SIZE])
        is_image[0, image.start : image.end] = 1
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids), "mm_token_type_ids": is_image}
