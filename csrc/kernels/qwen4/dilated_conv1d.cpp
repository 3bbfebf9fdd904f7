// The depthwise, dilated causal convolution that ends Qwen4's per-layer embedding (PLE).
#include "kernels/deepseek_v4/caches.h"

namespace longstride::ISA {

void add_dilated_conv1d(Worker& worker, const Tensor& streams, const Tensor& values, const Tensor& x,
                        const float* weight, Size kernel_size, Size dilation, const Tensor& window_cache,
                        const Layout& layout, const Tensor& out) {
  const Size num_streams = streams.num_heads;
  const Size width = streams.width;
  parallel_for(worker, *layout.num_tokens * num_streams, [&](Size task) {
    const Size token = task / num_streams;
    const Size stream = task % num_streams;
    float* sums = at(out, token, stream);
    zero_floats(sums, width);

    for (Size tap = 0; tap < kernel_size; ++tap) {
      const Size position = layout.positions[token] - (kernel_size - 1 - tap) * dilation;
      if (position < 0) continue;
      const float* input = read_window(x, window_cache, layout, token, position) + stream * width;
      const float* tap_weight = weight + (tap * num_streams + stream) * width;
      for (Size c = 0; c < width; c += LANES)
        store(sums + c, fma(load(input + c), load(tap_weight + c), load(sums + c)));
    }

    for (Size c = 0; c < width; c += LANES) {
      const VecF update = load(at(values, token, stream) + c) + silu(load(sums + c));
      store(sums + c, load(at(streams, token, stream) + c) + update);
    }
  });
}

}  // namespace longstride::ISA
