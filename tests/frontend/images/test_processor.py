"""An image gets the pixels and the tokens that transformers' processors give it."""

import random

import numpy as np
import pytest
from PIL import Image
from transformers import (
    AutoTokenizer,
    Glm4vImageProcessorPil,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    Qwen2VLImageProcessorPil,
)

from longstride.errors import LongstrideError
from longstride.frontend.images import processor as processor_module
from longstride.frontend.images.prompt import EncodedPrompt, encode_with_images
from tests.frontend.images.pictures import TILE_SIZE, encode, new_processor, noise, write_processor

QWEN = {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 40_000}}
GLM = {"size": {"shortest_edge": 12_544, "longest_edge": 80_000}}
IDEFICS = {"size": {"longest_edge": 4 * TILE_SIZE}, "max_image_size": {"longest_edge": TILE_SIZE}}


def odd_sizes():
    rng = random.Random(0)
    random_sizes = [(rng.randint(3, 400), rng.randint(3, 400)) for _ in range(25)]
    return [(1, 1), (150, 1), (1, 150), (48, 80), (112, 112), (480, 270), *random_sizes]


def prepare(processor, source, cache_salt=None):
    return processor.prepare(source, processor.new_reader(), cache_salt)


def normalize(image):
    """Returns what the tower reads, as [RGB, height, width]."""
    pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
    return ((pixels / 255 - image.mean) / image.std).transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("family", "oracle"), [("qwen3_5", Qwen2VLImageProcessorPil(**QWEN)), ("glm4v", Glm4vImageProcessorPil(**GLM))]
)
def test_a_dynamic_resolution_matches_transformers(tmp_path, family, oracle):
    image_token_id = write_processor(tmp_path, family)
    oracle.save_pretrained(tmp_path)
    processor = new_processor(tmp_path, family, image_token_id)
    patch_size = oracle.patch_size

    for size in odd_sizes():
        picture = noise(*size)
        expected = oracle(picture, return_tensors="np")
        _, num_rows, num_columns = expected["image_grid_thw"][0]
        patches = expected["pixel_values"].reshape(num_rows // 2, num_columns // 2, 2, 2, 3, 2, patch_size, patch_size)
        first_frame = patches[:, :, :, :, :, 0].transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, num_rows * patch_size, -1)

        prepared = prepare(processor, encode(picture))
        [image] = prepared.inputs
        np.testing.assert_allclose(normalize(image), first_frame, atol=1e-6, err_msg=str(size))
        assert prepared.token_ids == [image_token_id] * (num_rows * num_columns // 4)
        assert image.num_tokens == len(prepared.token_ids)


@pytest.mark.parametrize(
    "overrides", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 77}}, {"size": {"longest_edge": 32}}]
)
def test_tiles_and_their_tokens_match_transformers(tmp_path, overrides):
    image_token_id = write_processor(tmp_path, "idefics3", IDEFICS)
    processor = new_processor(tmp_path, "idefics3", image_token_id, mm_processor_kwargs=overrides)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    oracle = Idefics3Processor(Idefics3ImageProcessorPil(**IDEFICS | overrides), tokenizer, image_seq_len=4)
    text = "the\n<image>\nand<image> fox"

    for size in odd_sizes():
        pictures = [noise(*size), noise(20, 50)]
        expected = oracle(text=text, images=pictures, return_tensors="np")
        prompt = encode_with_images(processor, tokenizer.encode(text), pictures, None, None)

        assert prompt.token_ids == expected["input_ids"][0].tolist(), size
        np.testing.assert_allclose([normalize(tile) for tile in prompt.images], expected["pixel_values"][0], atol=1e-6)
        covered = [position for tile in prompt.images for position in range(tile.start, tile.end)]
        assert covered == np.flatnonzero(expected["input_ids"][0] == image_token_id).tolist()


@pytest.fixture
def qwen(tmp_path):
    """Makes a processor with Qwen3.5's own limits."""
    image_token_id = write_processor(tmp_path, "qwen3_5")
    return lambda **options: new_processor(tmp_path, "qwen3_5", image_token_id, **options)


@pytest.mark.parametrize("size", [(7680, 4320), (30_000, 1), (1, 30_000)])
def test_no_picture_has_more_tokens_than_the_tower_takes(qwen, size):
    [image] = prepare(qwen(max_image_tokens=100), Image.new("1", size)).inputs
    assert 80 < image.num_tokens <= 100


@pytest.mark.parametrize(
    ("options", "num_tokens"),
    [
        ({}, 100),
        ({"image_max_tokens": 25}, 25),
        ({"image_min_tokens": 400}, 400),
        ({"mm_processor_kwargs": {"max_pixels": 160 * 160}}, 25),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 160 * 160}}}, 25),
        ({"mm_processor_kwargs": {"image": {"max_pixels": 160 * 160}, "video": {"fps": 2}}}, 25),
    ],
)
def test_the_flags_set_the_pixel_limits(qwen, options, num_tokens):
    assert len(prepare(qwen(**options), noise(320, 320)).token_ids) == num_tokens


def test_a_wrong_pixel_limit_is_named(qwen):
    with pytest.raises(LongstrideError, match=r"--mm-processor-kwargs.*max_pixels"):
        qwen(mm_processor_kwargs={"max_pixels": "many"})


def test_a_repeated_file_is_decoded_once_for_each_salt_until_it_is_evicted(qwen, monkeypatch):
    opened = []
    open_image = processor_module.open_image
    monkeypatch.setattr(processor_module, "open_image", lambda data: opened.append(data) or open_image(data))
    processor = qwen(mm_processor_cache_gb=2 * 256 * 256 * 3 / 2**30)  # room for two
    a, b, c = (encode(noise(8, 8, seed)) for seed in range(3))

    digests = {prepare(processor, data).inputs[0].digest for data in (a, b, a, c, a, b)}
    prepare(processor, b, cache_salt="another tenant")
    assert opened == [a, b, c, b, b]
    assert len(digests) == 3


def test_the_same_bytes_in_another_shape_have_another_digest(qwen):
    wide, tall = (prepare(qwen(), Image.new("RGB", size)).inputs[0] for size in [(512, 256), (256, 512)])
    assert wide.pixels == tall.pixels
    assert wide.digest != tall.digest


def test_truncation_keeps_an_image_whole_or_not_at_all(qwen):
    processor = qwen(image_max_tokens=4)
    token = processor.image_token_id
    prompt = encode_with_images(processor, [5, token, 6, token, 7], [noise(64, 64), noise(64, 64, 1)], None, None)

    assert prompt.keep_last(11) == prompt
    for num_kept in range(6, 11):
        kept = prompt.keep_last(num_kept)
        assert kept.token_ids == [6, token, token, token, token, 7]
        assert [(image.start, image.digest) for image in kept.images] == [(1, prompt.images[1].digest)]
    assert prompt.keep_last(5) == EncodedPrompt([7])
