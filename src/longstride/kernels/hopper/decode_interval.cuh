// The intervals of 16 tokens in which recurrent layers decode (triton/gdn/recurrent.py), and their matrices.
#pragma once
#include "recurrent.cuh"

constexpr int INTERVAL = 16;

template <class Update>
struct DecodeArguments {
  WorkList rows;
  Update* buffered;  // [slots, RING_SIZE, value heads]
};

// An interval's tokens before `begin` are buffered, those from there to `end` are new, and the rest are zeros.
struct NewTokens {
  int begin;
  int end;

  DEVICE bool contains(int token) const { return token >= begin && token < end; }
};

// In a 16 x 16 matrix, element 4n + 2h + e of a thread is row lane / 4 + 8h and column 8n + 2 * (lane % 4) + e.
using Matrix = float[8];
DEVICE int row_of(int element) { return lane_index() / 4 + 8 * (element / 2 % 2); }
DEVICE int column_of(int element) { return 8 * (element / 4) + 2 * (lane_index() % 4) + element % 2; }

// acc += left @ right^T, in half n of the columns. Both operands are laid out as left operands.
DEVICE void multiply_half(float* acc, const u32 (&left)[4], const u32 (&right)[4], int n) {
  u32 columns[2] = {right[n], right[n + 2]};
  mma_m16n8k16(acc + 4 * n, left, columns);
}

// Loads the transpose of 16 tokens by 16 dimensions, as a left operand.
template <int ROW_PITCH>
DEVICE void load_transposed(u32 (&fragments)[4], const u16 (&tokens)[INTERVAL][ROW_PITCH], int first_dim) {
  int token = lane_index() % 8 + 8 * (lane_index() / 16);
  load_four_matrices_transposed(fragments, &tokens[token][first_dim + 8 * (lane_index() / 8 % 2)]);
}

// A work item's row, as it is stored. It may be loaded far ahead, as nothing is computed on it until it is needed.
struct RowRecord {
  int slot, first_token, position, length, prompt_length, num_drafts, num_accepted;

  DEVICE RowRecord(const WorkList& rows, int item) {
    Span row = rows[item / NUM_V_HEADS];
    slot = row.slot();
    first_token = row.first_token();
    position = row.position();
    length = row.num_remaining();
    prompt_length = row.prompt_length();
    num_drafts = row.num_drafts();
    num_accepted = row.num_accepted();
  }
};

// One interval of one work item. Its bounds count tokens from the end of the prompt.
struct Interval {
  int head;
  int slot;
  int start;
  int row_start;
  int row_end;
  int stored_start;  // the item leaves the state as it is here
  int first_token;   // of the row
  bool has_state;

  // The item's first interval, at whose start the stored state is.
  DEVICE Interval(const RowRecord& row, int item)
      : head(item % NUM_V_HEADS), slot(row.slot), first_token(row.first_token) {
    row_start = row.position - row.prompt_length;
    row_end = row_start + row.length;
    start = (row_start - row.num_accepted) & -INTERVAL;
    stored_start = (row_end - row.num_drafts) & -INTERVAL;
    has_state = row.prompt_length + start > 0;
  }

  DEVICE int end() const { return start + INTERVAL; }
  DEVICE NewTokens new_tokens() const { return {max(row_start - start, 0), min(row_end - start, INTERVAL)}; }
  DEVICE int token(int offset) const { return first_token + start + offset - row_start; }

  template <class Update>
  DEVICE Update& buffered(const DecodeArguments<Update>& decode, int offset) const {
    return decode.buffered[(i64(slot) * RING_SIZE + (start + offset) % RING_SIZE) * NUM_V_HEADS + head];
  }
};

// Scales each token's values, and decays them from its position to the interval's end. Lane t holds token t's `g`.
DEVICE void decay_to_interval_end(u32 (&rounded)[1][4], const u32 (&values)[4], const float (&scales)[INTERVAL],
                                  float g, float g_last) {
  Matrix decayed;
  UNROLL
  for (int element = 0; element < 8; ++element) {
    int token = column_of(element);
    float factor = fast_exp(g_last - __shfl_sync(~0u, g, token)) * scales[token];
    decayed[element] = unpack_half(values[element / 2], element % 2) * factor;
  }
  round_to_fragments(rounded, decayed);
}
