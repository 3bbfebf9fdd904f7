// Merges the ranks' partial attention under decode context parallelism, in the order of the ranks.
//
// The result is the mean of the partial results, each weighted by the exponential of its log-sum-exp (LSE).
#include "kernels/common/kernel.h"

namespace longstride::ISA {

// `partials` is [tokens, ranks, heads * head_dim], and `lse` is [tokens, ranks, heads].
void merge_attention_states(Worker& worker, const Tensor& partials, const Tensor& lse, const Tensor& gate,
                            const RowCount& num_tokens, const Tensor& out) {
  const Size num_ranks = partials.num_heads;
  const Size head_dim = out.width;
  parallel_for(worker, checked_count(worker, num_tokens) * out.num_heads, [&](Size task) {
    const Size token = task / out.num_heads;
    const Size head = task % out.num_heads;
    const auto lse_of = [&](Size rank) { return at(lse, token, rank)[head]; };

    VecF max_lse = splat(-INF);
    for (Size rank = 0; rank < num_ranks; ++rank) max_lse = max(max_lse, splat(lse_of(rank)));

    VecF total_weight{};
    VecF sums[MAX_ATTENTION_HEAD_DIM / LANES];
    for (Size d = 0; d < head_dim; d += LANES) sums[d / LANES] = VecF{};
    for (Size rank = 0; rank < num_ranks; ++rank) {
      if (lse_of(rank) == -INF) continue;  // the rank had no key, and its partial result is undefined
      const VecF weight = exp(lse_of(rank) - max_lse);
      const float* partial = at(partials, token, rank) + head * head_dim;
      for (Size d = 0; d < head_dim; d += LANES) sums[d / LANES] = fma(weight, load(partial + d), sums[d / LANES]);
      total_weight += weight;
    }

    const VecF inverse_weight = 1.f / total_weight;
    for (Size d = 0; d < head_dim; d += LANES) {
      VecF result = sums[d / LANES] * inverse_weight;
      if (gate.data) result *= sigmoid(load(at(gate, token, head) + d));
      store(at(out, token, head) + d, result);
    }
  });
}

}  // namespace longstride::ISA
