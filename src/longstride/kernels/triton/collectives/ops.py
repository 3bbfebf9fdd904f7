"""The collective ops of the Triton back end."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.communicator import Communicator
from longstride.kernels.ops.all_reduce import PeerMemoryOps, SumOutput
from longstride.kernels.ops.branch import Branch
from longstride.kernels.peer_memory import PeerMemory
from longstride.kernels.triton.base import TritonBase
from longstride.kernels.triton.collectives.merge_attention import merge_attention_states
from longstride.kernels.triton.collectives.peer_all_reduce import peer_all_reduce
from longstride.kernels.triton.collectives.peer_exchange import fits_peer_exchange, peer_exchange
from longstride.kernels.triton.collectives.sum_ranks import sum_ranks
from longstride.kernels.triton.metadata import metadata_barrier_kernel
from longstride.kernels.triton.primitives import pdl_begin
from longstride.kernels.triton.tensors import empty_aligned


class TritonCollectiveOps(TritonBase, PeerMemoryOps):
    """Implements the ops that exchange and combine what several ranks computed."""

    def all_gather(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        return self._exchange(tensors, group, num_tokens)

    def all_to_all(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        return self._exchange(tensors, group, num_tokens)

    def _exchange(self, tensors: Sequence[Tensor], group: Communicator, num_tokens: Tensor) -> list[Tensor]:
        if group.peer_memory and fits_peer_exchange(tensors):
            return peer_exchange(self.gpu, tensors, group.peer_memory, num_tokens)
        return group.exchange(tensors)

    def sum_ranks(
        self,
        partials: Tensor,
        num_tokens: Tensor,
        residual: Tensor | None = None,
        out_dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        max_tokens, _, width = partials.shape
        out = empty_aligned(max_tokens, width, out_dtype, partials.device) if residual is None else residual
        sum_ranks(self.gpu, partials, num_tokens, SumOutput(out, is_residual=residual is not None))
        return out

    def merge_attention_states(
        self, partials: Tensor, lse: Tensor, num_tokens: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        return merge_attention_states(self.gpu, partials, lse, num_tokens, gate, self.dtype)

    def new_matrix(self, max_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return empty_aligned(max_tokens, width, dtype or self.dtype, self.device)

    def finish_all_reduce(self, partials: Tensor, num_tokens: Tensor, out: SumOutput) -> None:
        sum_ranks(self.gpu, partials, num_tokens, out)

    def split_num_tokens(self, num_tokens: Tensor, chunk_size: int, num_chunks: int) -> list[Tensor]:
        counts = empty_aligned(num_chunks, 1, torch.int32, self.device)
        self.gpu.launch(
            split_num_tokens_kernel, (num_chunks,), num_tokens, chunk_size, counts, counts.stride(0), num_warps=1
        )
        self.gpu.launch(metadata_barrier_kernel, (1,))  # some kernels read `num_tokens` before they wait
        return list(counts)

    @property
    def can_fork_exchange(self) -> bool:
        return self.gpu.capability > 0  # only NVIDIA's graphs have branches

    def fork_exchange(self, run: Callable[[], Tensor]) -> Branch[Tensor]:
        side_streams = self.recording_side_streams()
        return side_streams.fork(run) if side_streams else super().fork_exchange(run)

    def peer_all_reduce(
        self, partial: Tensor, peers: PeerMemory, num_tokens: Tensor, out: SumOutput, *, is_two_shot: bool
    ) -> None:
        peer_all_reduce(self.gpu, partial, self.partial_dtype, peers, num_tokens, out, is_two_shot=is_two_shot)


@triton.jit(do_not_specialize=["chunk_size"])
def split_num_tokens_kernel(num_tokens_ptr, chunk_size, counts_ptr, counts_stride):
    pdl_begin()
    num_remaining = tl.load(num_tokens_ptr) - tl.program_id(0) * chunk_size
    tl.store(counts_ptr + tl.program_id(0) * counts_stride, tl.minimum(tl.maximum(num_remaining, 0), chunk_size))
