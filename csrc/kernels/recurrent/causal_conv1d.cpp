// The short, depthwise causal convolution of a Gated DeltaNet or Mamba-2 layer, followed by SiLU.
//
// Each thread takes some channels of every row. A row leaves in the conv state the three inputs before its draft
// tokens, and then theirs, so the next row finds its own three at the offset of the number that were accepted.
#include "kernels/recurrent/drafts.h"

namespace longstride::ISA {

void causal_conv1d(Worker& worker, const Tensor& x, const float* weight, const float* bias, const Tensor& conv_state,
                   const Layout& layout, const Tensor& out) {
  constexpr Size KERNEL_SIZE = 4;
  constexpr Size HISTORY = KERNEL_SIZE - 1;

  // A thread's channels are whole cache lines.
  const Range lines = worker.static_range(ceil_div(x.width, FLOATS_PER_CACHE_LINE));
  const Size begin = lines.begin * FLOATS_PER_CACHE_LINE;
  const Size end = min(lines.end * FLOATS_PER_CACHE_LINE, x.width);
  if (begin >= end) return;
  const Size state_length = conv_state.num_heads;
  if (!check_drafts_fit(worker, layout, state_length - HISTORY)) return;

  for (Size row = 0; row < *layout.num_rows; ++row) {
    const Size slot = layout.rows.slot[row];
    const Size first_token = layout.query_start_loc[row];
    const Size length = layout.rows.length[row];
    const Size history_end = layout.rows.num_accepted[row] + HISTORY;
    // A negative index is a token before the row.
    const auto input = [&](Size i) { return i < 0 ? at(conv_state, slot, history_end + i) : at(x, first_token + i); };

    if (layout.rows.position[row] == 0) {
      for (Size i = -HISTORY; i < 0; ++i) zero_floats(input(i) + begin, end - begin);
    }

    for (Size i = 0; i < length; ++i) {
      const float* inputs[KERNEL_SIZE] = {input(i - 3), input(i - 2), input(i - 1), input(i)};
      float* to = at(out, first_token + i);
      for (Size channel = begin; channel < end; channel += LANES) {
        const Size remaining = end - channel;
        VecF sum = bias ? load_partial(bias + channel, remaining) : VecF{};
        UNROLL
        for (Size k = 0; k < KERNEL_SIZE; ++k) {
          const VecF weights = load_partial(weight + k * x.width + channel, remaining);
          sum = fma(load_partial(inputs[k] + channel, remaining), weights, sum);
        }
        store_partial(to + channel, remaining, silu(sum));
      }
    }

    const Size num_kept = HISTORY + layout.rows.num_drafts[row];
    for (Size i = 0; i < num_kept; ++i) {
      copy_floats(at(conv_state, slot, i) + begin, input(length - num_kept + i) + begin, end - begin);
    }
  }
}

}  // namespace longstride::ISA
