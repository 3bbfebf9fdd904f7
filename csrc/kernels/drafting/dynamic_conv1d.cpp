// A depthwise causal convolution that stays inside each row. Its weights are a fixed one for each channel, plus one
// that each token brings for each group of channels.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

// `dynamic_weight` is [tokens, kernel size, groups].
void dynamic_conv1d(Worker& worker, const Tensor& x, const float* base_weight, const Tensor& dynamic_weight,
                    const Layout& layout, bool accumulate, const Tensor& out) {
  const Size kernel_size = dynamic_weight.num_heads;
  const Size num_groups = dynamic_weight.width;
  const Size group_size = x.width / num_groups;

  parallel_for(worker, *layout.num_tokens, [&](Size token) {
    const Size index_in_row = token - layout.query_start_loc[layout.token_row[token]];
    if (!accumulate) zero_floats(at(out, token), x.width);

    for (Size lag = 0; lag < min(kernel_size, index_in_row + 1); ++lag) {
      for (Size group = 0; group < num_groups; ++group) {
        const Size first_channel = group * group_size;
        const float* base = base_weight + lag * x.width + first_channel;
        const float dynamic = at(dynamic_weight, token, lag)[group];
        const float* input = at(x, token - lag) + first_channel;
        float* to = at(out, token) + first_channel;
        fill_row(to, group_size, [&](Size i, Size remaining) {
          const VecF weights = load_partial(base + i, remaining) + dynamic;
          return fma(weights, load_partial(input + i, remaining), load_partial(to + i, remaining));
        });
      }
    }
  });
}

}  // namespace longstride::ISA
