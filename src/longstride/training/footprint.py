"""The most disk and memory that a run takes, worked out before it writes anything."""

import logging
import shutil
from pathlib import Path

import torch

from longstride.engine.engine import Engine
from longstride.errors import LongstrideError, format_bytes
from longstride.training.answers import Tokens
from longstride.training.batches import BUNDLE
from longstride.training.model import DraftModel
from longstride.training.objective import chunk_logits
from longstride.training.recipe import Effort, Recipe
from longstride.training.target import STORED, compute_dtype, pass_tokens

log = logging.getLogger("longstride")

USUAL_SHARE = 0.8  # of free memory


def room_for_states(
    engine: Engine, recipe: Recipe, effort: Effort, prompts: list[Tokens], free: int, share: float
) -> int:
    """States what memory the run takes, and refuses one that does not fit. `free` is from before the target loaded."""
    target, kernels = engine.model, engine.runner.kernels
    hidden, longest = target.build.hidden_size, max(map(len, prompts)) + recipe.max_tokens
    width, itemsize = (len(recipe.taps) + 1) * hidden, compute_dtype(kernels.device).itemsize

    # Unpacking a table goes through float32.
    tables = (4 + itemsize * (1 + (target.lm_head is not target.embedding))) * target.vocab_size * hidden
    spec, slots = target.cache_spec, effort.batch_size
    cache = slots * (longest * spec.token_bytes(kernels.dtype) + spec.slot_bytes())
    one_pass = 4 * pass_tokens(kernels, slots, longest) * (2 * width + 12 * hidden)
    bundles, rows = -(-min(effort.anchors, recipe.max_tokens) // BUNDLE), BUNDLE * recipe.block
    bundle = rows * (12 * hidden + 4 * recipe.intermediate_size) + (rows + longest) * (rows + hidden)
    layer = 4 * (bundles * bundle + 3 * longest * hidden)
    logits = 4 * 8 * max(chunk_logits(kernels.device), 128 * recipe.draft_vocab_size)
    parts = {
        "the target": engine.weight_bytes + tables + cache + one_pass,
        "the drafter and its optimiser": 20 * _parameters(engine, recipe),
        "a step": effort.batch_size * (recipe.layers * layer + 10 * longest * width) + logits,
    }
    allowed, needed = int(free * share), sum(parts.values())
    listed = ", ".join(f"{format_bytes(nbytes)} for {part}" for part, nbytes in parts.items())
    if needed > allowed:
        raise LongstrideError(
            f"too little memory: training needs {listed}, and --mem-fraction-static allows {format_bytes(allowed)} "
            f"of the {format_bytes(free)} free on {kernels.device}; raise it, lower --batch-size or --anchors, "
            "or use --quantization"
        )
    states = _tokens(recipe, prompts) * width * STORED.itemsize
    room = min(states, allowed - needed)
    rest = f" of up to {format_bytes(states)}; the rest are computed again" if room < states else ""
    log.info(
        "memory for training: about %s, and at most %s for the target's states%s", listed, format_bytes(room), rest
    )
    return room


def check_disk(engine: Engine, recipe: Recipe, prompts: list[Tokens], folder: Path) -> None:
    """A save keeps the old checkpoint until the new one is whole."""
    parameters, head = _parameters(engine, recipe), recipe.draft_vocab_size * engine.model.build.hidden_size
    head *= recipe.draft_vocab_size < engine.info.vocab_size
    tokens = 4 * _tokens(recipe, prompts) + 32 * recipe.answers * len(prompts)
    needed = tokens + 2 * 12 * parameters + 2 * (parameters + head) + 2**20
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    held = sum(file.stat().st_size for file in folder.glob("run/*"))
    if needed > (free := shutil.disk_usage(nearest).free + held):
        raise LongstrideError(
            f"too little disk: the run needs {format_bytes(needed)}, and {nearest} has {format_bytes(free)}; "
            "free some, or give another --output"
        )
    log.info(
        "disk: at most %s, for a drafter of %s parameters and its answers", format_bytes(needed), f"{parameters:,}"
    )


def _tokens(recipe: Recipe, prompts: list[Tokens]) -> int:
    return recipe.answers * (sum(map(len, prompts)) + len(prompts) * recipe.max_tokens)


def _parameters(engine: Engine, recipe: Recipe) -> int:
    with torch.device("meta"):
        model = DraftModel(recipe, engine.model.build.hidden_size, engine.info.vocab_size)
    return sum(each.numel() for each in model.parameters())
