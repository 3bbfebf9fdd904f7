"""A GGUF file that is damaged or cannot be served is refused, with the cause."""

import random
import struct

import gguf
import pytest

from longstride import LLM
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from tests.checkpoint.formats.gguf.cases import SMALL_LLM, TOKENIZER_METADATA
from tests.checkpoint.formats.gguf.converter import convert, write_pair
from tests.frontend.vocabularies import VOCAB_SIZE

HUGE = struct.pack("<Q", 2**62)
# In the header, this name is followed by the number of dimensions (4 bytes), two sizes (8 each), the type (4) and the
# offset (8).
TENSOR = b"blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return write_pair(folder, "llama", "Q8_0", sizes={"vocab_size": VOCAB_SIZE}, metadata=TOKENIZER_METADATA)


@pytest.fixture
def content(pair):
    _, file = pair
    return file.read_bytes()


@pytest.fixture
def tensor_offsets(pair):
    _, file = pair
    entries = ModelSource(file).gguf.open_checkpoint().tensors.entries
    return {name: entry.offset for name, entry in entries.items()}


@pytest.fixture
def damaged_file(tmp_path):
    return tmp_path / "x.gguf"


def overwrite(content, offset, data):
    return content[:offset] + data + content[offset + len(data) :]


def assert_refused(file, cause):
    with pytest.raises(LongstrideError, match=cause):
        LLM(file, **SMALL_LLM)


@pytest.mark.parametrize(
    ("marker", "distance", "data", "cause"),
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
def test_a_damaged_header_is_refused(content, damaged_file, marker, distance, data, cause):
    offset = content.index(marker) + len(marker) + distance
    damaged_file.write_bytes(overwrite(content, offset, data))
    assert_refused(damaged_file, cause)


@pytest.mark.parametrize("length", [0, 3, 30, 2000, 20000, -40])
def test_a_truncated_file_is_refused(content, damaged_file, length):
    damaged_file.write_bytes(content[:length])
    assert_refused(damaged_file, "truncated" if length else "empty file")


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
def test_metadata_that_cannot_be_served_is_named(pair, damaged_file, key, value, cause):
    folder, _ = pair
    convert(folder, damaged_file, "llama", metadata=TOKENIZER_METADATA | {key: value})
    assert_refused(damaged_file, cause)


def test_a_scale_that_is_nan_is_named(content, damaged_file, tensor_offsets):
    damaged_file.write_bytes(overwrite(content, tensor_offsets["lm_head.weight"], b"\xff\xff"))
    assert_refused(damaged_file, "output.weight holds a scale that is not finite")


def test_a_random_byte_in_the_header_raises_no_other_error(content, damaged_file, tensor_offsets):
    rng = random.Random(0)
    header_end = min(tensor_offsets.values())
    # The merges and tokens would take most of the draws, and any bytes are valid in them.
    offsets = [*range(content.index(b"ggml.merges")), *range(content.index(b"ggml.bos"), header_end)]

    num_refused = 0
    for offset in rng.sample(offsets, 150):
        damaged_file.write_bytes(overwrite(content, offset, rng.randbytes(1)))
        try:
            source = ModelSource(damaged_file)
            source.read_json("generation_config.json")
            source.gguf.open_checkpoint()
        except LongstrideError:
            num_refused += 1
    assert 30 < num_refused < 150
