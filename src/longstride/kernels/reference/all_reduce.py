"""The end of an all-reduce."""

import torch
from torch import Tensor

from longstride.kernels.ops.all_reduce import AllReduceOps, SumOutput


class ReferenceAllReduceOps(AllReduceOps):
    def new_matrix(self, max_tokens: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full((max_tokens, width), torch.nan, dtype=dtype or self.activation_dtype)

    def finish_all_reduce(self, partials: Tensor, num_tokens: Tensor, out: SumOutput) -> None:
        if not out.is_residual:
            out.tensor.zero_()
        self.sum_ranks(partials, num_tokens, out.tensor)
        if out.next_norm:
            self.rms_norm(out.tensor, out.next_norm.norm, num_tokens, out.next_norm.out)

    def split_num_tokens(self, num_tokens: Tensor, chunk_size: int, num_chunks: int) -> list[Tensor]:
        return [(num_tokens - index * chunk_size).clamp(0, chunk_size) for index in range(num_chunks)]
