// Makes and stores latent attention's keys: a token's own, and the entries that sum up groups.
#include "kernels/latent.h"

namespace longstride::ISA {
namespace {

constexpr Size POOLED = 128;  // channels in a task

void normalize_and_turn(const float* x, Size size, const Norm& norm, const float* cos, const float* sin, Size count,
                        float* out) {
  const float inverse = inverse_rms(x, size, norm.eps);
  for (Size d = 0; d < size; d += LANES) store(out + d, load(x + d) * inverse * load(norm.weight + d));
  turn_pairs(out + size, cos, sin, count);
}

}  // namespace

void turn(Worker& worker, const Tensor& x, const Norm& norm, const Tensor& rotary, const Live& live,
          const Tensor& out) {
  for_live(worker, live, [&](Size token) {
    normalize_and_turn(at(x, token), x.size, norm, at(rotary, token, 0), at(rotary, token, 1), rotary.size,
                       at(out, token));
  });
}

void remember(Worker& worker, const Tensor& x, const Tensor& ring, const Layout& layout) {
  for_share(worker, *layout.num_tokens, [&](Size token) {
    const Size row = layout.token_row[token], position = layout.positions[token];
    if (position + ring.heads >= layout.row_position[row] + layout.row_length[row])
      __builtin_memcpy(at(ring, layout.row_slot[row], position % ring.heads), at(x, token), x.size * sizeof(float));
  });
}

// A token's tasks lie far apart, so that several threads share even one group.
void compress_kv(Worker& worker, const Tensor& x, const Tensor& ring, const Tensor& bias, Size ratio,
                 const Layout& layout, const Tensor& out) {
  const Size tokens = *layout.num_tokens, size = out.size, reach = bias.size / size * ratio;
  for_share(worker, tokens * ceil_div(size, POOLED), [&](Size task) {
    const Size token = task % tokens, first = task / tokens * POOLED, width = min(POOLED, size - first);
    const Size end = layout.positions[token] + 1;
    float* to = at(out, token) + first;
    if (end % ratio) return void(__builtin_memset(to, 0, width * sizeof(float)));
    const auto for_vectors = [&](auto visit) INLINED {
      for (Size position = max(end - reach, 0); position < end; ++position) {
        const Size column = first + (position < end - ratio ? 0 : bias.size - size);
        const float *values = recall(x, ring, layout, token, position) + column,
                    *added = at(bias, position % ratio) + column;
        for (Size c = 0; c < width; c += LANES)
          visit(c / LANES, load(values + c), load(values + bias.size + c) + load(added + c));
      }
    };
    F peaks[POOLED / LANES], totals[POOLED / LANES] = {}, sums[POOLED / LANES] = {};
    for (F& peak : peaks) peak = splat(-INF);
    for_vectors([&](Size v, F, F score) INLINED { peaks[v] = max(score, peaks[v]); });
    for_vectors([&](Size v, F value, F score) INLINED {
      const F weight = exp(score - peaks[v]);
      totals[v] += weight, sums[v] = fma(weight, value, sums[v]);
    });
    for (Size c = 0; c < width; c += LANES) store(to + c, sums[c / LANES] / totals[c / LANES]);
  });
}

void store_compressed_kv(Worker& worker, const Tensor& x, const Norm& norm, const float* frequencies, Size count,
                         const Entries& entries, const Layout& layout) {
  for_share(worker, *layout.num_tokens, [&](Size token) {
    const Size end = layout.positions[token] + 1;
    if (end % entries.ratio) return;
    float cos[MAX_LATENT / 2], sin[MAX_LATENT / 2], entry[MAX_LATENT];
    for (Size i = 0; i < count; ++i) {
      const float angle = (end - entries.ratio) * frequencies[i];
      cos[i] = __builtin_cosf(angle), sin[i] = __builtin_sinf(angle);
    }
    normalize_and_turn(at(x, token), x.size, norm, cos, sin, count, entry);
    const SeenEntries seen{worker, entries, layout, token};
    with_element(entries.format, [&]<class Element>(Element) {
      auto* to = reinterpret_cast<typename Element::Bits*>(seen[seen.count - 1]);
      for (Size d = 0; d < x.size; d += LANES) store(to + d, Element::narrow(load(entry + d)));
    });
  });
}

}  // namespace longstride::ISA
