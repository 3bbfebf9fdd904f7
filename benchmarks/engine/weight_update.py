"""Times a weight update from tensors in host memory, and a sleep and a waking, at Qwen3.5-9B's shape in bf16.

    python -m benchmarks.engine.weight_update [--max-total-tokens N]

The tensors are random, and lie in ordinary memory that is not pinned. With the default cache sizes, the GPU has only
what --mem-fraction-static leaves in which to hold the new weights. --max-total-tokens makes the caches small.
"""

import time
from collections.abc import Collection

import torch
from torch import Tensor

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed, new_gpu_parser
from longstride.checkpoint.formats.dummy import DummyCheckpoint
from longstride.checkpoint.loader import Loader
from longstride.checkpoint.tensors import FLOAT_DTYPES, Shape
from longstride.checkpoint.weights.reader import MatrixReader
from longstride.engine.engine import Engine
from longstride.engine.protocol import Control, Sleep, UpdateWeights, WakeUp
from longstride.models.registry import find_family
from longstride.parallel.state import ShardRange

SHAPE = "Qwen3.5-9B"
NUM_UPDATES = 3
NUM_RANDOM_VALUES = 2**20  # they repeat, since drawing billions would take longer than all the rest


class ShapeRecorder(DummyCheckpoint):
    """Notes the name and the shape of each tensor that a model asks for."""

    shapes: dict[str, Shape]

    def open_matrices(
        self, weight_names: list[str], out_shard: ShardRange, in_shard: ShardRange, num_experts: int | None = None
    ) -> list[MatrixReader]:
        self.shapes.update(dict.fromkeys(weight_names, (out_shard.total, in_shard.total)))
        return super().open_matrices(weight_names, out_shard, in_shard, num_experts)

    def read_tensor(self, name: str, shape: Shape, dtypes: Collection[str] = FLOAT_DTYPES) -> Tensor:
        self.shapes[name] = shape
        return super().read_tensor(name, shape, dtypes)


def random_state_dict(engine: Engine) -> dict[str, Tensor]:
    builder = engine.model.builder
    recorder = ShapeRecorder(builder.loader.checkpoint.quantization)
    recorder.shapes = {}
    find_family(builder.config)(builder.config, Loader(builder.loader.kernels, recorder, is_dry_run=True))

    values = (torch.randn(NUM_RANDOM_VALUES) / 64).bfloat16()
    tensors = {}
    for name, shape in recorder.shapes.items():
        numel = torch.Size(shape).numel()
        tensors[name] = values.repeat(numel // len(values) + 1)[:numel].view(shape)
    return tensors


def time_control(engine: Engine, label: str, command: Control) -> None:
    start = time.perf_counter()
    engine.control(command)
    seconds = time.perf_counter() - start

    error = engine.stats().control_error
    if error:
        raise SystemExit(error)
    free_bytes = engine.model.builder.loader.kernels.memory().free
    print_row(label, f"{seconds:.2f}", f"{free_bytes / 2**30:.1f}")


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("--max-total-tokens", type=int, help="the size of the KV cache")
    args = parser.parse_args()
    testbed = Testbed(is_trial=args.trial)
    testbed.announce(SHAPE)
    options = {}
    if args.max_total_tokens:
        num_tokens = args.max_total_tokens
        options = {"max_total_tokens": num_tokens, "context_length": num_tokens, "max_running_requests": 8}
    engine = testbed.new_engine(testbed.config(SHAPE), **options)
    tensors = random_state_dict(engine)
    print(f"{sum(tensor.nbytes for tensor in tensors.values()) / 1e9:.1f} GB of weights\n")

    print_header("Operation", "Seconds", "GiB free afterwards")
    for index in range(NUM_UPDATES):
        time_control(engine, f"Update {index + 1}", UpdateWeights(tensors=tensors))
    time_control(engine, "Sleep", Sleep())
    time_control(engine, "Wake the weights", WakeUp(weights_only=True))
    time_control(engine, "Update, with the caches asleep", UpdateWeights(tensors=tensors))
    time_control(engine, "Wake the caches, and capture", WakeUp())


if __name__ == "__main__":
    main()
