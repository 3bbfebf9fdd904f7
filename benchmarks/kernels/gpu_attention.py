"""Times one layer's attention on a GPU, over shuffled pages.

    python -m benchmarks.kernels.gpu_attention

The first table has Qwen3.5's layers with a bf16 cache and an FP8 one. Decode and verify rows end at 131,072 tokens, and
a prefill of 4,096 ends at 32,768. The second has other families' layers, in decodes at 1,024 tokens and a first prefill
of 4,096. A time includes the merge of the splits and any output gate.
"""

from typing import NamedTuple

import torch

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.attention import AttentionMask
from longstride.kernels.ops.core import Kernels

SHAPES = ("Qwen3.5-27B", "Qwen3.6-35B-A3B")
KV_SCALES = {"bf16": None, "FP8": (1.0, 1.0)}
VERIFY_LENGTHS = (4, 16)
NUM_LAYERS = 4  # they take turns, so that none stays in the L2 cache


class LayerShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int = 0
    is_gated: bool = False

    def num_keys(self, position: int) -> int:
        """Returns how many keys the token at that position sees."""
        return min(position + 1, self.window or position + 1)


OTHER_LAYERS = {
    "gpt-oss, full": LayerShape(64, 8, 64),
    "gpt-oss, sliding": LayerShape(64, 8, 64, window=128),
    "Gemma 4 31B, full": LayerShape(32, 4, 512),
    "Gemma 4 31B, sliding": LayerShape(32, 16, 256, window=1024),
    "Qwen2.5-7B": LayerShape(28, 4, 128),
    "Mistral-7B": LayerShape(32, 8, 128, window=4096),
    "Nemotron 3 Nano": LayerShape(32, 2, 128),
    "Granite 4 H Tiny": LayerShape(12, 4, 128),
}


class AttentionLayers:
    """Holds some layers' caches of random numbers, for requests of one length."""

    def __init__(
        self,
        testbed: Testbed,
        kernels: Kernels,
        shape: LayerShape,
        length: int,
        scales: tuple[float, float] | None = None,
        num_requests: int = 1,
    ) -> None:
        self._testbed = testbed
        self._kernels = kernels
        self._shape = shape

        self._sequences = Sequences(num_requests, length, kernels.page_size, kernels.device)
        page_table = self._sequences.page_table
        page_table.copy_(torch.randperm(page_table.numel()).view_as(page_table))

        cache_shape = (page_table.numel(), shape.num_kv_heads, shape.head_dim)
        self._caches = [kernels.new_kv_cache(*cache_shape, scales) for _ in range(NUM_LAYERS)]
        for cache in self._caches:
            for tensor in (cache.keys, cache.values):
                tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16))

    def time(self, end: int, length: int, *, is_prefill: bool = False, num_rows: int = 1) -> float:
        """Returns the seconds that one layer takes for rows of that length, which end at that position."""
        kernels = self._kernels
        shape = self._shape
        prompt_length = end if is_prefill else 1
        rows = [Row(slot, end - length, length, prompt_length, num_outputs=1) for slot in range(num_rows)]
        num_tokens = num_rows * length
        layout = Layout(num_tokens, num_rows if is_prefill else num_tokens, self._sequences)
        layout.is_decode_only = not is_prefill
        kernels.upload(layout.rows, layout.encode(rows))
        kernels.prepare_metadata(layout)

        q = torch.randn(num_tokens, shape.num_heads, shape.head_dim, device=kernels.device).to(kernels.activation_dtype)
        gate = q if shape.is_gated else None
        mask = AttentionMask(sliding_window=shape.window)

        def run_layers() -> None:
            for cache in self._caches:
                kernels.paged_attention(q, cache, shape.head_dim**-0.5, layout, gate, mask)

        return self._testbed.time_replays(kernels.capture(run_layers), num_replays=4) / NUM_LAYERS

    def decode_bytes(self, end: int) -> int:
        """Returns the bytes that one token reads."""
        shape = self._shape
        return 2 * shape.num_keys(end - 1) * shape.num_kv_heads * shape.head_dim * self._caches[0].keys.itemsize

    def prefill_flops(self, end: int, length: int) -> int:
        shape = self._shape
        return 4 * shape.num_heads * shape.head_dim * sum(map(shape.num_keys, range(end - length, end)))


def run(testbed: Testbed) -> Shares:
    testbed.announce("Attention")
    kernels = testbed.new_kernels()
    context_length = 128 if testbed.is_trial else 131_072
    prefill_end = context_length // 4
    prefill_length = prefill_end // 8

    verify_columns = [f"Verify {length}, us" for length in VERIFY_LENGTHS]
    print_header("Shape", "Cache", "Decode, us", "Share of the limit", *verify_columns, "Prefill, TFLOP/s")
    shares = {}
    for shape in SHAPES:
        config = testbed.config(shape)
        heads = (config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
        layer_shape = LayerShape(*heads)._replace(is_gated=True)
        for cache_name, scales in KV_SCALES.items():
            layers = AttentionLayers(testbed, kernels, layer_shape, context_length, scales)
            decode_seconds = layers.time(context_length, 1)
            verify_cells = [f"{layers.time(context_length, length) * 1e6:.0f}" for length in VERIFY_LENGTHS]
            prefill_seconds = layers.time(prefill_end, prefill_length, is_prefill=True)
            prefill_rate = layers.prefill_flops(prefill_end, prefill_length) / prefill_seconds

            share = layers.decode_bytes(context_length) / decode_seconds / testbed.datasheet.bandwidth
            _, _, size = shape.partition("-")
            shares[f"{size}, attention at 128k in {cache_name}"] = share
            decode_cells = [f"{decode_seconds * 1e6:.0f}", f"{share:.0%}"]
            print_row(shape, cache_name, *decode_cells, *verify_cells, f"{prefill_rate / 1e12:.0f}")
    return shares


def run_other_layers(testbed: Testbed) -> None:
    kernels = testbed.new_kernels()
    context_length = 8 if testbed.is_trial else 1024
    batch_size = 2 if testbed.is_trial else 64
    prefill_length = 4 * context_length

    print_header("Layer", f"{batch_size} decodes, us", "Share of the limit", "Prefill, TFLOP/s")
    for name, shape in OTHER_LAYERS.items():
        batch = AttentionLayers(testbed, kernels, shape, context_length, num_requests=batch_size)
        seconds = batch.time(context_length, 1, num_rows=batch_size)
        share = batch_size * batch.decode_bytes(context_length) / seconds / testbed.datasheet.bandwidth

        prompt = AttentionLayers(testbed, kernels, shape, prefill_length)
        prefill_seconds = prompt.time(prefill_length, prefill_length, is_prefill=True)
        prefill_rate = prompt.prefill_flops(prefill_length, prefill_length) / prefill_seconds
        print_row(name, f"{seconds * 1e6:.0f}", f"{share:.0%}", f"{prefill_rate / 1e12:.0f}")


def main() -> None:
    testbed = parse_testbed(__doc__)
    run(testbed)
    run_other_layers(testbed)


if __name__ == "__main__":
    main()
