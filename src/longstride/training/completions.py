"""The training data: the target's completions of the prompts. Only tokens are stored, and they are encrypted."""

from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from longstride.training.encryption import apply_keystream, new_nonce
from longstride.training.run_folder import RunFolder

TokenIds = NDArray[np.int32]

_FILE_PREFIX = "run/answers-"  # followed by the file's number
_FILE_PATTERN = f"{_FILE_PREFIX}*.safetensors"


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

    key: bytes = field(repr=False)  # from `encryption.derive_key`
    completions: list[Completion] = field(default_factory=list)
    saved_at: float = 0  # on the run's clock
    num_saved: int = 0
    last_file_number: int = 0

    @classmethod
    def read(cls, folder: RunFolder, key: bytes) -> "Dataset":
        dataset = cls(key)
        for name in folder.glob(_FILE_PATTERN):
            dataset.completions += _read_completions(folder, name, key)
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
        self.last_file_number += 1
        name = f"{_FILE_PREFIX}{self.last_file_number:06}.safetensors"
        _write_completions(folder, name, self.key, self.completions[self.num_saved :], {"seconds": now})
        self.num_saved = len(self.completions)
        self.saved_at = now

    def _usable(self) -> list[Completion]:
        """Returns those that have an anchor, in an order that does not depend on when they finished."""
        usable = [completion for completion in self.completions if completion.anchors]
        return sorted(usable, key=attrgetter("id"))


def encrypt_plain_files(folder: RunFolder, key: bytes) -> None:
    """Rewrites the files of format version 1, which have no nonce and hold their tokens in the clear."""
    for name in folder.glob(_FILE_PATTERN):
        notes = folder.read_notes(name)
        if "nonce" not in notes:
            _write_completions(folder, name, key, _read_completions(folder, name, key), notes)


def _write_completions(
    folder: RunFolder, name: str, key: bytes, completions: list[Completion], notes: dict[str, Any]
) -> None:
    index = [(each.id, each.is_held_out, each.prompt_len, len(each.token_ids)) for each in completions]
    token_ids = np.concatenate([completion.token_ids for completion in completions])
    nonce = new_nonce()
    encrypted = apply_keystream(token_ids, key, nonce)
    tensors = {"index": torch.tensor(index), "tokens": torch.from_numpy(encrypted)}
    folder.write_tensors(name, tensors, notes | {"nonce": nonce.hex()})


def _read_completions(folder: RunFolder, name: str, key: bytes) -> list[Completion]:
    tensors = folder.read_tensors(name)
    token_ids = tensors["tokens"].numpy()
    nonce = folder.read_notes(name).get("nonce")
    if nonce is not None:
        token_ids = apply_keystream(token_ids, key, bytes.fromhex(nonce))

    completions = []
    start = 0
    for completion_id, is_held_out, prompt_len, length in tensors["index"].tolist():
        completions.append(Completion(completion_id, bool(is_held_out), prompt_len, token_ids[start : start + length]))
        start += length
    return completions
