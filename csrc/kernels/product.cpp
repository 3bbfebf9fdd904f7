#include "kernels/product.h"

namespace longstride::ISA {
namespace {

constexpr Size AHEAD = 128;  // bytes by which prefetching leads the next block

// Up to STREAMS panels that are read side by side: first, first + stride, ...
struct Panels {
  Size first, stride, count;

  // Cuts a range into long streams, and takes panel i of each.
  static Panels across(Range range, Size i) {
    const Size stride = ceil_div(range.end - range.begin, STREAMS);
    return {range.begin + i, stride, ceil_div(range.end - range.begin - i, stride)};
  }
};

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

INLINE float* result_row(const Product& product, Size row) {
  return at(product.out, product.picks ? product.picks[row].token : row);
}

// `sums` is [panels][rows][PANEL]. Most often there is no bias and every column exists, which is `Plain`.
template <bool Plain>
void finish(const Product& product, const Panels& panels, const float* sums) {
  const Size size = product.out.size, rows = product.rows, count = panels.count;
  const float* bias = product.weight.bias;
  const bool gated = product.weight.gated, add = product.add;
  const Size width = gated ? LANES : PANEL, first = panels.first * width, stride = panels.stride * width;
  for (Size r = 0; r < rows; ++r) {
    float* row = result_row(product, r);
    const float gain = product.weight.gain * (product.picks ? product.picks[r].factor : 1);
    const auto write = [&](Size column, F v) INLINED {
      const Size left = Plain ? LANES : size - column;
      store_some(row + column, left, add ? v * gain + load_some(row + column, left) : v * gain);
    };
    for (Size p = 0, column = first; p < count; ++p, column += stride) {
      F low = load(sums + (p * rows + r) * PANEL), high = load(sums + (p * rows + r) * PANEL + LANES);
      if (!Plain && bias) {
        const Size left = size - column;
        low += load_some(bias + column, left);
        high += gated ? load_some(bias + size + column, left) : load_some(bias + column + LANES, left - LANES);
      }
      write(column, gated ? silu(low) * high : low);
      if (!gated) write(column + LANES, high);
    }
  }
}

// Rows of the result are far apart, so `finish` would otherwise wait for each.
INLINE void prefetch_results(const Product& product, const Panels& panels, Size begin_row, Size end_row) {
  const Size width = product.weight.gated ? LANES : PANEL;
  for (Size row = begin_row; row < end_row; ++row) {
    for (Size p = 0; p < panels.count; ++p)
      __builtin_prefetch(result_row(product, row) + (panels.first + p * panels.stride) * width, 1);
  }
}

INLINE Prefetcher prefetcher_of(const Weight& weight, const Panels& panels, Size bytes) {
  Prefetcher prefetcher;
  for (Size s = 0; s < STREAMS; ++s)
    prefetcher.streams[s] = weight.data + (panels.first + min(s, panels.count - 1) * panels.stride) * bytes;
  return prefetcher;
}

// `Rows` is the number of rows if they make one tile, and otherwise 0. `bytes` is the size of a panel.
template <class Packing, int Rows>
__attribute__((noinline)) void multiply_panels(const Product& product, const Panels& which, Size bytes) {
  const Panels panels = which;
  const Size rows = Rows ? Rows : product.rows, blocks = blocks_of(product.weight),
             pace = bytes / (blocks * panels.count);
  alignas(LINE) float sums[STREAMS * (Rows ? Rows : BATCH) * PANEL];
  if constexpr (Rows > 0) {
    UNROLL for (Size i = 0; i < STREAMS * Rows * PANEL; i += LANES) store(sums + i, F{});
  } else {
    __builtin_memset(sums, 0, panels.count * rows * PANEL * sizeof(float));
  }
  Prefetcher prefetcher = prefetcher_of(product.weight, panels, bytes);
  prefetcher.due = prefetcher.fetched = Packing::HEADER + Packing::BYTES + AHEAD;
  const auto* first = static_cast<const std::byte*>(prefetcher.streams[0]);
  const auto* x = reinterpret_cast<const typename Packing::Input*>(product.x);
  Walk<Packing> walk(product.weight);
  for (Size b = 0; b < blocks; ++b, x += rows, walk.advance()) {
    const std::byte* panel = first;
    float* to = sums;
    if (Rows == 0) prefetch_results(product, panels, b * rows / blocks, (b + 1) * rows / blocks);
    for (Size p = 0; p < panels.count; ++p, panel += panels.stride * bytes, to += rows * PANEL) {
      if constexpr (Rows > 0) {
        forget_loads();
        Packing::template tile<Rows>(typename Packing::Packed{walk.in(panel)}, x, to, &prefetcher, pace);
      } else {
        prefetcher.advance(pace);
        const typename Packing::Expanded expanded{walk.in(panel)};
        if constexpr (sizeof expanded > sizeof(Stored)) asm("" ::"r"(&expanded));
        for_tiles<Packing::ROWS>(rows, [&](Size r, auto height) INLINED {
          forget_loads();
          Packing::template tile<height.value>(expanded, x + r, to + r * PANEL);
        });
      }
    }
  }
  const bool whole = (panels.first + (panels.count - 1) * panels.stride + 1) * PANEL <= product.weight.outputs;
  (whole && !product.weight.bias ? finish<true> : finish<false>)(product, which, sums);
}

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
  prefetcher_of(weight, Panels::across(panels, 0), bytes).advance(bytes / blocks_of(weight) + AHEAD);
}

void multiply(const Product& product, Range panels) {
  void (*kernel)(const Product&, const Panels&, Size) = nullptr;
  with_format(product.weight.format, [&]<class Packing>(Packing) {
    kernel = multiply_panels<Packing, 0>;
    with_constant<min(4, Packing::ROWS)>(product.rows,
                                         [&](auto height) { kernel = multiply_panels<Packing, height.value>; });
  });
  const Size bytes = panel_bytes(product.weight);
  for (Size i = 0; i * STREAMS < panels.end - panels.begin; ++i) kernel(product, Panels::across(panels, i), bytes);
}

}  // namespace longstride::ISA
