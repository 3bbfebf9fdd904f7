"""Times an MLP of Qwen3.5-27B's size in each weight format on a GPU, beside int4 in groups of 128.

    python -m benchmarks.kernels.gpu_formats [FORMAT ...] [--tokens 1 16 1024]

A captured chain of MLPs, with far more weights than the L2 cache holds, gives the time of one. A last line has the time
that `--quantization int4` takes to round and pack a matrix.
"""

import torch

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed, new_gpu_parser
from longstride.checkpoint.formats.dummy import random_block
from longstride.checkpoint.formats.gguf.quant_types import QUANT_TYPES
from longstride.checkpoint.weights.pack_spec import PackSpec
from longstride.kernels.ops.core import Kernels
from longstride.kernels.weights import RMSNorm, Weight, WeightFormat

WHOLE_ROW = 0
SPECS = {
    "int4-128": PackSpec(WeightFormat.INT4, 128),
    "int4-affine": PackSpec(WeightFormat.INT4_AFFINE),
    "nvfp4": PackSpec(WeightFormat.NVFP4, WHOLE_ROW),
    "fp8": PackSpec(WeightFormat.FP8, WHOLE_ROW),
    **{
        name: PackSpec(quant_type.format, quant_type.block_size)
        for name, quant_type in QUANT_TYPES.items()
        if name != "NVFP4"
    },
}
NUM_LAYERS = 4
ROWS_PER_BLOCK = 4096


def random_weight(kernels: Kernels, out_features: int, in_features: int, spec: PackSpec, gated: bool) -> Weight:
    spec = spec._replace(group_size=spec.group_size or in_features)
    weight = kernels.new_weight(out_features, in_features, spec.format, gated, spec.group_size)
    generator = torch.Generator(kernels.device).manual_seed(0)
    for start_row in range(0, out_features, ROWS_PER_BLOCK):
        shape = (min(ROWS_PER_BLOCK, out_features - start_row), in_features)
        kernels.pack(weight, start_row, *random_block(shape, spec, in_features**-0.5, generator))
    return weight


def time_mlp(testbed: Testbed, kernels: Kernels, layers: list[tuple[Weight, Weight]], num_tokens: int) -> float:
    hidden_size = layers[0][0].in_features
    residual = torch.randn(num_tokens, hidden_size, device=kernels.device)
    norm = RMSNorm(torch.ones(hidden_size, device=kernels.device), 1e-6)
    count = torch.tensor([num_tokens], dtype=torch.int32, device=kernels.device)

    def run_layers() -> None:
        for gate_up, down in layers:
            kernels.mlp(residual, gate_up, down, count, norm=norm, residual=residual)

    return testbed.time_replays(kernels.capture(run_layers), num_replays=8) / len(layers)


def time_rounding(testbed: Testbed, kernels: Kernels, out_features: int, in_features: int) -> float:
    """Returns the seconds for each billion weights."""
    rows = torch.randn(out_features, in_features, device=kernels.device).bfloat16()
    importance = torch.ones(1, in_features, device=kernels.device)
    weight = kernels.new_weight(out_features, in_features, WeightFormat.INT4_AFFINE)

    def round_and_pack() -> None:
        kernels.pack(weight, 0, *kernels.quantize(rows, WeightFormat.INT4_AFFINE, importance))

    round_and_pack()
    return testbed.time_calls(round_and_pack, 4) / rows.numel() * 1e9


def main() -> None:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("formats", nargs="*", default=list(SPECS), metavar="FORMAT", help=", ".join(SPECS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 1024])
    args = parser.parse_args()

    testbed = Testbed(is_trial=args.trial)
    testbed.announce("An MLP in each format")
    kernels = testbed.new_kernels()
    hidden_size, intermediate_size = (256, 256) if args.trial else (5120, 17_408)

    print_header("Format", "MB", *(f"{count} tokens: us (share of the bandwidth)" for count in args.tokens))
    for name in args.formats:
        layers = []
        for _ in range(NUM_LAYERS):
            gate_up = random_weight(kernels, 2 * intermediate_size, hidden_size, SPECS[name], gated=True)
            down = random_weight(kernels, hidden_size, intermediate_size, SPECS[name], gated=False)
            layers.append((gate_up, down))

        num_bytes = gate_up.nbytes + down.nbytes
        cells = []
        for num_tokens in args.tokens:
            seconds = time_mlp(testbed, kernels, layers, num_tokens)
            cells.append(f"{seconds * 1e6:,.1f} ({num_bytes / seconds / testbed.datasheet.bandwidth:.0%})")
        print_row(name, f"{num_bytes / 1e6:.0f}", *cells)

    seconds = time_rounding(testbed, kernels, min(ROWS_PER_BLOCK, intermediate_size), hidden_size)
    print(f"\nRounding to int4 and packing take {seconds:.2f} s for each billion weights")


if __name__ == "__main__":
    main()
