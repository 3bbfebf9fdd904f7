"""Blocks at many anchors of several answers. The host works out every index, so a step never waits for one."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from longstride.training.answers import Answer
from longstride.training.target import Target

Integers = NDArray[np.int64]


class Item(NamedTuple):
    answer: Answer
    anchors: Integers


class Batch(NamedTuple):
    """A *draft* is a place in a block that has a true token: blocks near an answer's end have fewer."""

    states: Tensor  # [items, positions, (taps + 1) * hidden]
    anchors: Tensor  # [items, anchors]: their positions; padding is 0
    anchor_tokens: Tensor

    # One for each draft, by item, anchor and place.
    rows: Tensor  # its index among all items' [anchors, drafts]
    places: Tensor
    sources: Tensor  # the index, among all items' positions, of the state from which the target chose the true token
    previous: Tensor  # the true token before it
    labels: Tensor


def training_items(answers: Sequence[Answer], numbers: range, anchors: int, seed: int) -> list[Item]:
    """Each of a run's visits has a number, which alone decides its answer and anchors, whoever makes it."""
    items = []
    for number in numbers:
        epoch, place = divmod(number, len(answers))
        answer = answers[_order(seed, epoch, len(answers))[place]]
        chosen = np.random.default_rng([seed, 1, number]).permutation(len(answer.anchors))[:anchors]
        items.append(Item(answer, answer.prompt_length + chosen))
    return items


def every_anchor(answers: Sequence[Answer], anchors: int) -> Iterator[Item]:
    for answer in answers:
        for start in range(0, len(answer.anchors), anchors):
            yield Item(answer, np.array(answer.anchors[start : start + anchors]))


def collate(items: Sequence[Item], target: Target, drafts: int) -> Batch:
    tokens = _padded([item.answer.tokens for item in items])
    anchors = _padded([item.anchors for item in items])
    last = np.array([len(item.answer.tokens) - 1 for item in items])
    before = anchors[..., None] + np.arange(drafts)
    known = (anchors[..., None] > 0) & (before < last[:, None, None])
    (owners, _, places), before = np.nonzero(known), before[known]
    indices = (
        anchors,
        np.take_along_axis(tokens, anchors, axis=1),
        np.flatnonzero(known),
        places,
        owners * last.max() + before,
        tokens[owners, before],
        tokens[owners, before + 1],
    )
    states = pad_sequence(target.states([item.answer for item in items]), batch_first=True)
    return Batch(states, *(_send(each, target.device) for each in indices))


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Integers:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


def _padded(rows: Sequence[NDArray[Any]]) -> Integers:
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for into, row in zip(padded, rows, strict=True):
        into[: len(row)] = row
    return padded


def _send(values: Integers, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
