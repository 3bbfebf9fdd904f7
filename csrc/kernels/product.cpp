#include "kernels/panels.h"
#ifdef ISA_TILES
#include "kernels/amx_product.h"
#endif

namespace longstride::ISA {
namespace {

// The normalised activations that the block at input k multiplies, padded with zeros.
INLINE const float* block_inputs(const Weight& weight, const float* x, const Norm& norm, float inverse, Size k,
                                 float* room) {
  const Size left = weight.inputs - k;
  if (weight.order) {
    for (Size i = 0; i < GROUP; ++i) {
      const Size input = weight.order[k + min(i, left - 1)];
      room[i] = i >= left ? 0 : norm.weight ? x[input] * inverse * norm.weight[input] : x[input];
    }
    return room;
  }
  if (!norm.weight && left >= GROUP) return x + k;
  UNROLL for (Size i = 0; i < GROUP; i += LANES) {
    const F v = load_some(x + k + i, left - i);
    store(room + i, norm.weight ? v * inverse * load_some(norm.weight + k + i, left - i) : v);
  }
  return room;
}

// Mirrors `weights.round_to_fp8` for one group, whose blocks are `stride` apart. A NaN stays.
void round_to_fp8(ScaledFloat8::Input* x, Size blocks, Size stride) {
  const auto for_vectors = [&](auto visit) INLINED {
    for (Size b = 0; b < blocks; ++b) {
      for (Size i = 0; i < GROUP; i += LANES) visit(x[b * stride].values + i);
    }
  };
  F peaks{};
  for_vectors([&](float* v) INLINED { peaks = max(magnitude(load(v)), peaks); });
  const float scale = Float8::scale_for(peaks);
  for_vectors([&](float* v) INLINED {
    const F exact = load(v) / scale;
    const auto bits = Float8::narrow(exact);
    store(v, exact == exact ? Float8::widen(reinterpret_cast<const Float8::Bits*>(&bits)) * (UNIT<Float8> * scale)
                            : exact);
  });
}

// `Rows` is the number of rows if they make one tile, and otherwise 0.
template <class Packing, int Rows, class View = typename Packing::Packed>
__attribute__((noinline)) void multiply_panels(const Product& product, const Panels& panels, Size bytes) {
  const Size rows = product.rows;
  alignas(LINE) float sums[PANELS * (Rows ? Rows : BATCH) * PANEL];
  const auto add = [&](Stored block, const auto* x, float* to, auto& prefetcher, Size pace) INLINED {
    if constexpr (Rows > 0) {
      forget_loads();
      Packing::template tile<Rows>(View{block}, x, to, &prefetcher, pace);
    } else {
      prefetcher.advance(pace);
      const View view{block};
      if constexpr (sizeof view > sizeof(Stored)) asm("" ::"r"(&view));
      for_tiles<Packing::ROWS>(rows, [&](Size r, auto height) INLINED {
        forget_loads();
        Packing::template tile<height.value>(view, x + r, to + r * PANEL);
      });
    }
  };
  for_blocks<Packing, Rows>(product, panels, bytes, sums, add);
  finish(product, panels, sums);
}

template <class Packing>
__attribute__((noinline)) void multiply_fetched(Packing, const Product& product, Range panels, Aside aside) {
  const Size blocks = blocks_of(product.weight), bytes = panel_bytes(product.weight);
  const auto* x = reinterpret_cast<const typename Packing::Input*>(product.x);
  Prefetcher prefetcher = aside.prefetcher ? *aside.prefetcher : Prefetcher{};
  for (Size panel = panels.begin; panel < panels.end; ++panel) {
    alignas(LINE) float sums[PANEL] = {};
    const std::byte* data = product.weight.data + panel * bytes;
    Walk<Packing> walk(product.weight);
    for (Size b = 0; b < blocks; ++b, walk.advance()) {
      prefetcher.advance(aside.pace);
      Packing::template tile<1>(typename Packing::Packed{walk.in(data)}, x + b, sums);
    }
    finish(product, {panel, 1, 1}, sums);
  }
  if (aside.prefetcher) *aside.prefetcher = prefetcher;
}

// Up to DIRECT_ROWS, each number of rows has a kernel. Up to PACKED_ROWS, decoding a block for each tile costs less
// than expanding it once. Only AVX2 has been measured. Each kernel adds to the build, a portable one the most.
constexpr int DIRECT_ROWS = LANES == 8 && TILE_ROWS == 6 ? 6 : LANES == 4 && !BY_LANE ? 1 : 4;
constexpr int PACKED_ROWS = DIRECT_ROWS > 4 ? 12 : 0;

using Kernel = void (*)(const Product&, const Panels&, Size bytes);

// The kernel for a few rows, if they are few, and otherwise `many`.
template <class Packing>
INLINE Kernel few_rows_or(Kernel many, Size rows) {
  constexpr int MOST = Packing::ROWS < 4 ? Packing::ROWS : DIRECT_ROWS;
  with_constant<MOST>(rows, [&](auto height) { many = multiply_panels<Packing, height.value>; });
  return many;
}

template <class Packing>
INLINE Kernel kernel_for(Packing, Size rows) {
  Kernel many = multiply_panels<Packing, 0, typename Packing::Expanded>;
  if constexpr (PACKED_ROWS > DIRECT_ROWS) many = rows <= PACKED_ROWS ? multiply_panels<Packing, 0> : many;
  return few_rows_or<Packing>(many, rows);
}

#ifdef ISA_TILES
INLINE Kernel kernel_for(PairedBFloat16, Size) { return multiply_bfloat_tiles; }
INLINE void multiply_fetched(PairedBFloat16, const Product& product, Range panels, Aside) { multiply(product, panels); }

template <class Codes>
INLINE Kernel kernel_for(Quantized<Codes>, Size rows) {
  return few_rows_or<Quantized<Codes>>(multiply_integer_tiles<Quantized<Codes>>, rows);
}
#endif

}  // namespace

Size input_bytes(const Weight& weight) {
  Size bytes = 0;
  with_format(weight.format, [&]<class Packing>(Packing) { bytes = sizeof(typename Packing::Input); });
  return bytes;
}

void encode_row(const Weight& weight, const float* x, const Norm& norm, std::byte* batch, Size row, Size rows) {
  const float inverse = norm.weight ? inverse_rms(x, weight.inputs, norm.eps) : 1;
  with_format(weight.format, [&]<class Packing>(Packing) {
    auto* to = reinterpret_cast<typename Packing::Input*>(batch) + row;
    for (Size k = 0; k < weight.inputs; k += GROUP, to += rows) {
      alignas(LINE) float room[GROUP];
      Packing::encode(block_inputs(weight, x, norm, inverse, k, room), *to);
    }
  });
  if (weight.format != Format::FP8_W8A8) return;
  for (Size k = 0; k < weight.inputs; k += weight.group)
    round_to_fp8(reinterpret_cast<ScaledFloat8::Input*>(batch) + k / GROUP * rows + row, weight.group / GROUP, rows);
}

void prefetch_panels(const Weight& weight, Range panels) {
  if (panels.begin == panels.end) return;
  const Size bytes = panel_bytes(weight);
  if (ONE_STREAM) return Lookahead{weight.data + panels.begin * bytes}.advance(2 * LEAD);
  prefetcher_of(weight, Panels::across(panels, 0), bytes).advance(bytes / blocks_of(weight) + AHEAD);
}

void multiply(const Product& product, Range panels) {
  Kernel kernel = nullptr;
  with_format(product.weight.format, [&](auto packing) { kernel = kernel_for(packing, product.rows); });
  const Size bytes = panel_bytes(product.weight);
  for (Size i = 0; i * PANELS < panels.end - panels.begin; ++i) kernel(product, Panels::across(panels, i), bytes);
}

void multiply_fetched(const Product& product, Range panels, Aside aside) {
  with_format(product.weight.format, [&](auto packing) { multiply_fetched(packing, product, panels, aside); });
}

}  // namespace longstride::ISA
