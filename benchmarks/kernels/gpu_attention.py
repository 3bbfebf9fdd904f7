"""Times one layer's attention on a GPU over a long context in shuffled pages, with a bf16 cache and with an FP8 one.

    python -m benchmarks.kernels.gpu_attention

Decode and verify rows end at 131,072 tokens, and a prefill of 4,096 ends at 32,768. A time includes the merge of the
splits and the output gate.
"""

import torch

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from benchmarks.shapes import Config
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.core import Kernels

SHAPES = ("Qwen3.5-27B", "Qwen3.6-35B-A3B")
KV_SCALES = {"bf16": None, "FP8": (1.0, 1.0)}
VERIFY_LENGTHS = (4, 16)
NUM_LAYERS = 4  # they take turns, so that none stays in the L2 cache


class AttentionLayers:
    """Holds some layers' caches of random numbers, for one request."""

    def __init__(
        self, testbed: Testbed, kernels: Kernels, config: Config, length: int, scales: tuple[float, float] | None
    ) -> None:
        self._testbed = testbed
        self._kernels = kernels
        self._query_shape = (config["num_attention_heads"], config["head_dim"])

        self._sequences = Sequences(1, length, kernels.page_size, kernels.device)
        num_pages = self._sequences.page_table.numel()
        self._sequences.page_table[0] = torch.randperm(num_pages)

        cache_shape = (num_pages, config["num_key_value_heads"], config["head_dim"])
        self._caches = [kernels.new_kv_cache(*cache_shape, scales) for _ in range(NUM_LAYERS)]
        for cache in self._caches:
            for tensor in (cache.keys, cache.values):
                tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16))
        self.cache_bytes = 2 * self._caches[0].keys.nbytes

    def time(self, end: int, length: int, *, is_prefill: bool = False) -> float:
        """Returns the seconds that one layer takes for a row of that length, which ends at that position."""
        kernels = self._kernels
        row = Row(0, end - length, length, prompt_length=end if is_prefill else 1, num_outputs=1)
        layout = Layout(length, 1 if is_prefill else length, self._sequences)
        layout.is_decode_only = not is_prefill
        kernels.upload(layout.rows, layout.encode([row]))
        kernels.prepare_metadata(layout)
        q = torch.randn(length, *self._query_shape, dtype=kernels.activation_dtype, device=kernels.device)

        def run_layers() -> None:
            for cache in self._caches:
                kernels.paged_attention(q, cache, q.shape[-1] ** -0.5, layout, gate=q)

        return self._testbed.time_replays(kernels.capture(run_layers), num_replays=4) / NUM_LAYERS

    def prefill_flops(self, end: int, length: int) -> float:
        num_heads, head_dim = self._query_shape
        return 4 * num_heads * head_dim * length * (end - length / 2)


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
        for cache_name, scales in KV_SCALES.items():
            layers = AttentionLayers(testbed, kernels, testbed.config(shape), context_length, scales)
            decode_seconds = layers.time(context_length, 1)
            verify_cells = [f"{layers.time(context_length, length) * 1e6:.0f}" for length in VERIFY_LENGTHS]
            prefill_seconds = layers.time(prefill_end, prefill_length, is_prefill=True)
            prefill_rate = layers.prefill_flops(prefill_end, prefill_length) / prefill_seconds

            share = layers.cache_bytes / decode_seconds / testbed.datasheet.bandwidth
            _, _, size = shape.partition("-")
            shares[f"{size}, attention at 128k in {cache_name}"] = share
            decode_cells = [f"{decode_seconds * 1e6:.0f}", f"{share:.0%}"]
            print_row(shape, cache_name, *decode_cells, *verify_cells, f"{prefill_rate / 1e12:.0f}")
    return shares


if __name__ == "__main__":
    run(parse_testbed(__doc__))
