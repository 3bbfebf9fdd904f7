// Rotary position embedding, and the write to the KV cache.
#include "kernels/cache.h"
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

void rotate_head(const float* x, Size size, const Norm& norm, const Tensor& rotary, Size token, float* out) {
  const float inverse = norm.weight ? inverse_rms(x, size, norm.eps) : 1;
  for (Size i = 0; i < size; i += LANES) {
    store(out + i, norm.weight ? load(x + i) * inverse * load(norm.weight + i) : load(x + i));
  }
  for (Size i = 0, half = rotary.size; i < half; i += LANES) {
    const F cos = load_some(at(rotary, token, 0) + i, half - i), sin = load_some(at(rotary, token, 1) + i, half - i);
    const F low = load_some(out + i, half - i), high = load_some(out + half + i, half - i);
    store_some(out + i, half - i, low * cos - high * sin);
    store_some(out + half + i, half - i, high * cos + low * sin);
  }
}

template <class Element>
void store_head(const Cache& cache, Size cell, Size head, Size size, const float* key, const float* value) {
  const Size page = cell / PAGE, offset = cell % PAGE;
  auto* keys =
      keys_of<Element>(cache, page, head, size) + offset / PANEL * PANEL * size + Element::place(offset % PANEL);
  auto* values = values_of<Element>(cache, page, head, size) + offset * PANEL;
  for (Size i = 0; i < size; i += LANES) {
    const auto k = Element::narrow(load(key + i) / cache.key_scale),
               v = Element::narrow(load(value + i) / cache.value_scale);
    UNROLL for (Size lane = 0; lane < LANES; ++lane) {
      keys[(i + lane) * PANEL] = k[lane];
      values[i / PANEL * PAGE * PANEL + Element::place(i % PANEL + lane)] = v[lane];
    }
  }
}

}  // namespace

void rotary(Worker& worker, const float* frequencies, float scale, const Layout& layout, const Tensor& out) {
  for_share(worker, *layout.num_tokens, [&](Size token) {
    for (Size i = 0; i < out.size; ++i) {
      const float angle = layout.positions[token] * frequencies[i];
      at(out, token, 0)[i] = scale * __builtin_cosf(angle);
      at(out, token, 1)[i] = scale * __builtin_sinf(angle);
    }
  });
}

void rope_and_cache(Worker& worker, const Tensor& q, const Tensor& k, const Tensor& v, const Norm& q_norm,
                    const Norm& k_norm, const Tensor& rotary, const Cache& cache, const Layout& layout,
                    const Tensor& out) {
  for_share(worker, *layout.num_tokens * k.heads, [&](Size task) {
    const Size token = task / k.heads, head = task % k.heads, cell = layout.slot_mapping[token],
               group = q.heads / k.heads;
    for (Size h = head * group; h < (head + 1) * group; ++h) {
      rotate_head(at(q, token, h), q.size, q_norm, rotary, token, at(out, token, h));
    }
    if (!holds(layout.sequences, layout.positions[token])) return;
    if (cell < 0 || cell >= cache.pages * PAGE) return worker.fail("a page is outside the KV cache");
    float key[MAX_HEAD];
    rotate_head(at(k, token, head), k.size, k_norm, rotary, token, key);
    with_element(cache, [&]<class Element>(Element) {
      store_head<Element>(cache, cell, head, k.size, key, at(v, token, head));
    });
  });
}

}  // namespace longstride::ISA
