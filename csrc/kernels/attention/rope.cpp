// Rotary position embedding (Su et al., "RoFormer", 2021), fused with QK-norm and the write to the KV cache.
//
// It has the NeoX layout: with F frequencies, dimension i rotates with dimension i + F, and those from 2 F on stay.
#include "kernels/attention/kv_cache.h"
#include "kernels/common/kernel.h"

namespace longstride::ISA {
namespace {

void norm_head(const float* x, Size head_dim, const RMSNorm& norm, float* out) {
  const float inv_rms = norm.weight ? inverse_rms(x, head_dim, norm.eps) : 1;
  for (Size i = 0; i < head_dim; i += LANES) {
    store(out + i, norm.weight ? load(x + i) * inv_rms * load(norm.weight + i) : load(x + i));
  }
}

void norm_and_rope_head(const float* x, Size head_dim, const RMSNorm& norm, const Tensor& cos_sin, Size token,
                        float* out) {
  norm_head(x, head_dim, norm, out);

  const Size num_freqs = cos_sin.width;
  for (Size i = 0; i < num_freqs; i += LANES) {
    const Size remaining = num_freqs - i;
    const VecF cos = load_partial(at(cos_sin, token, 0) + i, remaining);
    const VecF sin = load_partial(at(cos_sin, token, 1) + i, remaining);
    const VecF x1 = load_partial(out + i, remaining);
    const VecF x2 = load_partial(out + num_freqs + i, remaining);
    store_partial(out + i, remaining, x1 * cos - x2 * sin);
    store_partial(out + num_freqs + i, remaining, x2 * cos + x1 * sin);
  }
}

void scale_query_head(const QueryScaling& scaling, Size position, Size head_dim, float* q) {
  const float factor = 1 + scaling.beta * __builtin_logf(1 + position / scaling.period);
  for (Size i = 0; i < head_dim; i += LANES) store(q + i, load(q + i) * factor);
}

// Returns the index in the cache of a token that this rank holds.
Size find_cache_index(const KVCache& cache, const Layout& layout, Size token) {
  if (!cache.page_table) return layout.slot_mapping[token];
  const Size local_position = layout.positions[token] / layout.sequences.dcp_size;
  const Size page = cache_pages(cache, layout.sequences, slot_of_token(layout, token))[local_position / KV_PAGE_SIZE];
  return page * KV_PAGE_SIZE + local_position % KV_PAGE_SIZE;
}

template <class Dtype>
void write_head_to_cache(const KVCache& cache, Size cache_index, Size head, Size head_dim, const float* key,
                         const float* value) {
  const Size page = cache_index / KV_PAGE_SIZE;
  const Size offset = cache_index % KV_PAGE_SIZE;
  auto* key_panel = page_keys<Dtype>(cache, page, head, head_dim) + offset / PANEL_WIDTH * PANEL_WIDTH * head_dim;
  auto* key_column = key_panel + Dtype::panel_index(offset % PANEL_WIDTH);
  auto* first_value_row = page_values<Dtype>(cache, page, head, head_dim) + offset * PANEL_WIDTH;

  for (Size i = 0; i < head_dim; i += LANES) {
    const auto k = Dtype::narrow(load(key + i) / cache.k_scale);
    const auto v = Dtype::narrow(load(value + i) / cache.v_scale);
    auto* value_row = first_value_row + i / PANEL_WIDTH * KV_PAGE_SIZE * PANEL_WIDTH;
    UNROLL
    for (Size lane = 0; lane < LANES; ++lane) {
      key_column[(i + lane) * PANEL_WIDTH] = k[lane];
      value_row[Dtype::panel_index(i % PANEL_WIDTH + lane)] = v[lane];
    }
  }
}

}  // namespace

void rope_cos_sin(Worker& worker, const float* inv_freq, float scale, const Layout& layout, const Tensor& out) {
  parallel_for(worker, *layout.num_tokens, [&](Size token) {
    for (Size i = 0; i < out.width; ++i) {
      const float angle = layout.positions[token] * inv_freq[i];
      at(out, token, 0)[i] = scale * __builtin_cosf(angle);
      at(out, token, 1)[i] = scale * __builtin_sinf(angle);
    }
  });
}

void rope(Worker& worker, const Tensor& q, const RMSNorm& norm, const Tensor& cos_sin, const Layout& layout,
          const Tensor& out) {
  parallel_for(worker, *layout.num_tokens * q.num_heads, [&](Size task) {
    const Size token = task / q.num_heads;
    const Size head = task % q.num_heads;
    norm_and_rope_head(at(q, token, head), q.width, norm, cos_sin, token, at(out, token, head));
  });
}

// A task is one KV head of one token, with its group of query heads.
void rope_and_cache(Worker& worker, const Tensor& q, const Tensor& k, const Tensor& v, const RMSNorm& q_norm,
                    const RMSNorm& k_norm, const RMSNorm& v_norm, const QueryScaling& query_scaling,
                    const Tensor& cos_sin, const KVCache& cache, const Layout& layout, const Tensor& out) {
  const Size queries_per_kv = q.num_heads / k.num_heads;
  parallel_for(worker, *layout.num_tokens * k.num_heads, [&](Size task) {
    const Size token = task / k.num_heads;
    const Size kv_head = task % k.num_heads;
    for (Size head = kv_head * queries_per_kv; head < (kv_head + 1) * queries_per_kv; ++head) {
      norm_and_rope_head(at(q, token, head), q.width, q_norm, cos_sin, token, at(out, token, head));
      if (query_scaling.beta != 0) {
        scale_query_head(query_scaling, layout.positions[token], q.width, at(out, token, head));
      }
    }

    if (!is_local_position(layout.sequences, layout.positions[token])) return;
    const Size cache_index = find_cache_index(cache, layout, token);
    if (cache_index < 0 || cache_index >= cache.num_pages * KV_PAGE_SIZE) {
      return worker.fail("a page is outside the KV cache");
    }

    float key[MAX_ATTENTION_HEAD_DIM];
    norm_and_rope_head(at(k, token, kv_head), k.width, k_norm, cos_sin, token, key);
    float value[MAX_ATTENTION_HEAD_DIM];
    norm_head(at(v, token, kv_head), v.width, v_norm, value);
    dispatch_cache_dtype(cache, [&]<class Dtype>(Dtype) {
      write_head_to_cache<Dtype>(cache, cache_index, kv_head, k.width, key, value);
    });
  });
}

}  // namespace longstride::ISA
