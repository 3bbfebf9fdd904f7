"""What the GPU benchmarks share."""

import math
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from shapes import write_shape

from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.kernels.triton.moe import fused_moe as experts
from longstride.platform.gpus import find_gpu_platform
from longstride.startup.build import build_engine

# Bytes a second and dense bf16 operations a second, of the SXM cards.
DATASHEETS = {"H200": (4.8e12, 989e12), "H100": (3.35e12, 989e12)}


def gpus():
    return find_gpu_platform("auto") or find_gpu_platform("cuda")  # the second raises the reason


def datasheet():
    name = gpus().api.get_device_name()
    return next((rates for card, rates in DATASHEETS.items() if card in name), (math.nan, math.nan))


def new_engine(shape, algorithm="NONE", changes=None, **options):
    """With random weights, no prefix cache, and no n-gram matches mixed into another drafter's."""
    options |= {"speculative_algorithm": algorithm, "speculative_mix": "none", "disable_radix_cache": True}
    with tempfile.TemporaryDirectory() as folder:
        if algorithm == "DFLASH":
            options["speculative_draft_model_path"] = write_shape(f"{shape}-DFlash", Path(folder, "drafter"))
        options = EngineOptions(device=gpus().kind, load_format="dummy", **options)
        return build_engine(ModelSource(write_shape(shape, folder, **changes or {})), options)


def experts_taken(engine, tier):
    """Runs a tier's last step again, and counts the experts that each layer's rows take between them."""
    counts, route = [], experts.route

    def counting(card, scores, mixture, live, ids):
        routing = route(card, scores, mixture, live, ids)
        counts.append(len(routing.topk_ids[: int(live) * mixture.top_k].unique()))
        return routing

    with patch.object(experts, "route", counting):
        engine.runner.tiers[tier].step()
    return sum(counts) / len(counts)


def time_replays(replay, replays=32):
    replay()
    torch.accelerator.synchronize()
    began = time.perf_counter()
    for _ in range(replays):
        replay()
    torch.accelerator.synchronize()
    return (time.perf_counter() - began) / replays


def header(*columns):
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
