// The ops that bring images into a step: the embedding overlay, and M-RoPE (Wang et al., "Qwen2-VL", 2024).
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void overlay_embeddings(Worker& worker, const Tensor& overlay, Size num_overlay_rows, const std::int32_t* indices,
                        const RowCount& num_tokens, const Tensor& embeddings) {
  parallel_for(worker, checked_count(worker, num_tokens), [&](Size token) {
    const Size index = indices[token];
    if (index < 0) return;
    if (index >= num_overlay_rows) return worker.fail("an index is outside its matrix");
    copy_floats(at(embeddings, token), at(overlay, index), embeddings.width);
  });
}

// `token_offsets` is [tokens, 3], and may be null. The arithmetic is that of `rope_cos_sin`.
void mrope_cos_sin(Worker& worker, const float* inv_freq, const std::int32_t* axes, float scale,
                   const std::int32_t* slot_offsets, const std::int32_t* token_offsets, const Layout& layout,
                   const Tensor& out) {
  constexpr Size NUM_AXES = 3;
  parallel_for(worker, *layout.num_tokens, [&](Size token) {
    const Size slot = layout.rows.slot[layout.token_row[token]];
    for (Size i = 0; i < out.width; ++i) {
      if (axes[i] < 0 || axes[i] >= NUM_AXES) return worker.fail("a frequency has no M-RoPE axis");
      std::int32_t position = layout.positions[token] + slot_offsets[slot];
      if (token_offsets) position += token_offsets[token * NUM_AXES + axes[i]];

      const float angle = position * inv_freq[i];
      at(out, token, 0)[i] = scale * __builtin_cosf(angle);
      at(out, token, 1)[i] = scale * __builtin_sinf(angle);
    }
  });
}

}  // namespace longstride::ISA
