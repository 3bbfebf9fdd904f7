// Qwen4's gated residual streams: mixing them into a sublayer's input, and adding its output to each of them.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void mix_streams(Worker& worker, const Tensor& x, const Tensor& gate_logits, const RowCount& num_tokens,
                 const Tensor& out) {
  constexpr Size COLUMNS_PER_PIECE = 256;
  parallel_for_2d(
      worker, checked_count(worker, num_tokens), x.width, COLUMNS_PER_PIECE, [&](Size token, Range columns) {
        for (Size c = columns.begin; c < columns.end; c += LANES) {
          VecF sum{};
          for (Size stream = 0; stream < x.num_heads; ++stream) {
            sum = fma(sigmoid(load(at(gate_logits, token, stream) + c)), load(at(x, token, stream) + c), sum);
          }
          store(at(out, token) + c, sum);
        }
      });
}

void inject_and_norm(Worker& worker, const Tensor& streams, const Tensor& layer_output, const Tensor& gate_logits,
                     const RMSNorm& norm, const RowCount& num_tokens, const Tensor& new_streams, const Tensor& out) {
  const Size num_streams = streams.num_heads;
  const Size width = streams.width;
  parallel_for(worker, checked_count(worker, num_tokens) * num_streams, [&](Size task) {
    const Size token = task / num_streams;
    const Size stream = task % num_streams;
    const float* x = at(streams, token, stream);
    const float* update = at(layer_output, token);
    const VecF gate = 2.f * sigmoid(splat(at(gate_logits, token)[stream]));
    float* sum = at(new_streams, token, stream);
    for (Size c = 0; c < width; c += LANES) store(sum + c, fma(load(update + c), gate, load(x + c)));

    const float inv_rms = inverse_rms(sum, width, norm.eps);
    const float* weight = norm.weight + stream * width;
    float* to = at(out, token, stream);
    for (Size c = 0; c < width; c += LANES) store(to + c, load(sum + c) * inv_rms * load(weight + c));
  });
}

}  // namespace longstride::ISA
