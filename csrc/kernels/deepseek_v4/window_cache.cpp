// Makes each token's own KV vector, and keeps the latest ones in a ring buffer for sliding-window attention.
#include "kernels/deepseek_v4/rope.h"

namespace longstride::ISA {

void rms_norm_rope(Worker& worker, const Tensor& x, const RMSNorm& norm, const Tensor& cos_sin,
                   const RowCount& num_tokens, const Tensor& out) {
  parallel_for(worker, checked_count(worker, num_tokens), [&](Size token) {
    const float* cos = at(cos_sin, token, 0);
    const float* sin = at(cos_sin, token, 1);
    rms_norm_rope_head(at(x, token), x.width, norm, cos, sin, cos_sin.width, at(out, token));
  });
}

void write_window_cache(Worker& worker, const Tensor& x, const Tensor& window_cache, const Layout& layout) {
  const Size capacity = window_cache.num_heads;
  parallel_for(worker, *layout.num_tokens, [&](Size token) {
    const Size row = layout.token_row[token];
    const Size position = layout.positions[token];
    const bool is_overwritten_by_row = position + capacity < end_position(layout, row);
    if (is_overwritten_by_row) return;
    copy_floats(at(window_cache, layout.rows.slot[row], position % capacity), at(x, token), x.width);
  });
}

}  // namespace longstride::ISA
