// The GEMM of a gated weight whose gate and up projections have different formats.
//
// A panel of such a weight is a panel of each half. A few at a time, both halves write their plain sums to a buffer.
// Those are then paired as the sums of a gated weight would be, and go through the usual epilogue.
#include "kernels/gemm/epilogue.h"

namespace longstride::ISA {
namespace {

constexpr Size PANELS_PER_PASS = NUM_PREFETCH_STREAMS;
using HalfSums = float[BLOCK_M][PANELS_PER_PASS * PANEL_WIDTH];

void multiply_half(Weight half, const std::byte* activations, Size num_rows, Range panels, HalfSums& sums) {
  const Size num_panels = panels.end - panels.begin;
  half.data += panels.begin * bytes_per_panel(half);
  half.out_features = num_panels * PANEL_WIDTH;
  const Tensor out{.data = sums[0],
                   .num_heads = 1,
                   .width = half.out_features,
                   .token_stride = PANELS_PER_PASS * PANEL_WIDTH,
                   .head_stride = 0};
  gemm({.weight = half, .activations = activations, .num_rows = num_rows, .out = out, .accumulate = false},
       {0, num_panels});
}

}  // namespace

void gemm_in_halves(const Gemm& args, Range panels) {
  const Weight gate = select_half(args.weight, args.weight);
  const Weight up = select_half(args.weight, args.weight.up);
  const std::byte* up_activations = args.activations + args.num_rows * packed_row_bytes(gate);

  for (Size first = panels.begin; first < panels.end; first += PANELS_PER_PASS) {
    const Range pass{first, min(first + PANELS_PER_PASS, panels.end)};
    alignas(CACHE_LINE) HalfSums gate_sums;
    alignas(CACHE_LINE) HalfSums up_sums;
    multiply_half(gate, args.activations, args.num_rows, pass, gate_sums);
    multiply_half(up, up_activations, args.num_rows, pass, up_sums);

    for (Size vector = 0; vector < 2 * (pass.end - pass.begin); ++vector) {
      alignas(CACHE_LINE) float sums[BLOCK_M][PANEL_WIDTH];
      for (Size row = 0; row < args.num_rows; ++row) {
        store(sums[row], load(gate_sums[row] + vector * LANES));
        store(sums[row] + LANES, load(up_sums[row] + vector * LANES));
      }
      epilogue(args, {.first = 2 * first + vector, .stride = 1, .count = 1}, sums[0]);
    }
  }
}

}  // namespace longstride::ISA
