// Derives the step's metadata from its rows: the row starts, and each token's row, position, id and slot mapping.
#include "kernels/attention/kv_cache.h"
#include "kernels/common/kernel.h"

namespace longstride::ISA {
namespace {

// Other kernels index memory by what is checked here.
bool rows_fit_layout(const Layout& layout, Size num_rows) {
  const Rows& rows = layout.rows;
  const Size max_model_len = layout.sequences.max_model_len;
  Size num_tokens = 0;
  Size num_outputs = 0;
  for (Size row = 0; row < num_rows; ++row) {
    const Size position = rows.position[row];
    const Size length = rows.length[row];
    if (rows.slot[row] >= layout.sequences.num_slots || position < 0 || length < 1) return false;
    if (position + length > max_model_len || rows.prompt_length[row] > max_model_len) return false;
    if (rows.num_outputs[row] < 0 || rows.num_outputs[row] > length) return false;
    if (rows.num_drafts[row] < 0 || rows.num_drafts[row] >= length || rows.num_accepted[row] < 0) return false;
    num_tokens += length;
    num_outputs += rows.num_outputs[row];
  }
  return num_tokens <= layout.max_tokens && num_outputs <= layout.max_outputs;
}

// Returns a token's index in the KV cache, or -1 if another rank holds it.
INLINE Size cache_index_of(const Sequences& sequences, Size slot, Size position) {
  if (!is_local_position(sequences, position)) return -1;
  const Size local_position = position / sequences.dcp_size;
  const Size page = slot_pages(sequences, slot)[local_position / KV_PAGE_SIZE];
  return page * KV_PAGE_SIZE + local_position % KV_PAGE_SIZE;
}

INLINE void write_padding(const Layout& layout, Size num_rows, Size num_tokens, Size num_outputs) {
  for (Size row = num_rows; row < layout.max_rows; ++row) layout.query_start_loc[row] = num_tokens;
  for (Size output = num_outputs; output < layout.max_outputs; ++output) layout.logits_indices[output] = -1;
  for (Size token = num_tokens; token < layout.max_tokens; ++token) {
    layout.token_row[token] = -1;
    layout.slot_mapping[token] = -1;
    layout.positions[token] = 0;
    layout.input_ids[token] = 0;
  }
}

}  // namespace

void prepare_metadata(Worker& worker, const Layout& layout) {
  if (worker.index != 0) return;

  Size num_rows = 0;
  while (num_rows < layout.max_rows && layout.rows.slot[num_rows] >= 0) ++num_rows;
  if (!rows_fit_layout(layout, num_rows)) {
    worker.fail("the step's rows do not fit its layout");
    num_rows = 0;
  }

  Size token = 0;
  Size output = 0;
  for (Size row = 0; row < num_rows; ++row) {
    const Size slot = layout.rows.slot[row];
    const Size end = end_position(layout, row);
    layout.query_start_loc[row] = token;
    for (Size position = layout.rows.position[row]; position < end; ++position) {
      layout.token_row[token] = row;
      layout.positions[token] = position;
      layout.input_ids[token] = slot_tokens(layout.sequences, slot)[position];
      layout.slot_mapping[token] = cache_index_of(layout.sequences, slot, position);
      if (end - position <= layout.rows.num_outputs[row]) layout.logits_indices[output++] = token;
      ++token;
    }
  }

  *layout.num_rows = num_rows;
  *layout.num_tokens = token;
  *layout.num_outputs = output;
  write_padding(layout, num_rows, token, output);
}

}  // namespace longstride::ISA
