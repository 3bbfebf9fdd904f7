"""Has every rank do on its device what rank 0 does on its own."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.parallel.ranks import Ranks

Action = Callable[[int, int], None]


class InputBroadcast:
    """All ranks list the same tables and actions. An order is some uploads, and then one action.

    In int32 words, an upload is a table's index, an offset, a count and the values. An action is its index and its two
    arguments.
    """

    def __init__(self, kernels: Kernels, ranks: Ranks, actions: Sequence[Action]) -> None:
        self._kernels, self._ranks, self._actions = kernels, ranks, list(actions)
        self._tables: list[Tensor] = []
        self._indices: dict[int, int] = {}
        self._order: list[NDArray[np.int32]] | None = [] if ranks.parallel.tp_size > 1 else None
        self._acting = False  # it stays set if an action is cut short, which only some ranks may then have done

    def add(self, *tables: Tensor) -> None:
        """Dense tensors that each fill their storage."""
        for table in tables:
            self._indices[table.data_ptr()] = len(self._tables)
            self._tables.append(table.view(torch.int32).flatten())

    def upload(self, target: Tensor, values: NDArray[np.int32]) -> None:
        self._kernels.upload(target, values)
        if self._order is not None:
            place = (self._indices[target.untyped_storage().data_ptr()], target.storage_offset(), target.numel())
            self._order += [np.array(place, np.int32), values.ravel()]

    def act(self, action: Action, first: int, second: int = 0) -> None:
        if self._order is None:
            return action(first, second)
        if self._acting:
            raise LongstrideError("an exception left the ranks at different points of a step")
        self._acting = True
        self._order.append(np.array([self._actions.index(action), first, second], np.int32))
        self._ranks.send_command(b"".join(part.tobytes() for part in self._order))
        self._order.clear()
        action(first, second)
        self._acting = False

    def follow(self) -> NoReturn:
        while True:
            words = np.frombuffer(self._ranks.receive_command(), np.int32)
            while len(words) > 3:
                index, offset, count = words[:3].tolist()
                self._kernels.upload(self._tables[index][offset : offset + count], words[3 : 3 + count])
                words = words[3 + count :]
            index, first, second = words.tolist()
            self._actions[index](first, second)
