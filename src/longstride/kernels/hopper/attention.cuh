// What the attention kernels share: one warpgroup's pass of 64 queries over some pages, with an online softmax.
//
// A page of which a query sees nothing leaves its sums exactly as they were.
//
// A warpgroup has registers for the outputs of 256 dimensions. A wider head is cut into slices, with a warpgroup for
// each. They all compute the same scores, and then each weighs its own slice of the values.
#pragma once
#include "eight.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"
#include "work_list.cuh"

constexpr int NUM_CONSUMER_WARPS = 4 * NUM_CONSUMERS;  // which counts warpgroups
constexpr int HEAD_K_BLOCKS = ceil_div(HEAD_DIM * 2, K_BLOCK_BYTES);
constexpr int NUM_SLICES = ceil_div(HEAD_DIM, 256);
constexpr int SLICE_DIM = HEAD_DIM / NUM_SLICES;
constexpr int SLICE_K_BLOCKS = HEAD_K_BLOCKS / NUM_SLICES;
constexpr int TILES_PER_PAGE = 2 * NUM_SLICES;  // the slices of its keys, and then those of its values
constexpr int CHUNKS_PER_ROW = SLICE_DIM / 8;   // a chunk is 16 bytes of a tile
constexpr int KEYS_PER_MMA = 16;

// One slice of 64 queries, or of one head's keys or values in a page.
struct alignas(1024) Tile {
  u8 blocks[SLICE_K_BLOCKS][PAGE_SIZE][K_BLOCK_BYTES];  // swizzled

  // The place of 8 dimensions of a row.
  DEVICE uint4& chunk(int row, int index) {
    return reinterpret_cast<uint4*>(blocks[index / 8][row])[index % 8 ^ row % 8];
  }
};

using HeadTiles = Tile[NUM_SLICES];

// Element 4j + 2h + e of a thread's scores or sums belongs to query `row + 8h`, and to key or dimension
// 8j + 2 * (lane % 4) + e.
using Scores = float[PAGE_SIZE / 2];
using Probabilities = u32[PAGE_SIZE / KEYS_PER_MMA][4];

struct OnlineSoftmax {
  float acc[SLICE_DIM / 2] = {};
  float running_max[2] = {-1e30f, -1e30f};
  float running_sum[2] = {};  // over this lane's keys
  float corrections[2];       // that `acc` is still due

  // Returns the sum over all keys for query `row + 8h`.
  DEVICE float total(int h) const { return sum_over_lanes<4>(running_sum[h]); }

  // Replaces a page's scores by their probabilities, relative to the new running maximum.
  DEVICE void exponentiate(Scores& scores, float scale_log2) {
    UNROLL
    for (int h = 0; h < 2; ++h) {
      float page_max = fmaxf(scores[2 * h], scores[2 * h + 1]);
      UNROLL
      for (int i = 4 + 2 * h; i < PAGE_SIZE / 2; i += 4) page_max = fmaxf(page_max, fmaxf(scores[i], scores[i + 1]));
      page_max = max_over_lanes<4>(page_max);
      float new_max = fmaxf(running_max[h], page_max * scale_log2);
      corrections[h] = fast_exp2(running_max[h] - new_max);
      running_max[h] = new_max;

      float page_sum = 0;
      UNROLL
      for (int i = 2 * h; i < PAGE_SIZE / 2; i += 4) {
        scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -new_max));
        scores[i + 1] = fast_exp2(fmaf(scores[i + 1], scale_log2, -new_max));
        page_sum += scores[i] + scores[i + 1];
      }
      running_sum[h] = fmaf(running_sum[h], corrections[h], page_sum);
    }
  }

  // Late pages seldom raise a maximum, and multiplying by 1 would change nothing.
  DEVICE void correct_acc() {
    if (!__any_sync(~0u, corrections[0] != 1.0f || corrections[1] != 1.0f)) return;
    UNROLL
    for (int i = 0; i < SLICE_DIM / 2; ++i) acc[i] *= corrections[i / 2 % 2];
  }
};

DEVICE void start_scores(Scores& scores, const Tile& queries, const Tile& keys, bool accumulate = false) {
  u64 q_descriptor = wgmma_descriptor(&queries);
  u64 k_descriptor = wgmma_descriptor(&keys);
  UNROLL
  for (int mma = 0; mma < ceil_div(SLICE_DIM * 2, MMA_K_BYTES); ++mma) {
    int offset = mma / MMAS_PER_K_BLOCK * sizeof(keys.blocks[0]) + mma % MMAS_PER_K_BLOCK * MMA_K_BYTES;
    wgmma(scores, advance_descriptor(q_descriptor, offset), advance_descriptor(k_descriptor, offset),
          accumulate || mma > 0);
  }
  wgmma_commit();
}

DEVICE void start_values(float (&acc)[SLICE_DIM / 2], const Probabilities& probabilities, const Tile& values) {
  u64 descriptor = wgmma_descriptor(&values, sizeof(values.blocks[0]));
  UNROLL
  for (int mma = 0; mma < PAGE_SIZE / KEYS_PER_MMA; ++mma) {
    wgmma_transposed(acc, probabilities[mma], advance_descriptor(descriptor, mma * KEYS_PER_MMA * K_BLOCK_BYTES), true);
  }
  wgmma_commit();
}

DEVICE int key_of_score(int element) { return 8 * (element / 4) + 2 * (lane_index() % 4) + element % 2; }

// `last_keys` are the last ones in the page that the thread's two queries see.
DEVICE void apply_causal_mask(Scores& scores, const int (&last_keys)[2]) {
  UNROLL
  for (int i = 0; i < PAGE_SIZE / 2; ++i) {
    if (key_of_score(i) > last_keys[i / 2 % 2]) scores[i] = NEGATIVE_INFINITY;
  }
}

// `first_keys` are the first ones in the page that the thread's two queries see.
DEVICE void apply_window_mask(Scores& scores, const int (&first_keys)[2]) {
  UNROLL
  for (int i = 0; i < PAGE_SIZE / 2; ++i) {
    if (key_of_score(i) < first_keys[i / 2 % 2]) scores[i] = NEGATIVE_INFINITY;
  }
}

using PageCursor = RingCursor<Tile, NUM_STAGES>;  // K and V in turn

// Releases tiles for which this warpgroup has no use.
DEVICE void skip_tiles(PageCursor& pages, int count) {
  for (int tile = 0; tile < count; ++tile) {
    pages.wait();
    pages.release();
    pages.advance();
  }
}

// Adds the next tile of values to the outputs, with nothing running beside it.
DEVICE void add_values(OnlineSoftmax& softmax, Probabilities& probabilities, PageCursor& pages, int num_keys,
                       int warpgroup) {
  Tile& values = pages.wait();
  if (num_keys < PAGE_SIZE) clear_rows_from(values.blocks, num_keys, warpgroup);
  pin_registers(softmax.acc);
  pin_registers(probabilities);
  wgmma_fence();
  start_values(softmax.acc, probabilities, values);
  wgmma_wait();
  pin_registers(softmax.acc);
  pages.release();
  pages.advance();
}

// Attends to one page or more. A page's softmax runs beside the wgmmas for the values of the page before.
//
// `mask_page(scores)` is called for each page in turn. It returns 0, but for the last page the number of keys that are
// written from its start on.
template <class MaskPage>
DEVICE void attend(OnlineSoftmax& softmax, const Tile& queries, PageCursor& pages, float scale_log2, int warpgroup,
                   MaskPage mask_page) {
  Scores scores;
  Probabilities probabilities;
  const Tile& first_keys = pages.wait();
  wgmma_fence();
  start_scores(scores, queries, first_keys);
  wgmma_wait();
  pin_registers(scores);
  pages.release();
  pages.advance();
  int num_last_keys = mask_page(scores);
  softmax.exponentiate(scores, scale_log2);
  round_to_fragments(probabilities, scores);

  while (num_last_keys == 0) {
    PageCursor earlier = pages;
    const Tile& values = earlier.wait();
    pages.advance();
    const Tile& keys = pages.wait();
    pin_registers(softmax.acc);
    pin_registers(probabilities);
    wgmma_fence();
    start_scores(scores, queries, keys);
    start_values(softmax.acc, probabilities, values);

    wgmma_wait<1>();
    pin_registers(scores);
    pages.release();
    pages.advance();
    num_last_keys = mask_page(scores);
    softmax.exponentiate(scores, scale_log2);

    // The assembler moves a wait to the top of its basic block. This loop, which passes at once, starts a new one.
    pin_registers(scores);
    earlier.wait();
    wgmma_wait();
    pin_registers(softmax.acc);
    earlier.release();
    softmax.correct_acc();
    round_to_fragments(probabilities, scores);
  }
  add_values(softmax, probabilities, pages, num_last_keys, warpgroup);
}

// The same for a head of any width. Slices take one tile at a time, since the ring holds little more than a page.
template <class MaskPage>
DEVICE void attend(OnlineSoftmax& softmax, const HeadTiles& queries, PageCursor& pages, float scale_log2, int warpgroup,
                   MaskPage mask_page) {
  if constexpr (NUM_SLICES == 1) return attend(softmax, queries[0], pages, scale_log2, warpgroup, mask_page);

  int own_slice = warpgroup % NUM_SLICES;
  for (int num_last_keys = 0; num_last_keys == 0;) {
    Scores scores;
    UNROLL
    for (int slice = 0; slice < NUM_SLICES; ++slice) {
      const Tile& keys = pages.wait();
      wgmma_fence();
      start_scores(scores, queries[slice], keys, slice > 0);
      wgmma_wait();
      pin_registers(scores);
      pages.release();
      pages.advance();
    }
    num_last_keys = mask_page(scores);
    softmax.exponentiate(scores, scale_log2);
    softmax.correct_acc();
    Probabilities probabilities;
    round_to_fragments(probabilities, scores);

    skip_tiles(pages, own_slice);
    add_values(softmax, probabilities, pages, num_last_keys ? num_last_keys : PAGE_SIZE, warpgroup);
    skip_tiles(pages, NUM_SLICES - 1 - own_slice);
  }
}

// Waits for all the warpgroups that share this one's queries.
DEVICE void sync_slices(int warpgroup) {
  if constexpr (NUM_SLICES == 1) return warpgroup_sync(warpgroup);
  asm volatile("bar.sync %0, %1;" ::"n"(1 + NUM_CONSUMERS), "n"(NUM_CONSUMERS * WARPGROUP_SIZE) : "memory");
}
