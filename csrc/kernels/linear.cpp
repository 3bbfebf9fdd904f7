// Products with packed weights: norm, encoding of the activations, product, then gate, bias and residual.
#include "kernels/formats.h"
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

constexpr Size STREAMS = 8;       // panels read side by side: one stream alone gets about half of a core's bandwidth
constexpr Size BATCH = 48;        // rows that pass over the weights together
constexpr Size BATCH_PANELS = 4;  // panels in a task of a product of many rows, whose sums must stay in the first cache
constexpr Size FEW_ROWS = 2;      // up to here, encoding on every thread is cheaper than a barrier
constexpr Size AHEAD = 512;       // bytes

struct Product {
  const Weight& weight;
  const float* bias;
  bool add;
  const Tensor& out;
};

// The panels first, first + stride, ...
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

void finish_panel(const Product& product, Size panel, Size first_row, Size rows, const float* sums) {
  const Size width = product.weight.gated ? LANES : PANEL, end = min((panel + 1) * width, product.out.size);
  for (Size r = 0; r < rows; ++r, sums += PANEL) {
    float* out = at(product.out, first_row + r);
    for (Size i = 0, column = panel * width; column < end; i += LANES, column += LANES) {
      F v = load(sums + i);
      if (product.weight.gated) v = silu(v) * load(sums + LANES);
      if (product.bias) v += load_some(product.bias + column, end - column);
      if (product.add) v += load_some(out + column, end - column);
      store_some(out + column, end - column, v);
    }
  }
}

// Adds one group's products to `sums`, for each of the panels, which are `stride` bytes apart.
template <class Packing, int Rows>
__attribute__((noinline)) void multiply_group(const std::byte* block, Size stride, Size panels, bool prefetch,
                                              const typename Packing::Input* x, float* sums, Size sums_stride) {
  for (Size p = 0; p < panels; ++p, block += stride, sums += sums_stride) {
    if (prefetch) {
      UNROLL for (Size i = 0; i < Packing::BYTES; i += LINE) __builtin_prefetch(block + max(AHEAD, Packing::BYTES) + i);
    }
    asm volatile("" : "+r"(x));  // or the compiler hoists every broadcast out of the loop, and spills them
    Packing::template tile<Rows>(block, x, sums);
  }
}

// `x` is [groups][rows].
template <class Packing>
void multiply_panels(const Product& product, Panels panels, const typename Packing::Input* x, Size first_row,
                     Size rows) {
  alignas(LINE) float sums[STREAMS * BATCH * PANEL];
  __builtin_memset(sums, 0, panels.count * rows * PANEL * sizeof(float));
  const Size groups = groups_of(product.weight), panel_bytes = groups * Packing::BYTES;
  const std::byte* block = product.weight.data + panels.first * panel_bytes;
  for (Size g = 0; g < groups; ++g, block += Packing::BYTES, x += rows) {
    for_tiles(rows, [&](Size r, auto height) INLINED {
      multiply_group<Packing, height.value>(block, panels.stride * panel_bytes, panels.count, r == 0, x + r,
                                            sums + r * PANEL, rows * PANEL);
    });
  }
  for (Size p = 0; p < panels.count; ++p) {
    finish_panel(product, panels.first + p * panels.stride, first_row, rows, sums + p * rows * PANEL);
  }
}

template <class Packing>
void multiply(Worker& worker, const Tensor& x, const Norm& norm, Size rows, const Product& product) {
  using Input = typename Packing::Input;
  const Size groups = groups_of(product.weight), panels = panels_of(product.weight);
  const auto batch_rows = [&](Size first) { return min(BATCH, rows - first); };

  // Encoded activations are [batch][group][row].
  const bool alone = rows <= FEW_ROWS && x.data != product.out.data;
  const Size bytes = rows * groups * sizeof(Input);
  auto* inputs = static_cast<Input*>(alone ? worker.scratch(bytes) : worker.shared(bytes));
  for (auto [row, end] = alone ? Range{0, rows} : worker.share(rows); row < end; ++row) {
    const Size first = row / BATCH * BATCH;
    encode_row<Packing>(at(x, row), x.size, norm, inputs + first * groups + row - first, batch_rows(first));
  }
  if (!alone) worker.barrier();

  if (rows <= BATCH / 2) {  // memory sets the pace: each thread reads its share of the matrix as long streams
    const auto [begin, end] = worker.share(panels);
    const Size stride = ceil_div(end - begin, STREAMS);
    for (Size first = begin; first < begin + stride; ++first) {
      multiply_panels<Packing>(product, {first, stride, ceil_div(end - first, stride)}, inputs, 0, rows);
    }
    return;
  }
  const Size bands = ceil_div(panels, BATCH_PANELS);
  for_claimed(worker, ceil_div(rows, BATCH) * bands, [&](Size task) {
    const Size row = task / bands * BATCH, first = task % bands * BATCH_PANELS;
    multiply_panels<Packing>(product, {first, 1, min(BATCH_PANELS, panels - first)}, inputs + row * groups, row,
                             batch_rows(row));
  });
}

}  // namespace

void linear(Worker& worker, const Tensor& x, const Norm& norm, const Weight& weight, const float* bias,
            const std::int32_t* live, Size capacity, bool add, const Tensor& out) {
  if (*live < 0 || *live > capacity) return worker.fail("a product has more live rows than its input");
  if (*live == 0) return;
  with_format(weight.format,
              [&]<class Packing>(Packing) { multiply<Packing>(worker, x, norm, *live, {weight, bias, add, out}); });
}

}  // namespace longstride::ISA
