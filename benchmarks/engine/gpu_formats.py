"""Times one stream of Qwen3.5-27B's shape on a GPU, in the quantizations that people download.

    python -m benchmarks.engine.gpu_formats [MODEL ...] [--profile]

The weights are random. `ud-q4_k_m` imitates Unsloth's file in its size, its 29% of IQ4_XS and its 16 layers whose gate
and up projections differ, and is not a copy of its list of types. `nvfp4` keeps its LM head in bf16, as `int4` does.
"""

import re
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.patching import replace_function
from benchmarks.common.processes import run_in_new_process
from benchmarks.common.profiling import print_profile
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed, new_gpu_parser
from benchmarks.shapes import Config
from benchmarks.speculation.gpu_verify_cost import exclusive
from longstride.bench.step import decode_bytes, time_decode
from longstride.checkpoint import loader
from longstride.checkpoint.formats.dummy import DummyCheckpoint
from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES
from longstride.checkpoint.weights.pack_spec import PackSpec
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.engine.engine import Engine
from longstride.parallel.state import ShardRange

CONTEXT_LENGTH = 1024

# For each pattern of names, the GGUF types that the layers take in turn.
UD_Q4_K_M = {
    "lm_head|v_proj": ["Q6_K"],
    "in_proj_[ab]": ["Q8_0"],
    "in_proj_qkv|out_proj|[ko]_proj": ["Q5_K"],
    "gate_proj": 4 * ["IQ4_XS", "Q4_K", "IQ4_XS", "IQ4_XS"],
    "up_proj": [name for odd in ("Q5_K", "IQ3_S", "Q5_K", "Q3_K") for name in ("IQ4_XS", "Q4_K", "IQ4_XS", odd)],
    "down_proj": [*3 * ["Q5_K", "Q4_K", "Q5_K", "Q4_K"], "IQ4_XS", "IQ4_NL", "IQ4_XS", "Q6_K"],
    "": ["Q4_K"],
}
NVFP4: Config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*in_proj_a", "*in_proj_b"]}


class Model(NamedTuple):
    shape: str = "Qwen3.5-27B"
    quantization: str | None = None
    quantization_config: Config | None = None
    is_gguf: bool = False


MODELS = {
    "int4": Model("Qwen3.5-27B-Int4"),
    "ud-q4_k_m": Model(is_gguf=True),
    "nvfp4": Model(quantization_config=NVFP4),
    "int4-while-loading": Model(quantization="int4"),
}


class DummyGgufCheckpoint(DummyCheckpoint):
    def open_matrices(
        self, weight_names: list[str], out_shard: ShardRange, in_shard: ShardRange, experts: ShardRange | None = None
    ) -> list[MatrixReader]:
        [name] = weight_names
        [reader] = super().open_matrices(weight_names, out_shard, in_shard, experts)
        type_names = next(names for pattern, names in UD_Q4_K_M.items() if re.search(pattern, name))
        layer = re.search(r"\d+|$", name)
        assert layer
        quant_type = QUANT_TYPES[type_names[int(layer[0] or 0) % len(type_names)]]

        has_reordered_heads = "out_proj" in name  # which cut through GGUF's blocks
        group_size = min(quant_type.block_size, 128 if has_reordered_heads else in_shard.size)
        reader.stored_spec = PackSpec(quant_type.format, group_size)
        return [reader]


def start_engine(testbed: Testbed, model: Model) -> Engine:
    config = testbed.config(model.shape)
    if model.quantization_config:
        config = config | {"quantization_config": model.quantization_config}

    with replace_function(loader, DummyCheckpoint, DummyGgufCheckpoint if model.is_gguf else DummyCheckpoint):
        return testbed.new_engine(
            config,
            quantization=model.quantization,
            context_length=2 * CONTEXT_LENGTH,
            max_running_requests=1,
            max_total_tokens=4 * CONTEXT_LENGTH,
            chunked_prefill_size=256,
            cudagraph_capture_sizes=[1, 256],
        )


def run(testbed: Testbed, name: str, profile: bool, lock_file: Path | None) -> None:
    engine = start_engine(testbed, MODELS[name])
    context_length, num_steps = (4, 1) if testbed.is_trial else (CONTEXT_LENGTH, 48)
    with exclusive(lock_file):
        seconds = statistics.median(time_decode(engine, 1, context_length, num_steps) for _ in range(3))
    num_bytes = decode_bytes(engine, 1, context_length)
    share = num_bytes / seconds / testbed.datasheet.bandwidth
    print_row(name, f"{engine.weight_bytes / 1e9:.1f}", f"{num_bytes / 1e9:.1f}", f"{1 / seconds:.1f}", f"{share:.1%}")
    if profile:
        print_profile(testbed, f"{name}: {num_steps} steps", lambda: time_decode(engine, 1, 1, num_steps), num_steps=1)


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--profile", action="store_true", help="also print the time of each kernel")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="to lock while timing, if jobs share the GPU")
    args = parser.parse_args()

    print_header("Model", "Weights, GB", "Read in a step, GB", "Tokens/s", "Share of the bandwidth")
    for name in args.models:
        run_in_new_process(run, Testbed(is_trial=args.trial), name, args.profile, args.lock)


if __name__ == "__main__":
    main()
