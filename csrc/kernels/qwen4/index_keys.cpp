// The keys of Qwen4's indexer: one for each block of `ratio` tokens, which is the mean of theirs.
#include "kernels/deepseek_v4/caches.h"

namespace longstride::ISA {

// A token's row of `cos_sin` holds its cosines, and then its sines.
void store_index_keys(Worker& worker, const Tensor& k, const Tensor& k_window, const Tensor& cos_sin,
                      const Tensor& cos_sin_window, const RMSNorm& norm, const CompressedKV& cache,
                      const Layout& layout) {
  const Size head_dim = k.width;
  const Size num_freqs = cos_sin.width / 2;
  parallel_for(worker, *layout.num_tokens, [&](Size token) {
    const Size end = layout.positions[token] + 1;
    if (end % cache.ratio != 0) return;

    float key[MAX_MLA_HEAD_DIM];
    zero_floats(key, head_dim);
    for (Size position = end - cache.ratio; position < end; ++position) {
      const float* member = read_window(k, k_window, layout, token, position);
      for (Size d = 0; d < head_dim; d += LANES) store(key + d, load(key + d) + load(member + d));
    }
    for (Size d = 0; d < head_dim; d += LANES) store(key + d, load(key + d) / float(cache.ratio));

    const float inv_rms = inverse_rms(key, head_dim, norm.eps);
    for (Size d = 0; d < head_dim; d += LANES) store(key + d, load(key + d) * inv_rms * load(norm.weight + d));

    const float* cos = read_window(cos_sin, cos_sin_window, layout, token, end - cache.ratio);
    const float* sin = cos + num_freqs;
    for (Size i = 0; i < num_freqs; ++i) {
      const float x1 = key[i];
      const float x2 = key[num_freqs + i];
      key[i] = x1 * cos[i] - x2 * sin[i];
      key[num_freqs + i] = x2 * cos[i] + x1 * sin[i];
    }

    const VisibleEntries entries{worker, cache, layout, token};
    dispatch_dtype(cache.format, [&]<class Dtype>(Dtype) {
      auto* to = reinterpret_cast<typename Dtype::Storage*>(entries[entries.count - 1]);
      for (Size d = 0; d < head_dim; d += LANES) store(to + d, Dtype::narrow(load(key + d)));
    });
  });
}

}  // namespace longstride::ISA
