// RMSNorm by itself (Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019). Most norms are fused into the
// GEMM that follows them instead.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void rms_norm(Worker& worker, const Tensor& x, const RMSNorm& norm, const RowCount& num_tokens, const Tensor& out) {
  parallel_for(worker, checked_count(worker, num_tokens), [&](Size token) {
    const float* input = at(x, token);
    const float inv_rms = inverse_rms(input, x.width, norm.eps);
    fill_row(at(out, token), out.width, [&](Size column, Size remaining) {
      return load_partial(input + column, remaining) * inv_rms * load_partial(norm.weight + column, remaining);
    });
  });
}

void add_rms_norm(Worker& worker, const Tensor& x, const RMSNorm& norm, const float* scale, const RowCount& num_tokens,
                  const Tensor& residual) {
  const float factor = scale ? *scale : 1;
  parallel_for(worker, checked_count(worker, num_tokens), [&](Size token) {
    const float* input = at(x, token);
    float* sums = at(residual, token);
    const float inv_rms = inverse_rms(input, x.width, norm.eps);
    fill_row(sums, residual.width, [&](Size column, Size remaining) {
      const VecF weight = load_partial(norm.weight + column, remaining);
      const VecF normalized = load_partial(input + column, remaining) * inv_rms * weight;
      return (load_partial(sums + column, remaining) + normalized) * factor;
    });
  });
}

}  // namespace longstride::ISA
