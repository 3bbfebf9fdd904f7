"""The training data: the target's completions of the prompts. Only tokens are stored."""

from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from longstride.training.run_folder import RunFolder

TokenIds = NDArray[np.int32]

_FILE_PREFIX = "run/answers-"  # followed by the file's number


class Completion(NamedTuple):
    """A prompt and the tokens that the target generated after it."""

    id: int  # (which completion of its prompt it is) * (the number of prompts) + (the prompt's index)
    is_held_out: bool
    prompt_len: int
    token_ids: TokenIds  # the prompt's too

    @property
    def anchors(self) -> range:
        """The positions at which a block can start: those of the generated tokens that another follows."""
        return range(self.prompt_len, len(self.token_ids) - 1)

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.prompt_len


@dataclass
class Dataset:
    """All completions so far. Each save writes the new ones to a file of their own."""

    completions: list[Completion] = field(default_factory=list)
    saved_at: float = 0  # on the run's clock
    num_saved: int = 0
    last_file_number: int = 0

    @classmethod
    def read(cls, folder: RunFolder) -> "Dataset":
        dataset = cls()
        for name in folder.glob(f"{_FILE_PREFIX}*.safetensors"):
            dataset.completions += _read_completions(folder, name)
            dataset.saved_at = folder.read_notes(name)["seconds"]
            dataset.last_file_number = int(PurePath(name).stem.partition("-")[2])
        dataset.num_saved = len(dataset.completions)
        return dataset

    @property
    def is_trainable(self) -> bool:
        return bool(self.train_split() and self.held_out_split())

    @property
    def has_unsaved(self) -> bool:
        return len(self.completions) > self.num_saved

    def train_split(self) -> list[Completion]:
        return [completion for completion in self._usable() if not completion.is_held_out]

    def held_out_split(self) -> list[Completion]:
        return [completion for completion in self._usable() if completion.is_held_out]

    def save(self, folder: RunFolder, now: float) -> None:
        unsaved = self.completions[self.num_saved :]
        index = [(each.id, each.is_held_out, each.prompt_len, len(each.token_ids)) for each in unsaved]
        token_ids = np.concatenate([completion.token_ids for completion in unsaved])
        tensors = {"index": torch.tensor(index), "tokens": torch.from_numpy(token_ids)}

        self.last_file_number += 1
        folder.write_tensors(f"{_FILE_PREFIX}{self.last_file_number:06}.safetensors", tensors, {"seconds": now})
        self.num_saved = len(self.completions)
        self.saved_at = now

    def _usable(self) -> list[Completion]:
        """Returns those that have an anchor, in an order that does not depend on when they finished."""
        usable = [completion for completion in self.completions if completion.anchors]
        return sorted(usable, key=attrgetter("id"))


def _read_completions(folder: RunFolder, name: str) -> list[Completion]:
    tensors = folder.read_tensors(name)
    token_ids = tensors["tokens"].numpy()
    completions = []
    start = 0
    for completion_id, is_held_out, prompt_len, length in tensors["index"].tolist():
        completions.append(Completion(completion_id, bool(is_held_out), prompt_len, token_ids[start : start + length]))
        start += length
    return completions
