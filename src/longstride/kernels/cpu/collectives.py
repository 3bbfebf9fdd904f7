"""Collectives between CPU ranks (csrc/kernels/collectives).

Ranks on one host exchange through shared memory, inside the native program. Otherwise the program is cut, and the
`Communicator` is called from Python.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from longstride.kernels.communicator import SHARED_BUFFER_LINE, Communicator
from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import require
from longstride.kernels.cpu.recording import NO_TENSOR, Recording

MAX_TENSORS = 3  # in one collective
_NO_TRANSFER = _native.Transfer(send=NO_TENSOR, recv=NO_TENSOR)


class CpuCollectiveOps(CpuBase):
    def all_gather(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        return self._exchange(tensors, group, num_tokens, receiver_dims=())

    def all_to_all(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        return self._exchange(tensors, group, num_tokens, receiver_dims=(group.size,))

    def sum_ranks(
        self,
        partials: Tensor,
        num_tokens: Tensor,
        residual: Tensor | None = None,
        out_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        max_tokens, num_ranks, width = partials.shape
        require(num_ranks > 0, "at least one rank")
        require(out_dtype == torch.float32, "a float32 sum")
        with self._record() as rec:
            out = rec.new_output(max_tokens, width) if residual is None else residual
            rec.program.sum_ranks(
                partials=rec.tensor(partials, max_tokens, num_ranks, width),
                num_tokens=rec.row_count(num_tokens, max_tokens),
                accumulate=residual is not None,
                out=rec.tensor(out, max_tokens, width),
            )
        return out

    def _exchange(
        self,
        tensors: Sequence[Tensor],
        group: Communicator,
        num_tokens: Tensor,
        receiver_dims: tuple[int, ...],
    ) -> list[Tensor]:
        """Exchanges tensors of [tokens, *receiver_dims, width]. Any 32-bit type travels as float32."""
        require(0 < len(tensors) <= MAX_TENSORS, f"one to {MAX_TENSORS} tensors to exchange")
        max_tokens = len(tensors[0])
        dtype = tensors[0].dtype
        has_one_dtype = all(tensor.dtype == dtype for tensor in tensors)
        require(has_one_dtype and dtype.itemsize == 4, "one 32-bit type to exchange")

        with self._record() as rec:
            outputs = []
            transfers = [_NO_TRANSFER] * MAX_TENSORS
            for index, tensor in enumerate(tensors):
                width = tensor.shape[-1]
                out = rec.new_output(max_tokens, group.size, width)
                send = rec.tensor(tensor.view(torch.float32), max_tokens, *receiver_dims, width)
                transfers[index] = _native.Transfer(send=send, recv=rec.output(out))
                outputs.append(out.view(dtype))

            if group.shared_buffer is None:
                _record_python_exchange(rec, group, tensors, outputs, num_tokens)
            else:
                rec.program.shm_exchange(
                    first=transfers[0],
                    second=transfers[1],
                    third=transfers[2],
                    buffer=_convert_shared_buffer(rec, group, group.shared_buffer),
                    num_tokens=rec.row_count(num_tokens, max_tokens),
                )
        return outputs


def _convert_shared_buffer(rec: Recording, group: Communicator, buffer: Tensor) -> _native.SharedBuffer:
    require(0 <= group.rank < group.size, "a rank below the group's size")
    num_bytes = len(buffer)
    num_header_lines = 1 + group.size
    num_messages = group.size**2
    require(num_bytes >= SHARED_BUFFER_LINE * (num_header_lines + num_messages), "a larger shared buffer")

    return _native.SharedBuffer(
        data=rec.address(buffer, torch.uint8, num_bytes),
        num_bytes=num_bytes,
        line_bytes=SHARED_BUFFER_LINE,
        rank=group.rank,
        num_ranks=group.size,
    )


def _record_python_exchange(
    rec: Recording,
    group: Communicator,
    tensors: Sequence[Tensor],
    outputs: Sequence[Tensor],
    num_tokens: Tensor,
) -> None:
    send_buffers = [rec.weak_alias(tensor) for tensor in tensors]
    recv_buffers = [rec.weak_alias(out) for out in outputs]
    count = rec.weak_alias(num_tokens)

    def exchange() -> None:
        num_rows = int(count)
        if num_rows == 0:
            return
        received = group.exchange([buffer[:num_rows] for buffer in send_buffers])
        for buffer, rows in zip(recv_buffers, received, strict=True):
            buffer[:num_rows] = rows

    rec.add_callback(exchange)
