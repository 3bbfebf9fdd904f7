// Settles a step's drafts, and stages the rows of a draft step from where that left each request.
#include "kernels/kernels.h"

namespace longstride::ISA {

void accept(Worker& worker, const Sample* samples, const Layout& layout) {
  if (worker.index != 0) return;
  const Sequences& sequences = layout.sequences;
  for (Size row = 0; row < *layout.live_rows; ++row) {
    const Size slot = layout.row_slot[row], position = layout.row_position[row], length = layout.row_length[row];
    const Size end = position + length;
    if (end >= sequences.context) return worker.fail("a row leaves no room for its next token");
    std::int32_t* tokens = sequences.tokens + slot * sequences.context;
    samples += layout.row_outputs[row];
    if (layout.row_outputs[row] > layout.row_drafts[row] && end >= layout.row_prompt_length[row]) {
      const auto chosen = [&](Size place) { return samples[place - end - 1].token; };
      Size anchor = end - layout.row_drafts[row];
      while (anchor < end && tokens[anchor] == chosen(anchor)) ++anchor;
      tokens[anchor] = chosen(anchor);
      sequences.anchors[2 * slot] = anchor;
      sequences.anchors[2 * slot + 1] = layout.query_start_loc[row] + anchor - 1 - position;
    }
    __builtin_memcpy(layout.next_token_ids + layout.query_start_loc[row], tokens + position + 1,
                     length * sizeof *tokens);
  }
}

void follow(Worker& worker, const std::int32_t* slots, const std::int32_t* prompt_lengths, Size rows,
            const Layout& layout, Size shift, Size length, Size outputs, Size fill) {
  if (worker.index != 0) return;
  const Sequences& sequences = layout.sequences;
  for (Size row = 0; row < layout.max_rows; ++row) {
    const Size slot = row < rows ? slots[row] : -1;
    if (slot >= sequences.slots) return worker.fail("a slot is outside the tables");
    const bool live = slot >= 0;
    const Size position = live ? sequences.anchors[2 * slot] + shift : 0;
    if (live && (position < 0 || position + length > sequences.context))
      return worker.fail("a draft row is outside the context");
    layout.row_slot[row] = slot;
    layout.row_position[row] = position;
    layout.row_length[row] = live * length;
    layout.row_prompt_length[row] = live ? prompt_lengths[row] : 0;
    layout.row_outputs[row] = live * outputs;
    layout.row_drafts[row] = layout.row_accepted[row] = 0;
    layout.anchor_indices[row] = live ? sequences.anchors[2 * slot + 1] : 0;
    for (Size i = 1; live && fill >= 0 && i < length; ++i)
      sequences.tokens[slot * sequences.context + position + i] = fill;
  }
}

}  // namespace longstride::ISA
