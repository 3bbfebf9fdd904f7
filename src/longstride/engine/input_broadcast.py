"""Has every TP worker do on its device what rank 0 does on its own.

Rank 0 sends one command for each launch. A command is int32 words: any number of uploads, and then one operation.

    upload:     table index, offset, count, that many values
    operation:  its number, two arguments

An operation that takes an attachment is followed by one more command, which is that object in MessagePack.
A command that begins with `MESSAGE_TAG` is a message for the rank's `Transfers` instead.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from msgspec import msgpack
from numpy.typing import NDArray
from torch import Tensor

from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.parallel.ranks import RankCoordinator

HEADER_WORDS = 3  # of an upload, and of an operation
MESSAGE_TAG = np.int32(-1).tobytes()


class Operation(IntEnum):
    """What a rank can be told to launch."""

    REPLAY = 0  # a captured step's number
    RESTORE_STATE = 1  # a slot and a snapshot
    SAVE_STATE = 2  # a slot and a snapshot
    RESTORE_WINDOWS = 3  # a snapshot, and the number of pages in its prefix
    SAVE_WINDOWS = 4  # the same
    LOAD_ADAPTER = 5  # a LoRA index; the adapter is its attachment
    UPDATE_WEIGHTS = 6  # the command is its attachment


Handler = Callable[[int, int], None]
Attachment = TypeVar("Attachment")


class Table(NamedTuple):
    """A tensor that the host writes, under the index by which every rank knows it."""

    table_index: int
    tensor: Tensor
    words: Tensor  # the same memory as flat int32
    row_words: int


class InputBroadcast:
    """Uploads inputs and launches operations, here and on the TP workers. With one rank it sends nothing."""

    def __init__(self, kernels: Kernels, ranks: RankCoordinator, handlers: Mapping[Operation, Handler]) -> None:
        self._kernels = kernels
        self._ranks = ranks
        self._handlers = dict(handlers)
        self._has_workers = ranks.parallel.tp_size > 1
        self._tables: list[Table] = []
        self._command: list[NDArray[np.int32]] = []  # the uploads that are not sent yet
        self._is_launching = False  # it stays set if a launch is cut short, which only some ranks may then have made

    def register(self, tensor: Tensor) -> Table:
        """Takes a contiguous tensor of 32-bit values. All ranks run the same code to register the same tables."""
        words = tensor.view(torch.int32).view(-1)
        table = Table(len(self._tables), tensor, words, tensor.shape[-1])
        self._tables.append(table)
        return table

    def register_with_attachment(
        self, operation: Operation, attachment_type: type[Attachment], handler: Callable[[int, Attachment], None]
    ) -> None:
        """Says how a TP worker repeats `launch_with_attachment`."""
        ranks = self._ranks

        def receive_and_handle(argument: int, _unused: int) -> None:
            handler(argument, msgpack.decode(ranks.receive_command(), type=attachment_type))

        self._handlers[operation] = receive_and_handle

    def upload(self, table: Table, values: NDArray[np.int32]) -> None:
        """Replaces a whole table with values of its shape."""
        self._kernels.upload(table.tensor, values)
        if self._has_workers:
            self._queue_upload(table, 0, values.ravel())

    def upload_row(self, table: Table, row: int, values: NDArray[np.int32], column: int = 0) -> None:
        """Writes a flat run of values, from a place in a row onward."""
        offset = row * table.row_words + column
        self._kernels.upload(table.words[offset : offset + len(values)], values)
        if self._has_workers:
            self._queue_upload(table, offset, values)

    def copy_rows(self, table: Table, row: int, values: Tensor) -> None:
        """Writes rows that are on this device into a float32 table. Only for the workers do they leave a GPU."""
        if values.is_cpu or self._has_workers:  # on a CPU, torch's copy would leave its threads spinning
            self.upload_row(table, row, values.float().cpu().numpy().view(np.int32).ravel())
        else:
            table.tensor[row : row + len(values)] = values

    def launch(self, operation: Operation, first: int, second: int = 0) -> None:
        handler = self._handlers[operation]
        if not self._has_workers:
            handler(first, second)
            return

        self._send_operation(operation, first, second)
        handler(first, second)
        self._is_launching = False

    def launch_with_attachment(
        self, operation: Operation, argument: int, attachment: Attachment, handler: Callable[[int, Attachment], None]
    ) -> None:
        """Launches an operation whose data is no table, because each rank takes another part of it."""
        if self._has_workers:
            self._send_operation(operation, argument, 0)
            self._ranks.send_command(msgpack.encode(attachment))
        handler(argument, attachment)
        self._is_launching = False

    def _send_operation(self, operation: Operation, first: int, second: int) -> None:
        if self._is_launching:
            raise LongstrideError("an exception left the ranks at different points of a step")
        self._is_launching = True
        self._command.append(np.array([operation, first, second], np.int32))
        self._ranks.send_command(b"".join(part.tobytes() for part in self._command))
        self._command.clear()

    def send_message(self, message: bytes) -> None:
        """The workers get it in order with the launches."""
        self._ranks.send_command(MESSAGE_TAG + message)

    def run_commands(self, on_message: Callable[[bytes], None] | None = None) -> NoReturn:
        """A TP worker's loop."""
        while True:
            command = self._ranks.receive_command()
            if on_message and command.startswith(MESSAGE_TAG):
                on_message(bytes(command.removeprefix(MESSAGE_TAG)))
                continue

            words = np.frombuffer(command, np.int32)
            while len(words) > HEADER_WORDS:
                index, offset, count = words[:HEADER_WORDS].tolist()
                target = self._tables[index].words[offset : offset + count]
                self._kernels.upload(target, words[HEADER_WORDS : HEADER_WORDS + count])
                words = words[HEADER_WORDS + count :]

            operation, first, second = words.tolist()
            self._handlers[operation](first, second)

    def _queue_upload(self, table: Table, offset: int, values: NDArray[np.int32]) -> None:
        self._command.append(np.array([table.table_index, offset, len(values)], np.int32))
        self._command.append(values)
