"""Finding and opening safetensors files."""

import json
import os

import pytest

from longstride.checkpoint.formats.safetensors.files import (
    INDEX_FILE,
    WEIGHTS_FILE,
    SafetensorsIndex,
    find_weight_files,
)
from longstride.checkpoint.source import ModelSource
from tests.checkpoint.helpers import assert_refused
from tests.checkpoints import edit_json, write_checkpoint

E4M3_ONE = b"\x38"


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_a_truncated_file_is_named(model_copy, length):
    file = model_copy / WEIGHTS_FILE
    file.write_bytes(file.read_bytes()[:length])
    assert_refused(model_copy, r"model\.safetensors is truncated.*download it again")


def test_a_missing_shard_is_named(tmp_path):
    write_checkpoint(tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    assert_refused(tmp_path, f"has no {shard.name}")


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (["model-00001-of-00002.safetensors"], [WEIGHTS_FILE]),
        ([WEIGHTS_FILE, "mtp.safetensors", "gone.safetensors"], [WEIGHTS_FILE, "mtp.safetensors"]),
    ],
)
def test_a_single_file_loads_beside_a_stale_index(tmp_path, listed, expected):
    (tmp_path / WEIGHTS_FILE).touch()
    (tmp_path / "mtp.safetensors").touch()
    edit_json(tmp_path / INDEX_FILE, weight_map=dict(enumerate(listed)))

    paths = find_weight_files(ModelSource(tmp_path))

    assert [path.name for path in paths] == expected


def test_a_table_may_be_larger_than_memory(tmp_path):
    num_rows = 2**32
    num_bytes = num_rows * 256
    header = json.dumps({"table": {"dtype": "F8_E4M3", "shape": [num_rows, 256], "data_offsets": [0, num_bytes]}})
    sparse_file = tmp_path / "sparse.safetensors"
    with sparse_file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header.encode())
        stream.seek(num_bytes - 1, os.SEEK_CUR)
        stream.write(E4M3_ONE)

    table = SafetensorsIndex([sparse_file]).view_table("table")

    assert table[-1, -2:].float().tolist() == [0, 1]
    sparse_file.unlink()
