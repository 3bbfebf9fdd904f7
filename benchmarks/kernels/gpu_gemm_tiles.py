"""Searches for better tiles of the Hopper GEMMs for few tokens, in eight whole layers of a model.

    python -m benchmarks.kernels.gpu_gemm_tiles Qwen3.5-27B-FP8 --requests 4

A GEMM that is timed alone misleads, since its tile decides how soon the next one can load, and how long the small
kernels between them wait for memory. So the search times a whole decode step, and changes one weight's tile at a time.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from benchmarks.common.arguments import new_parser
from benchmarks.common.model_folder import QWEN_SHAPES
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Testbed
from benchmarks.shapes import SHAPES
from longstride.bench.step import time_decode
from longstride.kernels.hopper import gemm_tiles
from longstride.kernels.hopper.gemm_tiles import GemmTile
from longstride.kernels.hopper.wgmma import WGMMA_M
from longstride.kernels.triton.gemm.packing import PANEL_ROWS
from longstride.kernels.weights import Weight

NUM_LAYERS = 8
CONTEXT_LENGTH = 1024

Shape = tuple[int, int]  # a weight's outputs and inputs


class TileOverrides:
    """Records the tile that each shape of weight gets by default, and replaces some of them."""

    def __init__(self) -> None:
        self.defaults: dict[Shape, GemmTile] = {}
        self.chosen: dict[Shape, GemmTile] = {}

    def wrap(self, choose_tile: Callable[..., GemmTile]) -> Callable[..., GemmTile]:
        def choose(num_sms: int, max_tokens: int, weight: Weight, *args: Any, **kwargs: Any) -> GemmTile:
            shape = (weight.out_features, weight.in_features)
            self.defaults[shape] = choose_tile(num_sms, max_tokens, weight, *args, **kwargs)
            return self.chosen.get(shape, self.defaults[shape])

        return choose


def neighbours(tile: GemmTile) -> list[GemmTile]:
    """Returns tiles of the same width and the next one, with rings of several shapes."""
    widths = [tile.features]
    if not WGMMA_M - PANEL_ROWS < tile.features <= WGMMA_M:  # row-major weights allow no more than one wgmma
        widths.append(tile.features + PANEL_ROWS)
    return [
        replace(tile, features=features, stage_k_blocks=stage_k_blocks, max_stages=max_stages)
        for features, stage_k_blocks, max_stages in itertools.product(widths, (2, 4), (3, 5, 12))
    ]


def describe(tile: GemmTile) -> str:
    return f"{tile.features} features, up to {tile.max_stages} stages of {tile.stage_k_blocks} k-blocks"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("shape", choices=QWEN_SHAPES)
    parser.add_argument("--requests", type=int, default=1, choices=(1, 2, 4, 8, 16))
    args = parser.parse_args()

    testbed = Testbed(is_trial=False)
    engine = testbed.new_engine(
        SHAPES[args.shape] | {"num_hidden_layers": NUM_LAYERS, "vocab_size": 1024, "eos_token_id": 0},
        max_running_requests=args.requests,
        max_total_tokens=2 * CONTEXT_LENGTH * args.requests,
        cudagraph_capture_sizes=[args.requests],
    )
    time_decode(engine, args.requests, CONTEXT_LENGTH, num_steps=1)  # it leaves the rows that each replay reads

    def time_layer() -> float:
        replay = engine.runner.kernels.capture(engine.runner.tiers[args.requests].step)
        return testbed.time_replays(replay, num_replays=4) / NUM_LAYERS

    overrides = TileOverrides()
    choosers = {name: overrides.wrap(getattr(gemm_tiles, name)) for name in ("few_token_tile", "dequantizing_tile")}
    with patch.multiple(gemm_tiles, **choosers):
        print(f"With the default tiles a layer takes {time_layer() * 1e6:.1f} us.")
        print_header("Weight", "Default tile", "Best tile", "us a layer")
        for shape, default in list(overrides.defaults.items()):
            seconds = {}
            for tile in (default, *neighbours(default)):
                overrides.chosen[shape] = tile
                seconds[tile] = time_layer()

            best = min(seconds, key=seconds.__getitem__)
            overrides.chosen[shape] = best
            print_row(f"{shape[0]} x {shape[1]}", describe(default), describe(best), f"{seconds[best] * 1e6:.1f}")


if __name__ == "__main__":
    main()
