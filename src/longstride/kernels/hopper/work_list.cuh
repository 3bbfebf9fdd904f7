// Reads the work lists of triton/work_lists.py, which gives the RECORD_ offsets.
//
// The lists are complete before any layer's kernel starts, so they are read ahead of the PDL wait, past the L1 cache.
#pragma once
#include "ptx.cuh"

constexpr int CHUNK_SIZE = 64;
constexpr int PAGE_SIZE = CHUNK_SIZE;

// Consecutive tokens of one row.
struct Span {
  const int* record;

  DEVICE int first_token() const { return __ldcg(record + RECORD_FIRST_TOKEN); }
  DEVICE int position() const { return __ldcg(record + RECORD_POSITION); }
  DEVICE int num_remaining() const { return __ldcg(record + RECORD_NUM_REMAINING); }
  DEVICE int slot() const { return __ldcg(record + RECORD_SLOT); }
  DEVICE int prompt_length() const { return __ldcg(record + RECORD_PROMPT_LENGTH); }
  DEVICE int decode_index() const { return __ldcg(record + RECORD_DECODE_INDEX); }
  DEVICE int num_drafts() const { return __ldcg(record + RECORD_NUM_DRAFTS); }
  DEVICE int num_accepted() const { return __ldcg(record + RECORD_NUM_ACCEPTED); }
};

struct WorkList {
  const int* records;

  DEVICE int size() const { return __ldcg(records); }
  DEVICE int max_position() const { return __ldcg(records + HEADER_MAX_POSITION); }
  DEVICE Span operator[](int index) const { return {records + (1 + index) * RECORD_SIZE}; }
};

// A chunk ends with its row, or at the next position that is a multiple of CHUNK_SIZE.
DEVICE int chunk_length(int position, int num_remaining) {
  return min(num_remaining, CHUNK_SIZE - position % CHUNK_SIZE);
}

// Whether a block without work may exit at once. One must wait, since the next kernel waits for this one alone.
DEVICE bool is_spare_block(int num_items) { return blockIdx.x > 0 && blockIdx.x >= num_items; }
