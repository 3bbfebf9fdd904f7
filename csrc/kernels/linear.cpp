// Products with packed weights: norm, encoding of the activations, product, then gate, bias and residual.
#include "kernels/formats.h"
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

constexpr Size BATCH = 64;          // rows that pass over the weights together, their sums staying in the first cache
constexpr Size FEW_ROWS = 2;        // up to here, encoding on every thread is cheaper than a barrier
constexpr Size STREAMED_ROWS = 24;  // up to here, memory sets the pace
constexpr Size AHEAD = 128;         // bytes by which prefetching leads the next block

struct Product {
  const Weight& weight;
  const float* bias;
  bool add;
  const Tensor& out;
};

// Up to STREAMS panels that are read side by side: first, first + stride, ...
struct Panels {
  Size first, stride, count;
};

// Writes a row's groups `stride` apart.
template <class Packing>
void encode_row(const float* x, Size size, const Norm& norm, typename Packing::Input* to, Size stride) {
  const float inverse = norm.weight ? inverse_rms(x, size, norm.eps) : 1;
  for (Size k = 0; k < size; k += GROUP, to += stride) {
    alignas(LINE) float group[GROUP];
    const bool as_is = !norm.weight && k + GROUP <= size;
    if (!as_is) {
      UNROLL for (Size i = 0; i < GROUP; i += LANES) {
        const F v = load_some(x + k + i, size - k - i);
        store(group + i, norm.weight ? v * inverse * load_some(norm.weight + k + i, size - k - i) : v);
      }
    }
    Packing::encode(as_is ? x + k : group, *to);
  }
}

// `sums` is [panels][rows][PANEL].
void finish(const Product& product, Panels panels, Size first_row, Size rows, const float* sums) {
  const Tensor out = product.out;
  const float* bias = product.bias;
  const bool gated = product.weight.gated, add = product.add;
  const auto write = [&](float* row, Size column, F v) INLINED {
    if (bias) v += load_some(bias + column, out.size - column);
    if (add) v += load_some(row + column, out.size - column);
    store_some(row + column, out.size - column, v);
  };
  for (Size r = 0; r < rows; ++r) {
    float* row = at(out, first_row + r);
    for (Size p = 0, panel = panels.first; p < panels.count; ++p, panel += panels.stride) {
      const F low = load(sums + (p * rows + r) * PANEL), high = load(sums + (p * rows + r) * PANEL + LANES);
      if (gated) {
        write(row, panel * LANES, silu(low) * high);
      } else {
        write(row, panel * PANEL, low);
        write(row, panel * PANEL + LANES, high);
      }
    }
  }
}

// Rows of the result are far apart, so `finish` would otherwise wait for each.
INLINE void prefetch_results(const Product& product, Panels panels, Size begin_row, Size end_row) {
  const Size width = product.weight.gated ? LANES : PANEL;
  for (Size row = begin_row; row < end_row; ++row) {
    for (Size p = 0; p < panels.count; ++p)
      __builtin_prefetch(at(product.out, row) + (panels.first + p * panels.stride) * width, 1);
  }
}

template <class Packing>
Prefetcher prefetcher_of(const Weight& weight, Panels panels) {
  Prefetcher prefetcher;
  for (Size s = 0; s < STREAMS; ++s) {
    const Size panel = panels.first + min(s, panels.count - 1) * panels.stride;
    prefetcher.streams[s] = weight.data + panel * groups_of(weight) * Packing::BYTES;
  }
  return prefetcher;
}

// `x` is [groups][rows]. `Rows` is their number if they make one tile, and otherwise 0.
template <class Packing, int Rows>
__attribute__((noinline)) void multiply_panels(const Product& product, Panels panels, const typename Packing::Input* x,
                                               Size first_row, Size rows) {
  alignas(LINE) float sums[STREAMS * (Rows ? Rows : BATCH) * PANEL];
  __builtin_memset(sums, 0, panels.count * rows * PANEL * sizeof(float));
  Prefetcher prefetcher = prefetcher_of<Packing>(product.weight, panels);
  prefetcher.due = prefetcher.fetched = Packing::BYTES + AHEAD;
  const Size groups = groups_of(product.weight), pace = Packing::BYTES / panels.count;
  const auto* first = static_cast<const std::byte*>(prefetcher.streams[0]);
  for (Size g = 0; g < groups; ++g, x += rows) {
    const std::byte* block = first + g * Packing::BYTES;
    float* to = sums;
    if (Rows == 0)
      prefetch_results(product, panels, first_row + g * rows / groups, first_row + (g + 1) * rows / groups);
    for (Size p = 0; p < panels.count; ++p, block += panels.stride * groups * Packing::BYTES, to += rows * PANEL) {
      if constexpr (Rows > 0) {
        forget_loads();
        Packing::template tile<Rows>(typename Packing::Packed{block}, x, to, &prefetcher, pace);
      } else {
        prefetcher.advance(pace);
        const typename Packing::Expanded expanded{block};
        if constexpr (sizeof expanded > sizeof block) asm("" ::"r"(&expanded));
        for_tiles<Packing::ROWS>(rows, [&](Size r, auto height) INLINED {
          forget_loads();
          Packing::template tile<height.value>(expanded, x + r, to + r * PANEL);
        });
      }
    }
  }
  finish(product, panels, first_row, rows, sums);
}

template <class Packing>
void multiply(Worker& worker, const Tensor& x, const Norm& norm, Size rows, const Product& product) {
  using Input = typename Packing::Input;
  const Size groups = groups_of(product.weight), panels = panels_of(product.weight);
  const auto batch_rows = [&](Size first) { return min(BATCH, rows - first); };

  // With few rows, each thread reads its share of the matrix as long streams.
  const bool streaming = rows <= STREAMED_ROWS;
  const Range share = worker.share(panels);
  const Size stride = ceil_div(share.end - share.begin, STREAMS);
  const auto streams_from = [&](Size first) { return Panels{first, stride, ceil_div(share.end - first, stride)}; };
  if (streaming && stride > 0)
    prefetcher_of<Packing>(product.weight, streams_from(share.begin)).advance(Packing::BYTES + AHEAD);

  // Encoded activations are [batch][group][row].
  const bool alone = rows <= FEW_ROWS && x.data != product.out.data;
  const Size bytes = rows * groups * sizeof(Input);
  auto* inputs = static_cast<Input*>(alone ? worker.scratch(bytes) : worker.shared(bytes));
  for (auto [row, end] = alone ? Range{0, rows} : worker.share(rows); row < end; ++row) {
    const Size first = row / BATCH * BATCH;
    encode_row<Packing>(at(x, row), x.size, norm, inputs + first * groups + row - first, batch_rows(first));
  }
  if (!alone) worker.barrier();

  if (streaming) {
    auto* kernel = multiply_panels<Packing, 0>;
    if (rows <= 4) with_constant<4>(rows, [&](auto height) { kernel = multiply_panels<Packing, height.value>; });
    for (Size i = 0; i < stride; ++i) kernel(product, streams_from(share.begin + i), inputs, 0, rows);
    return;
  }
  const Size batches = ceil_div(rows, BATCH);
  for_claimed(worker, batches * ceil_div(panels, STREAMS), [&](Size task) {
    const Size row = task % batches * BATCH, first = task / batches * STREAMS;
    multiply_panels<Packing, 0>(product, {first, 1, min(STREAMS, panels - first)}, inputs + row * groups, row,
                                batch_rows(row));
  });
}

}  // namespace

void linear(Worker& worker, const Tensor& x, const Norm& norm, const Weight& weight, const float* bias,
            const Live& live, bool add, const Tensor& out) {
  const Size rows = rows_of(worker, live);
  if (rows == 0) return;
  with_format(weight.format,
              [&]<class Packing>(Packing) { multiply<Packing>(worker, x, norm, rows, {weight, bias, add, out}); });
}

}  // namespace longstride::ISA
