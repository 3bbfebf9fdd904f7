// What every kernel includes: its own declaration, vectors, parallel loops, and access to its arguments.
#pragma once

#include "kernels/common/parallel.h"
#include "ops.h"
#include "simd/functions.h"

namespace longstride::ISA {

#define DECLARE_OP(name) signature::name name;
LONGSTRIDE_WEIGHT_OPS(DECLARE_OP)
LONGSTRIDE_OTHER_OPS(DECLARE_OP)
#undef DECLARE_OP

// Points to tensor[token, head, 0].
INLINE float* at(const Tensor& tensor, Size token, Size head = 0) {
  return tensor.data + token * tensor.token_stride + head * tensor.head_stride;
}

// Points to matrix[row, 0].
INLINE std::int32_t* at(const IndexMatrix& matrix, Size row) { return matrix.data + row * matrix.row_stride; }

// Returns tensor[first_token:].
INLINE Tensor slice_from(Tensor tensor, Size first_token) {
  tensor.data = at(tensor, first_token);
  return tensor;
}

// Returns the count. If that is out of bounds, it fails the program and returns 0.
INLINE Size checked_count(Worker& worker, const RowCount& count) {
  if (*count.value >= 0 && *count.value <= count.capacity) return *count.value;
  worker.fail("the number of tokens is outside the rows of a matrix");
  return 0;
}

INLINE Size slot_of_token(const Layout& layout, Size token) { return layout.rows.slot[layout.token_row[token]]; }

// Returns the position after a row's last token.
INLINE Size end_position(const Layout& layout, Size row) { return layout.rows.position[row] + layout.rows.length[row]; }

INLINE std::int32_t* slot_tokens(const Sequences& sequences, Size slot) {
  return sequences.tokens + slot * sequences.max_model_len;
}

INLINE const std::int32_t* slot_pages(const Sequences& sequences, Size slot) {
  return sequences.page_table + slot * sequences.pages_per_slot;
}

// Fills a row a vector at a time, with compute(column, the number of columns from there on).
INLINE void fill_row(float* row, Size width, auto compute) {
  for (Size column = 0; column < width; column += LANES) {
    store_partial(row + column, width - column, compute(column, width - column));
  }
}

INLINE void copy_floats(float* to, const float* from, Size count) { __builtin_memcpy(to, from, count * sizeof(float)); }
INLINE void zero_floats(float* to, Size count) { __builtin_memset(to, 0, count * sizeof(float)); }

// Added to the stride of a scratch matrix, this spreads its rows over the sets of the L1 cache.
constexpr Size ROW_PADDING = FLOATS_PER_CACHE_LINE;

}  // namespace longstride::ISA
