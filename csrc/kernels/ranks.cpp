// Combines what the ranks have each computed, in the order of the ranks.
#include "kernels/kernels.h"

namespace longstride::ISA {

void sum_ranks(Worker& worker, const Tensor& parts, const Live& live, bool add, const Tensor& out) {
  for_live(worker, live, [&](Size row) {
    float* to = at(out, row);
    fill_row(to, out.size, [&](Size c, Size left) {
      F sum = load_some(at(parts, row) + c, left);
      for (Size rank = 1; rank < parts.heads; ++rank) sum += load_some(at(parts, row, rank) + c, left);
      return add ? load_some(to + c, left) + sum : sum;
    });
  });
}

// A rank's heads lie side by side in `parts`.
void merge_attention_states(Worker& worker, const Tensor& parts, const Tensor& lse, const Tensor& gate,
                            const Live& live, const Tensor& out) {
  for_share(worker, rows_of(worker, live) * out.heads, [&](Size task) {
    const Size token = task / out.heads, head = task % out.heads;
    const auto log_sum = [&](Size rank) { return at(lse, token, rank)[head]; };
    F peak = splat(-INF), total{}, sums[MAX_HEAD / LANES];
    for (Size rank = 0; rank < parts.heads; ++rank) peak = max(peak, splat(log_sum(rank)));
    for (Size d = 0; d < out.size; d += LANES) sums[d / LANES] = F{};
    for (Size rank = 0; rank < parts.heads; ++rank) {
      if (log_sum(rank) == -INF) continue;
      const F weight = exp(log_sum(rank) - peak);
      const float* part = at(parts, token, rank) + head * out.size;
      for (Size d = 0; d < out.size; d += LANES) sums[d / LANES] = fma(weight, load(part + d), sums[d / LANES]);
      total += weight;
    }
    const F inverse = 1.f / total;
    for (Size d = 0; d < out.size; d += LANES) {
      const F result = sums[d / LANES] * inverse;
      store(at(out, token, head) + d, gate.data ? result * sigmoid(load(at(gate, token, head) + d)) : result);
    }
  });
}

}  // namespace longstride::ISA
