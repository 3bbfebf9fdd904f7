// The short causal convolution of a Gated DeltaNet layer.
#include "kernels/kernels.h"

namespace longstride::ISA {

void convolve(Worker& worker, const Tensor& x, const float* taps, const Tensor& state, const Layout& layout,
              const Tensor& out) {
  constexpr Size TAPS = 4, STRIP = 16;  // a thread's channels are whole cache lines
  const Range strips = worker.share(ceil_div(x.size, STRIP));
  const Size begin = strips.begin * STRIP, end = min(strips.end * STRIP, x.size);
  if (begin >= end || !drafts_fit(worker, layout, state.heads - (TAPS - 1))) return;
  for (Size row = 0; row < *layout.live_rows; ++row) {
    const Size slot = layout.row_slot[row], start = layout.query_start_loc[row], length = layout.row_length[row];
    const Size drafts = layout.row_drafts[row], window_end = layout.row_accepted[row] + TAPS - 1;
    const auto input = [&](Size i) { return i < 0 ? at(state, slot, window_end + i) : at(x, start + i); };
    const Size bytes = (end - begin) * sizeof(float);
    for (Size i = 1; i < TAPS && layout.row_position[row] == 0; ++i) __builtin_memset(input(-i) + begin, 0, bytes);
    for (Size i = 0; i < length; ++i) {
      const float* window[TAPS] = {input(i - 3), input(i - 2), input(i - 1), input(i)};
      float* to = at(out, start + i);
      for (Size c = begin; c < end; c += LANES) {
        F sum{};
        UNROLL for (Size tap = 0; tap < TAPS; ++tap) {
          sum = fma(load_some(window[tap] + c, end - c), load_some(taps + tap * x.size + c, end - c), sum);
        }
        store_some(to + c, end - c, silu(sum));
      }
    }
    for (Size i = 0, kept = TAPS - 1 + drafts; i < kept; ++i)
      __builtin_memcpy(at(state, slot, i) + begin, input(length - kept + i) + begin, bytes);
  }
}

}  // namespace longstride::ISA
