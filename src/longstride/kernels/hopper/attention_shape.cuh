// What the kernels for paged attention know of a layer: its heads, its window, its output and its FP8 pages.
#pragma once
#include "work_list.cuh"

constexpr int GROUP_SIZE = NUM_HEADS / NUM_KV_HEADS;

// The first position that a token sees, if SLIDING_WINDOW is not 0. It may be negative.
DEVICE int window_start(int position) { return position + 1 - SLIDING_WINDOW; }

// Earlier pages may have been recycled, and must not be read.
DEVICE int first_visible_page(int position) { return SLIDING_WINDOW ? max(window_start(position), 0) / PAGE_SIZE : 0; }

// Whether some of a page lies before the window of a token, whose position counts from the page's start.
DEVICE bool window_cuts_page(int position) { return SLIDING_WINDOW && window_start(position) > 0; }

struct AttentionOutput {
  u16* data;           // dense [tokens, heads, head_dim]
  const float* sinks;  // or null
  const u16* gate;     // or null
  int gate_token_stride;
  int gate_head_stride;

  DEVICE u16* head(i64 token, int index) const { return data + (token * NUM_HEADS + index) * HEAD_DIM; }
  DEVICE const u16* gate_of(i64 token, int index) const {
    return gate + token * gate_token_stride + index * gate_head_stride;
  }
};

// DIM dimensions of one head's keys or values in a page.
template <int DIM>
struct alignas(1024) Fp8Page {
  u8 blocks[DIM / K_BLOCK_BYTES][PAGE_SIZE][K_BLOCK_BYTES];  // swizzled

  // The place of 16 dimensions of a token.
  DEVICE const uint4* chunk(int token, int index) const {
    return reinterpret_cast<const uint4*>(&blocks[index / 8][token][16 * (index % 8 ^ token % 8)]);
  }
};
