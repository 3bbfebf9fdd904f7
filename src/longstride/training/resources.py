"""Estimates the most memory and disk that a run takes, and refuses one that does not fit before it writes anything."""

import logging
import math
import shutil
from pathlib import Path

import torch

from longstride.engine.engine import Engine
from longstride.errors import LongstrideError, format_bytes
from longstride.training.batches import BLOCKS_PER_GROUP
from longstride.training.completions import TokenIds
from longstride.training.loss import MIN_CHUNK_ROWS, logits_per_chunk
from longstride.training.model import DraftModel
from longstride.training.recipe import Recipe, TrainingOptions
from longstride.training.target import CACHED_DTYPE, compute_dtype, max_prefill_tokens

log = logging.getLogger("longstride")

DEFAULT_MEM_FRACTION = 0.8  # of free memory

FLOAT32_BYTES = 4
TRAINING_BYTES_PER_PARAMETER = 20  # the weight, its gradient, two moments and a temporary
CHECKPOINT_BYTES_PER_PARAMETER = 12  # the weight and two moments
EXPORT_BYTES_PER_PARAMETER = 2
INDEX_BYTES_PER_COMPLETION = 32
SMALL_FILES_BYTES = 2**20
LOGIT_COPIES = 8  # that the loss holds of one chunk


def plan_hidden_state_cache(
    engine: Engine,
    recipe: Recipe,
    options: TrainingOptions,
    prompts: list[TokenIds],
    free_bytes: int,
    mem_fraction: float,
) -> int:
    """Logs what training needs, and returns the bytes left for caching the target's hidden states.

    `free_bytes` was measured before the target was loaded.
    """
    device = engine.runner.kernels.device
    max_seq_len = max(map(len, prompts)) + recipe.max_tokens
    needs = {
        "the target": _target_bytes(engine, recipe, options, max_seq_len),
        "the drafter and its optimizer": TRAINING_BYTES_PER_PARAMETER * _count_parameters(engine, recipe),
        "a step": _step_bytes(engine, recipe, options, max_seq_len),
    }
    needed_bytes = sum(needs.values())
    allowed_bytes = int(free_bytes * mem_fraction)
    summary = ", ".join(f"{format_bytes(nbytes)} for {part}" for part, nbytes in needs.items())
    if needed_bytes > allowed_bytes:
        raise LongstrideError(
            f"too little memory: training needs {summary}, and --mem-fraction-static allows "
            f"{format_bytes(allowed_bytes)} of the {format_bytes(free_bytes)} free on {device}; "
            "raise it, lower --batch-size or --anchors, or use --quantization"
        )

    all_states_bytes = _max_tokens(recipe, prompts) * _hidden_states_width(engine, recipe) * CACHED_DTYPE.itemsize
    cache_bytes = min(all_states_bytes, allowed_bytes - needed_bytes)
    message = f"memory for training: about {summary}, and at most {format_bytes(cache_bytes)} for hidden states"
    if cache_bytes < all_states_bytes:
        message += f" of up to {format_bytes(all_states_bytes)}; the rest are computed again"
    log.info("%s", message)
    return cache_bytes


def check_disk(engine: Engine, recipe: Recipe, prompts: list[TokenIds], folder: Path) -> None:
    num_parameters = _count_parameters(engine, recipe)
    num_exported = num_parameters
    if recipe.draft_vocab_size < engine.info.vocab_size:  # a copy of the LM head's rows
        num_exported += recipe.draft_vocab_size * engine.model.builder.hidden_size

    needed_bytes = (
        torch.int32.itemsize * _max_tokens(recipe, prompts)
        + INDEX_BYTES_PER_COMPLETION * recipe.answers * len(prompts)
        + 2 * CHECKPOINT_BYTES_PER_PARAMETER * num_parameters  # the old one stays until the new one is whole
        + EXPORT_BYTES_PER_PARAMETER * num_exported
        + SMALL_FILES_BYTES
    )
    existing_folder = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    written_bytes = sum(file.stat().st_size for file in folder.glob("run/*"))
    available_bytes = shutil.disk_usage(existing_folder).free + written_bytes
    if needed_bytes > available_bytes:
        raise LongstrideError(
            f"too little disk: the run needs {format_bytes(needed_bytes)}, and {existing_folder} has "
            f"{format_bytes(available_bytes)}; free some, or give another --output"
        )
    log.info(
        "disk: at most %s, for a drafter of %s parameters and its data",
        format_bytes(needed_bytes),
        f"{num_parameters:,}",
    )


def _target_bytes(engine: Engine, recipe: Recipe, options: TrainingOptions, max_seq_len: int) -> int:
    """Estimates a `FrozenTarget`, without its cache of hidden states."""
    model = engine.model
    kernels = engine.runner.kernels
    hidden_size = model.builder.hidden_size

    # The unpacked embedding and LM head. Unpacking one goes through float32.
    num_tables = 1 if model.lm_head is model.embedding else 2
    bytes_per_entry = FLOAT32_BYTES + num_tables * compute_dtype(kernels.device).itemsize
    table_bytes = bytes_per_entry * model.vocab_size * hidden_size

    spec = model.cache_spec.without_windows()
    kv_cache_bytes = options.batch_size * (max_seq_len * spec.token_bytes(kernels.dtype) + spec.slot_bytes())
    values_per_token = 2 * _hidden_states_width(engine, recipe) + 12 * hidden_size
    prefill_bytes = FLOAT32_BYTES * max_prefill_tokens(kernels, options.batch_size, max_seq_len) * values_per_token
    return engine.weight_bytes + table_bytes + kv_cache_bytes + prefill_bytes


def _step_bytes(engine: Engine, recipe: Recipe, options: TrainingOptions, max_seq_len: int) -> int:
    """Estimates the activations that a step keeps for its backward pass."""
    hidden_size = engine.model.builder.hidden_size
    num_groups = math.ceil(min(options.anchors, recipe.max_tokens) / BLOCKS_PER_GROUP)
    group_tokens = BLOCKS_PER_GROUP * recipe.block_size

    projection_values = group_tokens * (12 * hidden_size + 4 * recipe.intermediate_size)
    attention_values = (group_tokens + max_seq_len) * (group_tokens + hidden_size)
    context_values = 3 * max_seq_len * hidden_size
    layer_bytes = FLOAT32_BYTES * (num_groups * (projection_values + attention_values) + context_values)
    input_bytes = 10 * max_seq_len * _hidden_states_width(engine, recipe)  # in bfloat16, and twice in float32

    num_logits = max(logits_per_chunk(engine.runner.kernels.device), MIN_CHUNK_ROWS * recipe.draft_vocab_size)
    logit_bytes = FLOAT32_BYTES * LOGIT_COPIES * num_logits
    return options.batch_size * (recipe.layers * layer_bytes + input_bytes) + logit_bytes


def _hidden_states_width(engine: Engine, recipe: Recipe) -> int:
    return (len(recipe.taps) + 1) * engine.model.builder.hidden_size


def _max_tokens(recipe: Recipe, prompts: list[TokenIds]) -> int:
    """Returns the most tokens that the dataset can hold."""
    return recipe.answers * (sum(map(len, prompts)) + len(prompts) * recipe.max_tokens)


def _count_parameters(engine: Engine, recipe: Recipe) -> int:
    with torch.device("meta"):
        model = DraftModel(recipe, engine.model.builder.hidden_size, engine.info.vocab_size)
    return sum(parameter.numel() for parameter in model.parameters())
