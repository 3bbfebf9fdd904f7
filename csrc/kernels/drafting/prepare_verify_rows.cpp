// Completes the rows that the host scheduled before it had seen the previous step: where each starts, and its draft
// tokens.
#include "kernels/common/kernel.h"

namespace longstride::ISA {
namespace {

// The columns of a row's draft source, as in Python's `DraftSourceColumn`.
enum Column { NUM_MODEL_DRAFTS, FIRST_SAMPLE, SAMPLE_STRIDE, LOOKAHEAD };

}  // namespace

void prepare_verify_rows(Worker& worker, const IndexMatrix& draft_sources, const IndexMatrix& sampled_ids,
                         const Layout& layout) {
  if (worker.index != 0) return;
  const Sequences& sequences = layout.sequences;
  const Rows& rows = layout.rows;

  for (Size row = 0; row < layout.max_rows && rows.slot[row] >= 0; ++row) {
    const Size slot = rows.slot[row];
    const Size num_drafts = rows.num_drafts[row];
    const Size uploaded_anchor = end_position(layout, row) - num_drafts - 1;
    if (slot >= sequences.num_slots) return worker.fail("a slot is outside the tables");

    Size shift = 0;
    if (rows.num_accepted[row] < 0) {
      shift = sequences.anchors[slot].position - uploaded_anchor;
      rows.position[row] += shift;
      rows.num_accepted[row] = shift;
    }
    if (num_drafts <= 0) continue;

    const bool fits_context = uploaded_anchor >= 0 && end_position(layout, row) <= sequences.max_model_len;
    if (shift < 0 || !fits_context || LOOKAHEAD + shift + num_drafts >= draft_sources.width) {
      return worker.fail("a verify row is outside the context or its lookahead");
    }
    const std::int32_t* source = at(draft_sources, row);
    const std::int32_t* lookahead = source + LOOKAHEAD;
    std::int32_t* tokens = slot_tokens(sequences, slot) + uploaded_anchor;
    const bool has_come_true = __builtin_memcmp(tokens, lookahead, (shift + 1) * sizeof *tokens) == 0;

    for (Size draft = 0; draft < num_drafts; ++draft) {
      std::int32_t token = lookahead[shift + 1 + draft];
      if (!has_come_true && draft < source[NUM_MODEL_DRAFTS]) {
        const Size sample = source[FIRST_SAMPLE] + draft * source[SAMPLE_STRIDE];
        if (sample < 0 || sample >= sampled_ids.num_rows) return worker.fail("a draft token is outside the samples");
        token = *at(sampled_ids, sample);
      }
      if (token >= 0) tokens[shift + 1 + draft] = token;
    }
  }
}

}  // namespace longstride::ISA
