"""Builds DeepSeek-V4-Flash with random weights, and as many of its first layers as fit on the GPU."""

import time
from contextlib import nullcontext
from typing import Any

from benchmarks.common.shared_experts import sharing_experts
from benchmarks.common.testbed import Testbed
from longstride.bench.step import moe_layers
from longstride.engine.engine import Engine
from longstride.speculation.drafters.deepseek import DEFAULT_NUM_DRAFT_LAYERS

_LAYER_WEIGHT_BYTES = 3.6e9
_LAYER_TOKEN_BYTES = 170  # of the average layer's cache
_OTHER_BYTES = 9e9  # the embedding, the LM head, the window caches and scratch memory
_NUM_DSPARK_TARGET_LAYERS = 3


def new_deepseek_engine(
    testbed: Testbed,
    algorithm: str,
    *,
    max_requests: int,
    max_model_len: int,
    share_experts: bool = False,
    **options: Any,
) -> Engine:
    """Returns an engine with a cache for that many requests. It has no correction bias, so routing is about uniform.

    With `share_experts` it has all its layers, and they hold one set of routed experts between them.
    """
    config = testbed.config("DeepSeek-V4-Flash")
    num_all_layers = config["num_hidden_layers"]
    num_layers = num_all_layers
    if not testbed.is_trial and not share_experts:
        layer_bytes = _LAYER_WEIGHT_BYTES + max_requests * max_model_len * _LAYER_TOKEN_BYTES
        num_fitting = int((testbed.free_bytes() - _OTHER_BYTES) // layer_bytes)
        num_drafter_layers = DEFAULT_NUM_DRAFT_LAYERS if algorithm == "DSPARK" else 0
        num_layers = min(num_all_layers, num_fitting - num_drafter_layers)

    changes = {
        "num_hidden_layers": num_layers,
        "compress_ratios": config["compress_ratios"][:num_layers],
        "dspark_block_size": 5,
        "dspark_markov_rank": 256,
        "dspark_noise_token_id": 0,
        "dspark_target_layer_ids": list(range(num_layers))[-_NUM_DSPARK_TARGET_LAYERS:],
    }
    start = time.perf_counter()
    with sharing_experts() if share_experts else nullcontext():
        engine = testbed.new_engine(
            config | changes,
            algorithm,
            context_length=max_model_len,
            max_running_requests=max_requests,
            mem_fraction_static=0.98,
            **options,
        )
    print(f"{num_layers} of {num_all_layers} layers, started in {time.perf_counter() - start:.0f} s")

    for moe in moe_layers(engine.model):
        if moe.router.correction_bias is not None:
            moe.router.correction_bias.zero_()
    return engine
