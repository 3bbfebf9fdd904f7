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

SIZE = 2**16
FOREIGN_BUS_ERROR = """
import mmap, os, pathlib, resource, sys
from longstride.checkpoint.mapped import WeightFile
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
table = WeightFile(pathlib.Path(sys.argv[1])).map_table(0, 1)
with open(sys.argv[1], "r+b") as file:
    foreign = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
foreign[0]
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "weights").write_bytes(b"\1" * SIZE)
    return tmp_path / "weights"


def test_threads_that_gather_from_a_truncated_table_survive_it(path):
    """As those of a GPU's host do."""
    file = WeightFile(path)
    table = np.frombuffer(file.map_table(0, SIZE), np.uint8)
    os.truncate(path, 0)
    with ThreadPoolExecutor(8) as pool:
        assert not any(rows.any() for rows in pool.map(table.take, np.arange(SIZE).reshape(8, -1)))
    with pytest.raises(LongstrideError, match=f"{path} was overwritten or truncated"):
        file.check()


def test_a_file_that_is_replaced_by_name_stops_a_load_but_not_a_mapped_table(path):
    loading, serving = WeightFile(path), WeightFile(path)
    table = serving.map_table(0, SIZE)
    path.with_name("new").write_bytes(bytes(SIZE))
    path.with_name("new").replace(path)
    serving.check()
    assert table[-1] == 1
    with pytest.raises(LongstrideError, match=f"{path} was overwritten"):
        loading.map(0, SIZE)


def test_any_other_bus_error_still_ends_the_process(path):
    assert subprocess.run([sys.executable, "-c", FOREIGN_BUS_ERROR, path], timeout=60).returncode == -signal.SIGBUS
