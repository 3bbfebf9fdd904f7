// The acceptance step of speculative decoding (Leviathan, Kalman and Matias, "Fast Inference from Transformers via
// Speculative Decoding", 2023).
//
// A draft token is accepted if it equals the token that the target sampled for its position, so the output is that of
// plain decoding. The sample after the last accepted token becomes the slot's anchor. This takes the place of
// vLLM's rejection sampler.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void accept_drafts(Worker& worker, const SampleRecords& samples, const std::int32_t* max_accepted,
                   const Layout& layout) {
  if (worker.index != 0) return;
  const Rows& rows = layout.rows;

  Size last_output = -1;
  for (Size row = 0; row < *layout.num_rows; ++row) {
    const Size slot = rows.slot[row];
    const Size position = rows.position[row];
    const Size length = rows.length[row];
    const Size end = position + length;
    const Size first_token = layout.query_start_loc[row];
    if (end >= layout.sequences.max_model_len) return worker.fail("a row leaves no room for its next token");
    std::int32_t* tokens = slot_tokens(layout.sequences, slot);
    last_output += rows.num_outputs[row];

    const bool generates = rows.num_outputs[row] > rows.num_drafts[row] && end >= rows.prompt_length[row];
    if (generates) {
      // The row's last output is the sample for position `end`.
      const auto sampled_at = [&](Size p) { return samples.token[(last_output - (end - p)) * samples.stride]; };
      Size anchor = end - rows.num_drafts[row];
      const Size last_anchor = max_accepted[row] < rows.num_drafts[row] ? anchor + max_accepted[row] : end;
      while (anchor < last_anchor && tokens[anchor] == sampled_at(anchor)) ++anchor;
      tokens[anchor] = sampled_at(anchor);
      layout.sequences.anchors[slot].position = anchor;
      layout.sequences.anchors[slot].step_index = first_token + anchor - 1 - position;
    }
    __builtin_memcpy(layout.next_token_ids + first_token, tokens + position + 1, length * sizeof *tokens);
  }
}

}  // namespace longstride::ISA
