// Cuts the grouped GEMMs of moe_gemm.cu into tiles, and deals them to the blocks.
//
// The tiles form one flat list: the gate and up projections', and then the down projections'. In each part the shared
// expert comes first. An expert's rows are spread evenly over as few tiles as will hold them.
//
// A block with room for a tile takes the list's next one. A down projection's tile waits until its expert's input has
// been stored. That is the work of earlier tiles, which running blocks have taken, so the wait always ends.
#pragma once
#include "pipeline.cuh"

constexpr int PANEL_ROWS = 16;
constexpr int TILE_N = PANEL_ROWS * NUM_PANELS;

// One projection of the routed experts, or of the shared one.
struct Projection {
  TensorMap weights;
  TensorMap scales;
  TensorMap zeros;
  const u16* x;
  u16* out;
  const float* bias;
  int x_stride;
  int out_stride;
  int in_features;
  int out_features;
  float output_scale;
};

// The routing's kernel zeroes these, and here they only grow.
struct Counters {
  int num_taken_tiles;
  int num_stored[1 + NUM_EXPERTS];  // the elements of each list's input to its down projection
};

struct MoeGemmArguments {
  Projection projections[2][2];  // by whether it is the down projection, and whether the shared expert's
  const int* expert_pairs;       // these three are as in triton/moe/routing.py
  const int* expert_counts;
  Counters* counters;
  const int* num_tokens;
  int max_tokens;

  DEVICE const Projection& projection(int is_down, int list) const {
    return projections[is_down][HAS_SHARED && list == 0];
  }
};

struct Tile {
  int num_rows;  // 0 after a block's last tile
  int is_down;
  int list;
  int awaited_inputs;  // what its list's counter must reach, or 0 if it has
  int feature;
  int num_features;
  int is_only_reader;  // of its weights
  int out_rows[TILE_M];
  int x_rows[TILE_M];

  DEVICE int expert() const { return max(list - 1, 0); }
};

using TileRing = Ring<Tile, NUM_TILE_SLOTS>;
using TileCursor = RingCursor<Tile, NUM_TILE_SLOTS>;

// List 0 has the shared expert's rows, and list e + 1 those of expert e. Empty ones pad them to whole warps.
constexpr int NUM_LISTS = ceil_div(1 + NUM_EXPERTS, WARP_SIZE) * WARP_SIZE;
using ListLengths = int[NUM_LISTS];

// A list that is not compacted has a place for each token, with -1 in the gaps.
constexpr int MAX_UNCOMPACTED_TOKENS = 16;
static_assert(TILE_M >= MAX_UNCOMPACTED_TOKENS && TILE_M % ROW_STEP == 0);

// The whole block calls this.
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

DEVICE int tile_features(int list) { return list == 0 ? SHARED_TILE_N : TILE_N; }

DEVICE int load_num_stored(const MoeGemmArguments& args, int list) {
  int count;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(&args.counters->num_stored[list]) : "memory");
  return count;
}

// A warp describes the tile that is `index` among those of a list.
DEVICE void describe_tile(Tile& tile, const MoeGemmArguments& args, int is_down, int list, int length, int index) {
  constexpr int ROWS_PER_LANE = ceil_div(TILE_M, WARP_SIZE);
  const Projection& projection = args.projection(is_down, list);
  int lane = lane_index();
  int num_m_tiles = ceil_div(length, TILE_M);
  int height = ceil_div(length, num_m_tiles * ROW_STEP) * ROW_STEP;
  int first_row = index % num_m_tiles * height;
  int num_rows = min(height, length - first_row);

  int num_places = list == 0 || args.expert_counts ? num_rows : args.max_tokens;
  int pairs[ROWS_PER_LANE];
  UNROLL
  for (int i = 0; i < ROWS_PER_LANE; ++i) {
    int place = first_row + min(WARP_SIZE * i + lane, num_places - 1);
    pairs[i] = list == 0 ? place : __ldcg(args.expert_pairs + place * NUM_EXPERTS + list - 1);
  }

  if (lane == 0) {
    int num_inputs = length * projection.in_features;
    tile.awaited_inputs = is_down && load_num_stored(args, list) < num_inputs ? num_inputs : 0;
    tile.num_rows = num_rows;
    tile.is_down = is_down;
    tile.list = list;
    tile.feature = index / num_m_tiles * tile_features(list);
    tile.num_features = min(projection.out_features - tile.feature, tile_features(list));
    tile.is_only_reader = num_m_tiles == 1;
  }

  UNROLL
  for (int i = 0; i < ROWS_PER_LANE; ++i) {
    bool is_listed = WARP_SIZE * i + lane < num_places && pairs[i] >= 0;
    int row = WARP_SIZE * i + __popc(__ballot_sync(~0u, is_listed) & ((1u << lane) - 1));
    if (!is_listed) continue;
    tile.out_rows[row] = pairs[i];
    tile.x_rows[row] = list == 0 || is_down ? pairs[i] : u32(pairs[i]) / TOP_K;
  }
}

// Returns, in lane 0, the index of a tile that no other block will take.
DEVICE int take_tile(const MoeGemmArguments& args) {
  return lane_index() == 0 ? atomicAdd(&args.counters->num_taken_tiles, 1) : 0;
}

// Counts the results of a tile that all warps have released, if they are a down projection's input.
DEVICE void count_stored(const Tile& tile, const MoeGemmArguments& args) {
  if (lane_index() != 0 || tile.num_rows == 0 || tile.is_down) return;
  int num_stored = tile.num_rows * tile.num_features / (GATED ? 2 : 1);
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&args.counters->num_stored[tile.list]), "r"(num_stored)
               : "memory");
}

DEVICE void wait_for_input(const Tile& tile, const MoeGemmArguments& args) {
  for (int num_stored = 0; num_stored < tile.awaited_inputs;) num_stored = load_num_stored(args, tile.list);
}

// A warp publishes the block's tiles, from the one that `take_tile` gave it on. It looks at 32 lists at a time.
DEVICE void schedule_tiles(TileRing& tiles, const ListLengths& lengths, const MoeGemmArguments& args, int taken) {
  TileCursor cursor(tiles);
  int lane = lane_index();
  int index = __shfl_sync(~0u, taken, 0);
  int num_passed = 0;  // the tiles of the lists that it has looked at
  Tile* tile = &cursor.wait_until_free();

  _Pragma("unroll 1") for (int position = 0; position < 2 * NUM_LISTS; position += WARP_SIZE) {
    int is_down = position >= NUM_LISTS;
    int first_list = position - is_down * NUM_LISTS;
    int out_features = args.projection(is_down, first_list + lane).out_features;
    int num_tiles =
        ceil_div(lengths[first_list + lane], TILE_M) * ceil_div(out_features, tile_features(first_list + lane));
    int end = num_tiles;
    UNROLL
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
      int earlier = __shfl_up_sync(~0u, end, distance);
      if (lane >= distance) end += earlier;
    }
    end += num_passed;
    num_passed = __shfl_sync(~0u, end, WARP_SIZE - 1);

    while (index < num_passed) {
      int owner = __ffs(__ballot_sync(~0u, index < end)) - 1;
      int start = __shfl_sync(~0u, end - num_tiles, owner);
      describe_tile(*tile, args, is_down, first_list + owner, lengths[first_list + owner], index - start);
      cursor.publish();
      cursor.advance();

      tile = &cursor.wait_until_free();
      taken = take_tile(args);
      count_stored(*tile, args);
      index = __shfl_sync(~0u, taken, 0);
    }
  }

  if (lane == 0) tile->num_rows = 0;
  cursor.publish();
  pdl_launch_dependents();
  for (int slot = 1; slot < NUM_TILE_SLOTS; ++slot) {
    cursor.advance();
    count_stored(cursor.wait_until_free(), args);
  }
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
