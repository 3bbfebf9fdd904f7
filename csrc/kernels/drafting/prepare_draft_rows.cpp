// Writes a draft step's rows from each slot's anchor, so that the host need not know how many drafts were accepted.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void prepare_draft_rows(Worker& worker, const Rows& source_rows, Size num_source_rows, const Layout& layout,
                        Size offset, Size length, Size num_outputs, Size fill_token) {
  if (worker.index != 0) return;
  const Sequences& sequences = layout.sequences;
  const Rows& rows = layout.rows;

  for (Size row = 0; row < layout.max_rows; ++row) {
    const Size slot = row < num_source_rows ? source_rows.slot[row] : -1;
    if (slot >= sequences.num_slots) return worker.fail("a slot is outside the tables");

    const bool is_padding = slot < 0;
    const Size position = is_padding ? 0 : sequences.anchors[slot].position + offset;
    if (!is_padding && (position < 0 || position + length > sequences.max_model_len)) {
      return worker.fail("a draft row is outside the context");
    }

    rows.slot[row] = slot;
    rows.position[row] = position;
    rows.length[row] = is_padding ? 0 : length;
    rows.prompt_length[row] = is_padding ? 0 : source_rows.prompt_length[row];
    rows.num_outputs[row] = is_padding ? 0 : num_outputs;
    rows.num_drafts[row] = 0;
    rows.num_accepted[row] = 0;
    layout.anchor_indices[row] = is_padding ? 0 : sequences.anchors[slot].step_index;

    if (!is_padding && fill_token >= 0) {
      for (Size i = 1; i < length; ++i) slot_tokens(sequences, slot)[position + i] = fill_token;
    }
  }
}

}  // namespace longstride::ISA
