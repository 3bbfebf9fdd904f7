// Derives each token's place from the step's rows.
#include "kernels/cache.h"
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

// Other kernels index memory by what is checked here.
bool rows_fit(const Layout& layout, Size rows) {
  Size tokens = 0, outputs = 0;
  for (Size row = 0; row < rows; ++row) {
    const Size position = layout.row_position[row], length = layout.row_length[row];
    if (layout.row_slot[row] >= layout.sequences.slots || position < 0 || length < 1) return false;
    if (position + length > layout.sequences.context || layout.row_prompt_length[row] > layout.sequences.context)
      return false;
    if (layout.row_outputs[row] < 0 || layout.row_outputs[row] > length) return false;
    if (layout.row_drafts[row] < 0 || layout.row_drafts[row] >= length || layout.row_accepted[row] < 0) return false;
    tokens += length;
    outputs += layout.row_outputs[row];
  }
  return tokens <= layout.max_tokens && outputs <= layout.max_outputs;
}

}  // namespace

void locate(Worker& worker, const Layout& layout) {
  if (worker.index != 0) return;
  const Sequences& sequences = layout.sequences;
  Size rows = 0, token = 0, output = 0;
  while (rows < layout.max_rows && layout.row_slot[rows] >= 0) ++rows;
  if (!rows_fit(layout, rows)) {
    worker.fail("the step's rows do not fit its layout");
    rows = 0;
  }
  for (Size row = 0; row < rows; ++row) {
    const Size slot = layout.row_slot[row], end = layout.row_position[row] + layout.row_length[row];
    layout.query_start_loc[row] = token;
    for (Size position = layout.row_position[row]; position < end; ++position, ++token) {
      layout.token_row[token] = row;
      layout.positions[token] = position;
      layout.token_id[token] = sequences.tokens[slot * sequences.context + position];
      const Size place = position / sequences.shards,
                 page = sequences.pages[slot * sequences.pages_per_slot + place / PAGE];
      layout.slot_mapping[token] = holds(sequences, position) ? page * PAGE + place % PAGE : -1;
      if (end - position <= layout.row_outputs[row]) layout.logits_indices[output++] = token;
    }
  }
  *layout.live_rows = rows;
  *layout.num_tokens = token;
  *layout.num_outputs = output;
  for (; rows < layout.max_rows; ++rows) layout.query_start_loc[rows] = token;
  for (; output < layout.max_outputs; ++output) layout.logits_indices[output] = -1;
  for (; token < layout.max_tokens; ++token) {
    layout.token_row[token] = layout.slot_mapping[token] = -1;
    layout.positions[token] = layout.token_id[token] = 0;
  }
}

}  // namespace longstride::ISA
