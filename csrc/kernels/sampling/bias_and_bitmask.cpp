// Applies each output's logit bias, and then its grammar's token bitmask.
#include "kernels/common/kernel.h"

namespace longstride::ISA {
namespace {

// `token_ids` ends early with a -1. Returns false at an id that is outside the logits.
INLINE bool add_logit_bias(float* logits, Size vocab_size, const std::int32_t* token_ids, const float* biases,
                           Size width) {
  for (Size i = 0; i < width && token_ids[i] >= 0; ++i) {
    if (token_ids[i] >= vocab_size) return false;
    logits[token_ids[i]] += biases[i];
  }
  return true;
}

INLINE void apply_token_bitmask(float* logits, Size vocab_size, const std::uint32_t* bitmask) {
  const VecU lane_bits = (VecU{} + 1) << VecU(lane_indices());
  for (Size i = 0; i < vocab_size; i += LANES) {
    const VecU allowed = lane_bits & (bitmask[i / 32] >> i % 32);
    store_partial(logits + i, vocab_size - i, allowed != 0 ? load_partial(logits + i, vocab_size - i) : splat(-INF));
  }
}

}  // namespace

void apply_bias_and_bitmask(Worker& worker, const Tensor& logits, const BiasAndBitmask& tables,
                            const RowCount& num_rows) {
  const Size vocab_size = logits.width;
  parallel_for(worker, checked_count(worker, num_rows), [&](Size row) {
    const Size bitmask_index = tables.bitmask_indices[row];
    const Size bias_index = tables.bias_indices[row];
    if (bitmask_index >= tables.num_bitmasks || bias_index >= tables.num_bias_rows) {
      return worker.fail("a bitmask or a logit bias is outside its table");
    }

    if (bias_index >= 0) {
      const Size offset = bias_index * tables.bias_width;
      const bool valid = add_logit_bias(at(logits, row), vocab_size, tables.bias_token_ids + offset,
                                        tables.biases + offset, tables.bias_width);
      if (!valid) return worker.fail("a token id is outside the logits");
    }
    if (bitmask_index >= 0) {
      apply_token_bitmask(at(logits, row), vocab_size, tables.bitmasks + bitmask_index * ceil_div(vocab_size, 32));
    }
  });
}

}  // namespace longstride::ISA
