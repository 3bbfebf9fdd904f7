"""Batches of blocks at many anchors of several completions. The host computes every index, so no step waits for one."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.training.completions import Completion
from longstride.training.recipe import Recipe
from longstride.training.target import FrozenTarget

Indices = NDArray[np.int64]

# Blocks attend in groups of this many, all of one completion. With all of a completion's blocks in one attention call,
# most of the work would go to each other's keys, which they may not see.
BLOCKS_PER_GROUP = 16
KEY_TILE = 16  # fused attention kernels want whole tiles of keys

_ORDER_STREAM = 0  # these keep a seed's two random streams apart
_ANCHOR_STREAM = 1


class Example(NamedTuple):
    """A completion, and the positions at which its blocks start."""

    completion: Completion
    anchors: Indices


class Batch(NamedTuple):
    """The completions' tokens lie end to end, and form the *context*. The blocks' tokens follow, group by group."""

    hidden_states: Tensor  # the target's: [context tokens, (layers + 1) * hidden_size]
    positions: Tensor  # of each context token and then of each block token, within its completion
    anchors: Tensor  # [groups, BLOCKS_PER_GROUP]: their positions; padding is 0
    anchor_token_ids: Tensor
    key_indices: Tensor  # [groups, keys]: into `positions`, for a group's own tokens and then for its context

    # One entry for each draft token that has a label, by example, anchor and position. Blocks near the end have fewer.
    draft_indices: Tensor  # its flat index in [groups, BLOCKS_PER_GROUP, num_drafts]
    draft_positions: Tensor  # within its block, from 0
    context_indices: Tensor  # the context token from whose hidden state the target chose the label
    previous_ids: Tensor  # the true token before it
    labels: Tensor


def training_examples(completions: Sequence[Completion], visits: range, max_anchors: int, seed: int) -> list[Example]:
    """Returns an example for each visit. A visit's number alone decides it, whichever process asks, and whenever."""
    examples = []
    for visit in visits:
        epoch, index = divmod(visit, len(completions))
        completion = completions[_epoch_order(seed, epoch, len(completions))[index]]
        rng = np.random.default_rng([seed, _ANCHOR_STREAM, visit])
        offsets = rng.permutation(len(completion.anchors))[:max_anchors]
        examples.append(Example(completion, completion.prompt_len + offsets))
    return examples


def evaluation_examples(completions: Sequence[Completion], max_anchors: int) -> list[Example]:
    """Returns examples that cover every anchor, in order."""
    examples = []
    for completion in completions:
        for start in range(0, len(completion.anchors), max_anchors):
            examples.append(Example(completion, np.array(completion.anchors[start : start + max_anchors])))
    return examples


def batched(examples: Sequence[Example], batch_size: int, target: FrozenTarget, recipe: Recipe) -> Iterator[Batch]:
    for start in range(0, len(examples), batch_size):
        yield collate(examples[start : start + batch_size], target, recipe)


def collate(examples: Sequence[Example], target: FrozenTarget, recipe: Recipe) -> Batch:
    completions = [example.completion for example in examples]
    context_ids = np.concatenate([completion.token_ids[:-1] for completion in completions], dtype=np.int64)
    next_ids = np.concatenate([completion.token_ids[1:] for completion in completions], dtype=np.int64)
    context_lens = np.array([len(completion.token_ids) - 1 for completion in completions])

    # Each group's anchors, and where its completion lies in the context.
    anchors_by_example = [_split_into_groups(example.anchors) for example in examples]
    group_counts = [len(groups) for groups in anchors_by_example]
    anchors = np.concatenate(anchors_by_example)
    ends = context_lens.cumsum().repeat(group_counts)[:, None]
    starts = ends - context_lens.repeat(group_counts)[:, None]

    # The draft tokens that have labels.
    context_indices = (starts + anchors)[..., None] + np.arange(recipe.drafts)
    has_label = (anchors[..., None] > 0) & (context_indices < ends[..., None])
    draft_indices = np.flatnonzero(has_label)
    context_indices = context_indices[has_label]

    # Each group's keys. Context keys past its own completion are padding, which the attention mask hides.
    block_positions = anchors[..., None] + np.arange(recipe.block_size)
    block_keys = len(context_ids) + np.arange(block_positions.size).reshape(len(anchors), -1)
    num_context_keys = math.ceil(anchors.max() / KEY_TILE) * KEY_TILE
    context_keys = (starts + np.arange(num_context_keys)) % len(context_ids)
    context_positions = [np.arange(length) for length in context_lens]

    def upload(values: Indices) -> Tensor:
        return _to_device(values, target.device)

    return Batch(
        hidden_states=torch.cat(target.hidden_states(completions)),
        positions=upload(np.concatenate([*context_positions, block_positions.ravel()])),
        anchors=upload(anchors),
        anchor_token_ids=upload(context_ids[starts + anchors]),
        key_indices=upload(np.concatenate([block_keys, context_keys], axis=1)),
        draft_indices=upload(draft_indices),
        draft_positions=upload(draft_indices % recipe.drafts),
        context_indices=upload(context_indices),
        previous_ids=upload(context_ids[context_indices]),
        labels=upload(next_ids[context_indices]),
    )


def _split_into_groups(anchors: Indices) -> Indices:
    """Returns [groups, BLOCKS_PER_GROUP] anchors, padded with 0."""
    padded = np.zeros(math.ceil(len(anchors) / BLOCKS_PER_GROUP) * BLOCKS_PER_GROUP, np.int64)
    padded[: len(anchors)] = anchors
    return padded.reshape(-1, BLOCKS_PER_GROUP)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, num_completions: int) -> Indices:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(num_completions)


def _to_device(values: Indices, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
