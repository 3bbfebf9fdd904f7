"""Files that change while they are mapped."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from longstride.checkpoint.mapped import WeightFile
from longstride.errors import LongstrideError

FILE_BYTES = 2**16

# Installs the handler, and then reads past the end of a mapping that it does not guard.
UNRELATED_BUS_ERROR = f"""
import mmap, pathlib, resource, sys
from {WeightFile.__module__} import WeightFile
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
table = WeightFile(pathlib.Path(sys.argv[1])).map_table(0, 1)
with open(sys.argv[1], "r+b") as file:
    unguarded = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
unguarded[0]
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"\1" * FILE_BYTES)
    return path


def test_threads_that_gather_from_a_truncated_table_survive(path):
    """The host threads that look rows up for a GPU do this."""
    file = WeightFile(path)
    table = np.frombuffer(file.map_table(0, FILE_BYTES), np.uint8)
    indices_by_thread = np.arange(FILE_BYTES).reshape(8, -1)

    os.truncate(path, 0)
    with ThreadPoolExecutor(8) as pool:
        gathered = list(pool.map(table.take, indices_by_thread))

    assert not np.any(gathered)
    with pytest.raises(LongstrideError, match=f"{path} was overwritten or truncated"):
        file.check()


def test_renaming_over_a_file_stops_a_load_but_not_a_mapped_table(path):
    loading_file = WeightFile(path)
    serving_file = WeightFile(path)
    table = serving_file.map_table(0, FILE_BYTES)

    replacement = path.with_name("new")
    replacement.write_bytes(bytes(FILE_BYTES))
    replacement.replace(path)

    serving_file.check()
    assert table[-1] == 1
    with pytest.raises(LongstrideError, match=f"{path} was overwritten"):
        loading_file.map(0, FILE_BYTES)


def test_any_other_bus_error_still_ends_the_process(path):
    process = subprocess.run([sys.executable, "-c", UNRELATED_BUS_ERROR, path], timeout=60)
    assert process.returncode == -signal.SIGBUS
