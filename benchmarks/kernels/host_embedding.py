"""Times the host's gathering of Engram's rows, from mapped files that are in memory. It needs no GPU.

python -m benchmarks.kernels.host_embedding
"""

import math
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.common.arguments import new_parser
from benchmarks.common.tables import print_header, print_row
from longstride.kernels.triton.offload.host_embedding import Gather, shared_gatherer

ROW_BYTES = {"values": 256, "scales": 8}
ROWS_PER_TOKEN = 24
TOKEN_COUNTS = (1, 16, 256, 8192)
NUM_TRIES = 20


def map_table(file: Path, num_rows: int, row_bytes: int) -> NDArray[np.uint8]:
    table = np.memmap(file, np.uint8, "w+", shape=(num_rows, row_bytes))
    table[:] = 1
    return np.asarray(table)


def time_gather(tables: list[NDArray[np.uint8]], num_tokens: int) -> float:
    """Returns the seconds of the best try. Each try gathers other rows."""
    gathers = []
    for table in tables:
        out = np.ones((num_tokens * ROWS_PER_TOKEN, table.shape[1]), np.uint8)
        gathers.append(Gather([table], out))
    rng = np.random.default_rng(0)
    all_indices = rng.integers(len(tables[0]), size=(NUM_TRIES, num_tokens, ROWS_PER_TOKEN), dtype=np.int32)
    host_num_tokens = np.array([num_tokens], np.int32)

    best_seconds = math.inf
    for indices in all_indices:
        start = time.perf_counter()
        shared_gatherer().gather(gathers, indices, host_num_tokens)
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return best_seconds


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rows", type=int, default=2**22, help="of the table")
    args = parser.parse_args()

    print_header("Tokens looked up", "us", "ns a row")
    with tempfile.TemporaryDirectory() as folder:
        tables = [map_table(Path(folder, name), args.rows, row_bytes) for name, row_bytes in ROW_BYTES.items()]
        for num_tokens in TOKEN_COUNTS:
            seconds = time_gather(tables, num_tokens)
            seconds_per_row = seconds / (num_tokens * ROWS_PER_TOKEN)
            print_row(num_tokens, f"{seconds * 1e6:,.0f}", f"{seconds_per_row * 1e9:.0f}")


if __name__ == "__main__":
    main()
