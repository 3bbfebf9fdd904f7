// DeepSeek-V4's KV compressor. A group of `ratio` tokens is pooled into one entry: for each channel, the mean of the
// tokens' values under a softmax of their scores. With overlap, a group also pools the group before it.
#include "kernels/deepseek_v4/caches.h"
#include "kernels/deepseek_v4/rope.h"

namespace longstride::ISA {

// A token's row of `x` is its values and then as many scores. With overlap there are 2 * head_dim of each: the first
// half is for the next group, and the second for the token's own.
void compress_kv(Worker& worker, const Tensor& x, const Tensor& window_cache, const Tensor& position_bias, Size ratio,
                 const Layout& layout, const Tensor& out) {
  constexpr Size CHANNELS_PER_TASK = 128;
  constexpr Size VECTORS_PER_TASK = CHANNELS_PER_TASK / LANES;
  const Size num_tokens = *layout.num_tokens;
  const Size head_dim = out.width;
  const Size num_values = position_bias.width;
  const Size num_pooled_tokens = num_values / head_dim * ratio;

  // A token's tasks lie far apart, so that several threads share even a single group.
  parallel_for(worker, num_tokens * ceil_div(head_dim, CHANNELS_PER_TASK), [&](Size task) {
    const Size token = task % num_tokens;
    const Size first_channel = task / num_tokens * CHANNELS_PER_TASK;
    const Size num_channels = min(CHANNELS_PER_TASK, head_dim - first_channel);
    const Size end = layout.positions[token] + 1;
    float* to = at(out, token) + first_channel;
    if (end % ratio != 0) return zero_floats(to, num_channels);

    // Calls body(vector, values, scores) for each pooled token.
    const auto for_each_vector = [&](auto body) INLINE_LAMBDA {
      for (Size position = max(end - num_pooled_tokens, 0); position < end; ++position) {
        const bool in_previous_group = position < end - ratio;
        const Size column = first_channel + (in_previous_group ? 0 : num_values - head_dim);
        const float* values = read_window(x, window_cache, layout, token, position) + column;
        const float* bias = at(position_bias, position % ratio) + column;
        for (Size c = 0; c < num_channels; c += LANES) {
          body(c / LANES, load(values + c), load(values + num_values + c) + load(bias + c));
        }
      }
    };

    VecF max_scores[VECTORS_PER_TASK];
    for (VecF& max_score : max_scores) max_score = splat(-INF);
    for_each_vector([&](Size v, VecF, VecF score) INLINE_LAMBDA { max_scores[v] = max(score, max_scores[v]); });

    VecF total_weights[VECTORS_PER_TASK] = {};
    VecF sums[VECTORS_PER_TASK] = {};
    for_each_vector([&](Size v, VecF value, VecF score) INLINE_LAMBDA {
      const VecF weight = exp(score - max_scores[v]);
      total_weights[v] += weight;
      sums[v] = fma(weight, value, sums[v]);
    });
    for (Size c = 0; c < num_channels; c += LANES) store(to + c, sums[c / LANES] / total_weights[c / LANES]);
  });
}

// An entry takes the RoPE of its group's first position.
void store_compressed_kv(Worker& worker, const Tensor& x, const RMSNorm& norm, const float* inv_freq, Size num_freqs,
                         const CompressedKV& cache, const Layout& layout) {
  parallel_for(worker, *layout.num_tokens, [&](Size token) {
    const Size end = layout.positions[token] + 1;
    if (end % cache.ratio != 0) return;
    const VisibleEntries entries{worker, cache, layout, token};
    if (!entries.has_newest()) return;

    float cos[MAX_MLA_HEAD_DIM / 2];
    float sin[MAX_MLA_HEAD_DIM / 2];
    for (Size i = 0; i < num_freqs; ++i) {
      const float angle = (end - cache.ratio) * inv_freq[i];
      cos[i] = __builtin_cosf(angle);
      sin[i] = __builtin_sinf(angle);
    }
    float entry[MAX_MLA_HEAD_DIM];
    rms_norm_rope_head(at(x, token), x.width, norm, cos, sin, num_freqs, entry);

    dispatch_entry_dtype(cache, [&]<class Dtype>(Dtype) {
      auto* to = reinterpret_cast<typename Dtype::Storage*>(entries[entries.count - 1]);
      for (Size d = 0; d < x.width; d += LANES) store(to + d, Dtype::narrow(load(entry + d) / cache.scale));
    });
  });
}

}  // namespace longstride::ISA
