"""Times one layer's decode attention on a GPU, for one token over 128k keys in shuffled pages.

    python -m benchmarks.kernels.gpu_attention

The time includes the merge of the splits and the output gate.
"""

from typing import NamedTuple

import torch

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from benchmarks.shapes import Config
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.core import Kernels

SHAPES = ("Qwen3.5-27B", "Qwen3.5-9B", "Qwen3.6-35B-A3B")
NUM_LAYERS = 8  # they take turns, so that none stays in the L2 cache


class LayerCost(NamedTuple):
    num_bytes: int
    seconds: float


def new_decode_layout(kernels: Kernels, context_length: int) -> Layout:
    sequences = Sequences(1, context_length, kernels.page_size, kernels.device)
    sequences.page_table[0] = torch.randperm(sequences.page_table.numel())

    layout = Layout(max_tokens=1, max_outputs=1, sequences=sequences)
    row = Row(slot=0, position=context_length - 1, length=1, prompt_length=1, num_outputs=1)
    kernels.upload(layout.rows, layout.encode([row]))
    kernels.prepare_metadata(layout)
    return layout


def time_attention(testbed: Testbed, kernels: Kernels, layout: Layout, config: Config) -> LayerCost:
    head_dim = config["head_dim"]
    num_pages = layout.sequences.page_table.numel()
    caches = [kernels.new_kv_cache(num_pages, config["num_key_value_heads"], head_dim) for _ in range(NUM_LAYERS)]
    for cache in caches:
        cache.keys.normal_()
        cache.values.normal_()
    q = torch.randn(1, config["num_attention_heads"], head_dim).to(kernels.device, kernels.activation_dtype)

    def run_layers() -> None:
        for cache in caches:
            kernels.paged_attention(q, cache, head_dim**-0.5, layout, gate=q)

    seconds = testbed.time_replays(kernels.capture(run_layers))
    return LayerCost(caches[0].keys.nbytes + caches[0].values.nbytes, seconds / NUM_LAYERS)


def run(testbed: Testbed) -> Shares:
    testbed.announce("Decode attention")
    kernels = testbed.new_kernels()
    context_length = 128 if testbed.is_trial else 131_072
    layout = new_decode_layout(kernels, context_length)

    print_header("Shape", "KV heads", "MB a layer", "us", "TB/s", "Share of the limit")
    shares = {}
    for shape in SHAPES:
        config = testbed.config(shape)
        num_bytes, seconds = time_attention(testbed, kernels, layout, config)
        share = num_bytes / seconds / testbed.datasheet.bandwidth
        _, _, size = shape.partition("-")
        shares[f"{size}, attention at 128k"] = share

        print_row(
            shape,
            config["num_key_value_heads"],
            f"{num_bytes / 1e6:.0f}",
            f"{seconds * 1e6:.1f}",
            f"{num_bytes / seconds / 1e12:.2f}",
            f"{share:.0%}",
        )
    return shares


if __name__ == "__main__":
    run(parse_testbed(__doc__))
