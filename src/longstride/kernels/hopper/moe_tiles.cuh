// Cuts the grouped GEMM of moe_gemm.cu into tiles, and deals them to the blocks.
//
// The tiles form one flat list, first the shared expert's and then each routed expert's, and block b of B takes tiles
// b, b + B and so on. An expert's rows are spread evenly over as few tiles as will hold them.
#pragma once
#include "pipeline.cuh"

constexpr int PANEL_ROWS = 16;
constexpr int TILE_N = PANEL_ROWS * NUM_PANELS;

// One projection of the routed experts, or of the shared one.
struct Projection {
  TensorMap weights;
  TensorMap scales;
  const u16* x;
  u16* out;
  const float* bias;
  int x_stride;
  int out_stride;
  int in_features;
  int out_features;
  float output_scale;
};

struct MoeGemmArguments {
  Projection projections[2];  // by `Tile::is_shared`
  const int* expert_pairs;    // these two are as in triton/moe/routing.py
  const int* expert_counts;
  const int* num_tokens;
  int max_tokens;
};

struct Tile {
  int num_rows;  // 0 after a block's last tile
  int is_shared;
  int expert;
  int feature;
  int is_only_reader;  // of its weights
  int out_rows[TILE_M];
  int x_rows[TILE_M];
};

constexpr int NUM_TILE_SLOTS = 3;
using TileRing = Ring<Tile, NUM_TILE_SLOTS>;
using TileCursor = RingCursor<Tile, NUM_TILE_SLOTS>;

// List 0 has the shared expert's rows, and list e + 1 those of expert e. Empty ones pad them to whole warps.
constexpr int NUM_LISTS = ceil_div(1 + NUM_EXPERTS, WARP_SIZE) * WARP_SIZE;
using ListLengths = int[NUM_LISTS];

// A list that is not compacted has a place for each token, with -1 in the gaps.
constexpr int MAX_UNCOMPACTED_TOKENS = 16;
static_assert(TILE_M >= MAX_UNCOMPACTED_TOKENS && TILE_M % ROW_STEP == 0);

// The whole block calls this. It reads past the L1 cache, as the down projection calls it ahead of its PDL wait.
DEVICE void measure_lists(ListLengths& lengths, const MoeGemmArguments& args) {
  for (int list = threadIdx.x; list < NUM_LISTS; list += NUM_THREADS) {
    int expert = list - 1;
    int length = 0;
    if (list == 0) {
      if (HAS_SHARED) length = __ldcg(args.num_tokens);
    } else if (expert < NUM_EXPERTS && args.expert_counts) {
      length = __ldcg(args.expert_counts + expert);
    } else if (expert < NUM_EXPERTS) {
      UNROLL
      for (int token = 0; token < MAX_UNCOMPACTED_TOKENS; ++token) {
        int pair = __ldcg(args.expert_pairs + min(token, args.max_tokens - 1) * NUM_EXPERTS + expert);
        length += token < args.max_tokens && pair >= 0;
      }
    }
    lengths[list] = length;
  }
}

DEVICE void set_row(Tile& tile, int row, int pair) {
  tile.out_rows[row] = pair;
  tile.x_rows[row] = u32(pair) / PAIRS_PER_X_ROW;
}

// A warp describes the tile that is `index` among those of a list.
DEVICE void describe_tile(Tile& tile, const MoeGemmArguments& args, int list, int length, int index) {
  int lane = lane_index();
  int expert = list - 1;
  int num_m_tiles = ceil_div(length, TILE_M);
  int height = ceil_div(length, num_m_tiles * ROW_STEP) * ROW_STEP;
  int first_row = index % num_m_tiles * height;
  int num_rows = min(height, length - first_row);
  if (lane == 0) {
    tile.num_rows = num_rows;
    tile.is_shared = list == 0;
    tile.expert = max(expert, 0);
    tile.feature = index / num_m_tiles * TILE_N;
    tile.is_only_reader = num_m_tiles == 1;
  }

  if (list == 0) {
    for (int row = lane; row < num_rows; row += WARP_SIZE) tile.out_rows[row] = tile.x_rows[row] = first_row + row;
  } else if (args.expert_counts) {
    int pairs[ceil_div(TILE_M, WARP_SIZE)];
    UNROLL
    for (int i = 0; i < ceil_div(TILE_M, WARP_SIZE); ++i) {
      int row = min(WARP_SIZE * i + lane, num_rows - 1);
      pairs[i] = __ldcg(args.expert_pairs + (first_row + row) * NUM_EXPERTS + expert);
    }
    UNROLL
    for (int i = 0; i < ceil_div(TILE_M, WARP_SIZE); ++i) {
      if (WARP_SIZE * i + lane < num_rows) set_row(tile, WARP_SIZE * i + lane, pairs[i]);
    }
  } else {
    int pair = lane < args.max_tokens ? __ldcg(args.expert_pairs + lane * NUM_EXPERTS + expert) : -1;
    u32 listed = __ballot_sync(~0u, pair >= 0);
    if (pair >= 0) set_row(tile, __popc(listed & ((1u << lane) - 1)), pair);
  }
}

// A warp publishes the block's tiles. It looks at 32 lists at a time.
DEVICE void schedule_tiles(TileRing& tiles, const ListLengths& lengths, const MoeGemmArguments& args) {
  TileCursor cursor(tiles);
  int lane = lane_index();
  int index = blockIdx.x;  // counted from the first tile of those lists

  for (int first_list = 0; first_list < NUM_LISTS; first_list += WARP_SIZE) {
    int length = lengths[first_list + lane];
    int out_features = first_list + lane == 0 ? args.projections[1].out_features : args.projections[0].out_features;
    int num_tiles = ceil_div(length, TILE_M) * ceil_div(out_features, TILE_N);
    int end = num_tiles;
    UNROLL
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
      int earlier = __shfl_up_sync(~0u, end, distance);
      if (lane >= distance) end += earlier;
    }

    int total = __shfl_sync(~0u, end, WARP_SIZE - 1);
    for (; index < total; index += gridDim.x) {
      int owner = __ffs(__ballot_sync(~0u, index < end)) - 1;
      int start = __shfl_sync(~0u, end - num_tiles, owner);
      describe_tile(cursor.wait_until_free(), args, first_list + owner, lengths[first_list + owner], index - start);
      cursor.publish();
      cursor.advance();
    }
    index -= total;
  }

  Tile& last = cursor.wait_until_free();
  if (lane == 0) last.num_rows = 0;
  cursor.publish();
}

// Calls `work` on each of the block's tiles. A whole warp calls this.
template <class Work>
DEVICE void for_each_tile(TileRing& tiles, Work work) {
  for (TileCursor cursor(tiles);; cursor.advance()) {
    const Tile& tile = cursor.wait();
    int num_rows = __shfl_sync(~0u, tile.num_rows, 0);
    if (num_rows == 0) return;
    work(tile, num_rows);
    cursor.release();
  }
}
