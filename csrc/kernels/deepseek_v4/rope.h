// DeepSeek's interleaved RoPE. With F frequencies, it rotates the adjacent pairs of a head's last 2 F numbers.
#pragma once

#include "kernels/common/kernel.h"

namespace longstride::ISA {

enum class Rotation { FORWARD = 1, INVERSE = -1 };

// Rotates the pairs before `head_end`, whose elements are `stride` apart. An element may be a vector of several heads.
template <class Element>
INLINE void rope_interleaved(Element* head_end, const float* cos, const float* sin, Size num_freqs,
                             Rotation rotation = Rotation::FORWARD, Size stride = 1) {
  const float sign = int(rotation);
  for (Size i = 0; i < num_freqs; ++i) {
    Element* pair = head_end + 2 * (i - num_freqs) * stride;
    const Element even = pair[0];
    const Element odd = pair[stride];
    pair[0] = even * cos[i] - odd * (sign * sin[i]);
    pair[stride] = odd * cos[i] + even * (sign * sin[i]);
  }
}

inline void rms_norm_rope_head(const float* x, Size head_dim, const RMSNorm& norm, const float* cos, const float* sin,
                               Size num_freqs, float* out) {
  const float inv_rms = inverse_rms(x, head_dim, norm.eps);
  for (Size d = 0; d < head_dim; d += LANES) store(out + d, load(x + d) * inv_rms * load(norm.weight + d));
  rope_interleaved(out + head_dim, cos, sin, num_freqs);
}

}  // namespace longstride::ISA
