"""Files that cannot be served are refused by their cause."""

import random
import struct

import gguf
import pytest

from longstride import LLM
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from tests.checkpoint.gguf.files import convert, write_pair
from tests.checkpoint.gguf.test_text import OWN, SMALL
from tests.frontend.vocabularies import VOCAB_SIZE

HUGE = struct.pack("<Q", 2**62)
TENSOR = b"blk.0.ffn_down.weight"  # its dimensions follow, then two sizes, its type and its offset


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    sizes = {"vocab_size": VOCAB_SIZE}
    return write_pair(tmp_path_factory.mktemp("pair"), "llama", "Q8_0", sizes=sizes, settings=OWN)


def refused(file, cause):
    with pytest.raises(LongstrideError, match=cause):
        LLM(file, **SMALL)


@pytest.mark.parametrize(
    ("after", "skipped", "data", "cause"),
    [
        (b"", 0, b"<htm", "not a GGUF file"),
        (b"GGUF", 0, b"\x09", "version 9"),
        (b"GGUF", 0, b"\0\0\0\3", "big-endian"),
        (b"GGUF", 4, HUGE, f"counts {2**62} tensors"),
        (b"GGUF", 12, HUGE, f"counts {2**62} settings"),
        (b"GGUF", 20, HUGE, f"counts {2**62} bytes in a text"),
        (b"ggml.tokens", 8, HUGE, f"counts {2**62} items in a list"),
        (b"ggml.tokens", 16, HUGE, "ends inside its header"),
        (b"ggml.tokens", 4, b"\x09", "items of type 9"),
        (TENSOR, 0, b"\x09", "is damaged"),
        (TENSOR, 4, b"\x21", r"Q8_0 of \[64, 33\]"),
        (TENSOR, 12, HUGE, "truncated: its tensors need"),
        (TENSOR, 12, b"\x20", r"ffn_down.weight is \[32, 96\], not \[64, 96\]"),
        (TENSOR, 20, bytes([gguf.GGMLQuantizationType.I8]), "ffn_down.weight of .* has the type I8.*Q4_K_M"),
        (TENSOR, 20, b"\x63", "has the type number 99"),
        (TENSOR, 24, HUGE, "truncated: its tensors need"),
        (TENSOR, 24, bytes(8), "tensors .*blk.0.ffn_down.weight.* overlap"),
        (b"blk.0.ffn_do", 0, b"ne", "down_proj.weight is missing"),
    ],
)
def test_a_damaged_header(pair, tmp_path, after, skipped, data, cause):
    whole = pair[1].read_bytes()
    start = whole.index(after) + len(after) + skipped
    (file := tmp_path / "x.gguf").write_bytes(whole[:start] + data + whole[start + len(data) :])
    refused(file, cause)


@pytest.mark.parametrize("length", [0, 3, 30, 2000, 20000, -40])
def test_a_truncated_file(pair, tmp_path, length):
    (file := tmp_path / "x.gguf").write_bytes(pair[1].read_bytes()[:length])
    refused(file, "truncated" if length else "empty file")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "gemma3", "architecture gemma3, which is not supported; use one of llama"),
        ("llama.expert_count", 8, "expert_count = 8"),
        ("llama.block_count", 2**31, "block_count = 2147483648"),
        ("llama.block_count", 1, r"tensor blk\.1\.\S+ is not used"),
        ("llama.attention.head_count", [4, 2], r"head_count = \[4, 2\]"),
        ("llama.attention.head_count", 2**31, "attn_q.weight is"),
        ("llama.rope.scaling.type", "longrope", "longrope"),
        ("llama.rope.scale_linear", 2.0, "scale_linear = 2.0"),
        ("llama.attention.causal", False, "causal"),
        ("tokenizer.ggml.eos_token_id", 999, "eos_token_id = 999"),
        ("tokenizer.ggml.token_type", [1], "token_type does not fit"),
    ],
)
def test_a_setting(pair, tmp_path, key, value, cause):
    refused(convert(pair[0], tmp_path / "x.gguf", "llama", settings=OWN | {key: value}), cause)


def test_a_scale_that_is_no_number(pair, tmp_path):
    whole, start = (
        pair[1].read_bytes(),
        ModelSource(pair[1]).gguf.checkpoint("").tensors.entries["lm_head.weight"].offset,
    )
    (file := tmp_path / "x.gguf").write_bytes(whole[:start] + b"\xff\xff" + whole[start + 2 :])
    refused(file, "output.weight holds a scale that is not finite")


def test_no_change_to_a_header_raises_another_error(pair, tmp_path):
    whole, chance, errors = pair[1].read_bytes(), random.Random(0), 0
    end = min(entry.offset for entry in ModelSource(pair[1]).gguf.checkpoint("").tensors.entries.values())
    places = [*range(whole.index(b"ggml.merges")), *range(whole.index(b"ggml.bos"), end)]
    for place in chance.sample(places, 150):
        (file := tmp_path / "x.gguf").write_bytes(whole[:place] + chance.randbytes(1) + whole[place + 1 :])
        try:
            source = ModelSource(file)
            source.json("generation_config.json")
            source.gguf.checkpoint("")
        except LongstrideError:
            errors += 1
    assert 30 < errors < 150
