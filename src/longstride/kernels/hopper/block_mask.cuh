// Makes prefill attention sparse, by the masks of triton/qwen4/block_masks.py. They cover a sequence's first
// NUM_MASK_PAGES pages, in blocks of MASK_BLOCK_SIZE keys. Attention is dense if NUM_MASK_PAGES is 0.
#pragma once
#include "attention.cuh"

constexpr bool IS_SPARSE = NUM_MASK_PAGES > 0;

// Walks the masks of a thread's two queries, and loads each a page ahead.
class BlockMask {
 public:
  DEVICE BlockMask(const u32* masks, int token) : next_(masks + i64(token) * NUM_MASK_PAGES) {
    if constexpr (IS_SPARSE) load();
  }

  // Masks the scores of the next page.
  DEVICE void apply(Scores& scores) {
    if constexpr (!IS_SPARSE) return;
    int lane_block = 2 * (lane_index() % 4) / MASK_BLOCK_SIZE;
    u32 words[2] = {words_[0] >> lane_block, words_[1] >> lane_block};
    load();

    UNROLL
    for (int i = 0; i < PAGE_SIZE / 2; ++i) {
      u32 bit = 1u << (8 * (i / 4) / MASK_BLOCK_SIZE);
      if (!(words[i / 2 % 2] & bit)) scores[i] = NEGATIVE_INFINITY;
    }
  }

 private:
  DEVICE void load() {
    words_[0] = next_[0];
    words_[1] = next_[8 * NUM_MASK_PAGES];
    ++next_;
  }

  const u32* next_;
  u32 words_[2];
};
