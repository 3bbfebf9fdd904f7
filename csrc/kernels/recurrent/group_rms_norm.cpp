// RMSNorm over each of several groups of a token's channels, as at the end of a Mamba-2 layer.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void group_rms_norm(Worker& worker, const Tensor& x, const RMSNorm& norm, const RowCount& num_tokens,
                    const Tensor& out) {
  const Size num_groups = x.num_heads;
  parallel_for(worker, checked_count(worker, num_tokens) * num_groups, [&](Size i) {
    const Size token = i / num_groups;
    const Size group = i % num_groups;
    const float* input = at(x, token, group);
    const float* weight = norm.weight + group * x.width;
    const float inv_rms = inverse_rms(input, x.width, norm.eps);
    fill_row(at(out, token, group), x.width, [&](Size column, Size remaining) {
      return load_partial(input + column, remaining) * inv_rms * load_partial(weight + column, remaining);
    });
  });
}

}  // namespace longstride::ISA
