"""Times one Mamba-2 layer's scan on a GPU, at Nemotron 3 Nano's shape.

    python -m benchmarks.kernels.gpu_mamba2

A decode step's limit is the time in which the GPU reads the states. Its rows are at every stage of the interval between
two writes of the state.
"""

import torch

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed, parse_testbed
from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.mamba2 import Mamba2Ops, Mamba2Params

SHAPE = "Nemotron-3-Nano-30B-A3B"
NUM_LAYERS = 8  # they take turns, so that none stays in the L2 cache
NUM_DRAFTS = 3
PROMPT_LENGTH = 7


class Mamba2Layers:
    """Holds some layers' states, for a number of requests."""

    def __init__(self, testbed: Testbed, num_slots: int) -> None:
        config = testbed.config(SHAPE)
        self._testbed = testbed
        self._kernels = testbed.new_kernels().require(Mamba2Ops)
        self._head_shape = (config["mamba_num_heads"], config["mamba_head_dim"])
        self._group_shape = (config["n_groups"], config["ssm_state_size"])
        num_heads, head_dim = self._head_shape
        num_groups, state_size = self._group_shape

        device = self._kernels.device
        self._sequences = Sequences(num_slots, 4096, self._kernels.page_size, device)
        self._params = Mamba2Params(*torch.rand(3, num_heads, device=device))
        self._states = torch.zeros(NUM_LAYERS, num_slots, num_heads, state_size, head_dim, device=device)
        ring_size = self._kernels.state_write_interval - 1 + NUM_DRAFTS
        update_width = self._kernels.buffered_update_width(num_groups, num_heads, state_size, head_dim)
        self._updates = torch.zeros(NUM_LAYERS, num_slots, ring_size, update_width, device=device)
        self.state_bytes = self._states[0, 0].nbytes

    def time_decode(self, num_rows: int, num_drafts: int = 0) -> float:
        """Returns the seconds that one layer takes."""
        length = 1 + num_drafts
        rows = [Row(slot, PROMPT_LENGTH + slot, length, PROMPT_LENGTH, length, num_drafts) for slot in range(num_rows)]
        return self._time(rows, is_decode_only=True)

    def time_prefill(self, num_rows: int, length: int) -> float:
        return self._time([Row(slot, 0, length, length, 1) for slot in range(num_rows)], is_decode_only=False)

    def _time(self, rows: list[Row], *, is_decode_only: bool) -> float:
        kernels = self._kernels
        num_tokens = sum(row.length for row in rows)
        layout = Layout(num_tokens, sum(row.num_outputs for row in rows), self._sequences)
        layout.is_decode_only = is_decode_only
        kernels.upload(layout.rows, layout.encode(rows))
        kernels.prepare_metadata(layout)

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=kernels.activation_dtype, device=kernels.device)

        x, z = random(2, num_tokens, *self._head_shape)
        b, c = random(2, num_tokens, *self._group_shape)
        dt = random(num_tokens, self._head_shape[0])

        def run_layers() -> None:
            for state, updates in zip(self._states, self._updates, strict=True):
                kernels.mamba2_scan(x, b, c, z, dt, self._params, state, updates, layout)

        return self._testbed.time_replays(kernels.capture(run_layers), num_replays=8) / NUM_LAYERS


def run(testbed: Testbed) -> None:
    testbed.announce("Mamba-2's scan")
    batch_size = 2 if testbed.is_trial else 64
    length = 32 if testbed.is_trial else 4096
    layers = Mamba2Layers(testbed, batch_size)

    print_header("Work", "us", "Share of the limit")
    for num_rows in (1, batch_size):
        for num_drafts in (0, NUM_DRAFTS):
            seconds = layers.time_decode(num_rows, num_drafts)
            share = num_rows * layers.state_bytes / seconds / testbed.datasheet.bandwidth
            print_row(f"Batch of {num_rows}, {num_drafts} drafts", f"{seconds * 1e6:.1f}", f"{share:.0%}")
    print_row(f"Prefill of {length:,} tokens", f"{layers.time_prefill(1, length) * 1e6:.0f}", "")


if __name__ == "__main__":
    run(parse_testbed(__doc__))
