// Spreads the scores of a few tokens over the whole vocabulary, and gives every other token -inf.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void scatter_logits(Worker& worker, const Tensor& scores, const IndexMatrix& token_ids, const RowCount& num_rows,
                    const Tensor& out) {
  parallel_for(worker, checked_count(worker, num_rows), [&](Size row) {
    float* logits = at(out, row);
    fill_row(logits, out.width, [](Size, Size) { return splat(-INF); });
    for (Size i = 0; i < scores.width; ++i) {
      const Size token_id = at(token_ids, row)[i];
      if (token_id < 0 || token_id >= out.width) return worker.fail("a token id is outside the logits");
      logits[token_id] = at(scores, row)[i];
    }
  });
}

}  // namespace longstride::ISA
