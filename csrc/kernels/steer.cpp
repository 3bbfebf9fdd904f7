// Biases and masks on logits.
#include "kernels/kernels.h"

namespace longstride::ISA {

void steer(Worker& worker, const Tensor& logits, const Steering& steering, const Live& live) {
  const Size size = logits.size;
  const U lane_bits = (U{} + 1) << U(lane_numbers());
  for_live(worker, live, [&](Size output) {
    const Size mask = steering.output_mask[output], biases = steering.output_biases[output];
    if (mask >= steering.mask_rows || biases >= steering.bias_rows)
      return worker.fail("a mask or a bias is outside its table");
    float* row = at(logits, output);
    for (Size i = biases * steering.width; biases >= 0 && i < (biases + 1) * steering.width && steering.ids[i] >= 0;
         ++i) {
      if (steering.ids[i] >= size) return worker.fail("a token id is outside the logits");
      row[steering.ids[i]] += steering.biases[i];
    }
    if (mask < 0) return;
    const std::uint32_t* words = steering.masks + mask * ceil_div(size, 32);
    for (Size i = 0; i < size; i += LANES) {
      const U allowed = lane_bits & words[i / 32] >> i % 32;
      store_some(row + i, size - i, allowed != 0 ? load_some(row + i, size - i) : splat(-INF));
    }
  });
}

}  // namespace longstride::ISA
