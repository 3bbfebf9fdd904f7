"""Races llama.cpp on a GGUF file of random weights. Other benchmarks use this; it is not run on its own."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from benchmarks.common.arguments import new_parser
from benchmarks.common.cpu_engine import Work
from benchmarks.engine.cpu_step import compare, print_table
from benchmarks.peers.llama_cpp import LLAMA_BIN_HELP, LlamaCpp
from longstride.platform.cores import count_usable_cores

RNG = np.random.default_rng(0)


def random_floats(*shape: int) -> np.typing.NDArray[np.float32]:
    return RNG.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


def add_matrix(writer: gguf.GGUFWriter, name: str, out_features: int, in_features: int) -> None:
    """Adds a matrix in Q8_0."""
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor(f"{name}.weight", gguf.quantize(random_floats(out_features, in_features), q8_0), raw_dtype=q8_0)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def race(docstring: str | None, name: str, write_gguf: Callable[[Path, int], None], default_num_layers: int) -> None:
    """Reads the command line, has `write_gguf` write a model of so many layers, and prints the comparisons."""
    parser = new_parser(docstring)
    parser.add_argument("--llama-bin", type=Path, required=True, help=LLAMA_BIN_HELP)
    parser.add_argument("--layers", type=int, default=default_num_layers)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"{name}-{args.layers}-layers.gguf")
        write_gguf(file, args.layers)
        comparisons = compare(str(file), None, LlamaCpp(args.llama_bin, file, args.threads), args.rounds)
    for work in Work:
        print_table(work, comparisons)
