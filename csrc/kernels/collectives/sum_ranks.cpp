// The reduction of an all-reduce. It adds the ranks' partial results in the order of the ranks, so every rank gets the
// same bits.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void sum_ranks(Worker& worker, const Tensor& partials, const RowCount& num_tokens, bool accumulate, const Tensor& out) {
  const Size num_ranks = partials.num_heads;
  parallel_for(worker, checked_count(worker, num_tokens), [&](Size token) {
    float* to = at(out, token);
    fill_row(to, out.width, [&](Size column, Size remaining) {
      VecF sum = load_partial(at(partials, token, 0) + column, remaining);
      for (Size rank = 1; rank < num_ranks; ++rank) sum += load_partial(at(partials, token, rank) + column, remaining);
      return accumulate ? load_partial(to + column, remaining) + sum : sum;
    });
  });
}

}  // namespace longstride::ISA
