// The grouped GEMMs of an MoE layer: both projections of the shared expert and of all chosen experts, in one launch.
//
// It is persistent, and its operands are swapped as in gemm_swapped.cu: each consumer warp has a panel of 16 features.
// An expert's rows are then the width of a wgmma, which each tile chooses to fit its own. Four more warps feed them:
// one takes the tiles (moe_tiles.cuh), one loads the weights by TMA, and two gather the rows of x by cp.async.
//
// The weights, the order of each sum and the roundings are those of triton/moe/grouped_gemm.py.
#include "activation.cuh"
#include "async_copy.cuh"
#include "moe_gemm_weights.cuh"

constexpr int SCHEDULER_WARP = NUM_PANELS;
constexpr int WEIGHT_WARP = NUM_PANELS + 1;
constexpr int FIRST_GATHER_WARP = NUM_PANELS + 2;
constexpr int NUM_GATHER_THREADS = 2 * WARP_SIZE;
static_assert(NUM_PANELS % 4 == 0 && NUM_THREADS == FIRST_GATHER_WARP * WARP_SIZE + NUM_GATHER_THREADS);

using StageRing = Ring<Stage, NUM_STAGES>;
using Cursor = RingCursor<Stage, NUM_STAGES>;
using Accumulators = float[TILE_M / 2];

struct Storage {
  StageRing stages;
  uint4 transposed[NUM_PANELS][WARP_SIZE];
  TileRing tiles;
  ListLengths list_lengths;
};

DEVICE const Projection& projection_of(const Tile& tile, const MoeGemmArguments& args) {
  return args.projection(tile.is_down, tile.list);
}

template <class Format>
DEVICE void load_weights(Cursor& cursor, const Projection& projection, const Tile& tile) {
  if (lane_index() != 0) return;
  u64 policy = tile.is_only_reader ? EVICT_FIRST : EVICT_NORMAL;
  for (int k = 0; k < projection.in_features; k += Format::K) {
    Stage& stage = cursor.acquire(Format::WEIGHT_BYTES);
    stage.as<Format>().load(projection, tile, k, cursor.full_barrier(), policy);
    cursor.advance();
  }
}

DEVICE void produce_weights(Storage& storage, const MoeGemmArguments& args) {
  Cursor cursor(storage.stages);
  for_each_tile(storage.tiles, [&](const Tile& tile, int) {
    if (has_half_shared(tile)) {
      load_weights<SharedStage>(cursor, projection_of(tile, args), tile);
    } else {
      load_weights<RoutedStage>(cursor, projection_of(tile, args), tile);
    }
  });
}

// Eight threads copy a k-block of a row. Rows past the tile's last may hold anything, as their sums are not used.
template <class Format>
DEVICE void gather_rows(Cursor& cursor, const Projection& projection, const Tile& tile, int num_rows) {
  constexpr int ROWS_AT_ONCE = NUM_GATHER_THREADS / 8;
  constexpr int ROWS_PER_THREAD = TILE_M / ROWS_AT_ONCE;
  static_assert(ROWS_AT_ONCE == 8, "a thread's rows must be swizzled alike");
  int piece = threadIdx.x % 8;
  int first_row = threadIdx.x % NUM_GATHER_THREADS / 8;
  int in_features = projection.in_features;
  const uint4* x = reinterpret_cast<const uint4*>(projection.x) + piece;

  // They stay in registers, as a load from shared memory would wait behind the copies.
  u32 row_starts[ROWS_PER_THREAD];
  UNROLL
  for (int i = 0; i < ROWS_PER_THREAD; ++i) {
    row_starts[i] = tile.x_rows[min(first_row + i * ROWS_AT_ONCE, num_rows - 1)] * (u32(projection.x_stride) / 8);
  }

  for (int k = 0; k < in_features; k += Format::K, x += Format::K / 8) {
    Format& stage = cursor.wait_until_free().as<Format>();
    u32 target = shared_address(stage.x[0][first_row]) + COPY_BYTES * (piece ^ first_row);
    UNROLL
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      if ((i == 1 || i * ROWS_AT_ONCE % ROW_STEP == 0) && i * ROWS_AT_ONCE >= num_rows) break;
      UNROLL
      for (int block = 0; block < Format::K / K_BLOCK; ++block) {
        u32 offset = (block * TILE_M + i * ROWS_AT_ONCE) * K_BLOCK_BYTES;
        bool in_bounds = block == 0 || k + block * K_BLOCK < in_features;
        start_copy(target + offset, x + row_starts[i] + block * (K_BLOCK / 8), in_bounds);
      }
    }
    arrive_after_copies(cursor.full_barrier());
    cursor.advance();
  }
}

DEVICE void produce_rows(Storage& storage, const MoeGemmArguments& args) {
  Cursor cursor(storage.stages);
  for_each_tile(storage.tiles, [&](const Tile& tile, int num_rows) {
    wait_for_input(tile, args);
    if (has_half_shared(tile)) {
      gather_rows<SharedStage>(cursor, projection_of(tile, args), tile, num_rows);
    } else {
      gather_rows<RoutedStage>(cursor, projection_of(tile, args), tile, num_rows);
    }
  });
  commit_copies();
  wait_for_warp_copies<0>();
}

// A stage is released once the next has arrived. Its loads have then fed their MMAs, and need no fence.
template <class Format, int N>
DEVICE void multiply_by_mma_sync(float (&sums)[N], Cursor& cursor, int panel, int in_features) {
  Stage* stage = &cursor.wait();
  _Pragma("unroll 1") for (int k = Format::K;; k += Format::K) {
    stage->as<Format>().start(sums, panel);
    pin_registers(sums);
    if (k >= in_features) break;
    Cursor finished = cursor;
    cursor.advance();
    stage = &cursor.wait();
    finished.release();
  }
  fence_async_proxy();  // see `RingCursor::release`
  cursor.release();
  cursor.advance();
}

// Sums a tile with the narrowest MMA that holds its rows. The widths are 8, and the multiples of ROW_STEP.
template <class Format, int WIDTH = 8>
DEVICE void multiply_tile(Accumulators& acc, Cursor& cursor, int panel, int num_rows, int in_features) {
  if constexpr (WIDTH < TILE_M) {
    constexpr int NEXT_WIDTH = (WIDTH / ROW_STEP + 1) * ROW_STEP;
    if (num_rows > WIDTH) return multiply_tile<Format, NEXT_WIDTH>(acc, cursor, panel, num_rows, in_features);
  }
  auto& sums = reinterpret_cast<float (&)[WIDTH / 2]>(acc);
  if constexpr (WIDTH <= Format::MAX_MMA_SYNC_ROWS) {
    multiply_by_mma_sync<Format>(sums, cursor, panel, in_features);
  } else {
    _Pragma("unroll 1") for (int k = 0; k < in_features; k += Format::K) {
      cursor.wait().as<Format>().start(sums, panel);
      wgmma_commit_and_wait();
      pin_registers(sums);
      cursor.release();
      cursor.advance();
    }
  }
}

// For a warpgroup whose features lie past the tile's last.
DEVICE void skip_stages(Cursor& cursor, int count) {
  _Pragma("unroll 1") for (int stage = 0; stage < count; ++stage) {
    cursor.wait();
    cursor.release();
    cursor.advance();
  }
}

// Transposes the results through shared memory, four matrices of 8 x 8 at a time, so that each lane stores 16 bytes.
template <bool IS_DOWN>
DEVICE void store_panel(const Accumulators& acc, BiasPair bias, const Projection& projection, const Tile& tile,
                        int num_rows, int feature, uint4 (&transposed)[WARP_SIZE]) {
  constexpr bool IS_GATED = GATED && !IS_DOWN;
  constexpr int LANES_PER_ROW = IS_GATED ? 1 : 2;
  constexpr int ROWS_AT_ONCE = WARP_SIZE / LANES_PER_ROW;
  int lane = lane_index();
  int place = IS_GATED ? lane : lane / 16 * 16 + lane % 8 * 2 + lane / 8 % 2;
  u16* out = projection.out + (IS_GATED ? feature / 2 : feature + 8 * (lane % 2));
  u32 out_stride = projection.out_stride;
  float output_scale = projection.output_scale;
  float result_scale = HAS_HALF_SHARED && tile.list == 0 ? SharedStage::RESULT_SCALE : RoutedStage::RESULT_SCALE;

  UNROLL
  for (int first_row = 0; first_row < TILE_M; first_row += ROWS_AT_ONCE) {
    if (first_row >= num_rows) return;
    u32 matrices[4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      int j = min(first_row / 8 + i / LANES_PER_ROW, TILE_M / 8 - 1);
      int h = i % LANES_PER_ROW;
      float values[2];
      UNROLL
      for (int e = 0; e < 2; ++e) {
        float sum = acc[4 * j + 2 * h + e] * result_scale;
        if constexpr (IS_DOWN) {
          values[e] = bias.add(sum, h);
        } else {
          values[e] = GATED ? bias.gated(sum, acc[4 * j + 2 + e] * result_scale) : bias.ungated(sum, h);
        }
      }
      matrices[i] = pack_halves(values[0] * output_scale, values[1] * output_scale);
    }

    int row = first_row + lane / LANES_PER_ROW;
    u32 out_row = tile.out_rows[min(row, TILE_M - 1)];
    store_four_matrices_transposed(&transposed[place], matrices);
    __syncwarp();
    uint4 eight = transposed[lane];
    __syncwarp();
    if (row < num_rows) *reinterpret_cast<uint4*>(out + u64(out_row) * out_stride) = eight;
  }
}

DEVICE void consume(Storage& storage, const MoeGemmArguments& args, int panel) {
  Cursor cursor(storage.stages);
  for_each_tile(storage.tiles, [&](const Tile& tile, int num_rows) {
    const Projection& projection = projection_of(tile, args);
    int in_features = __shfl_sync(~0u, projection.in_features, 0);
    int out_features = projection.out_features;
    int num_panels = __shfl_sync(~0u, tile.num_features, 0) / PANEL_ROWS;
    int is_down = __shfl_sync(~0u, tile.is_down, 0);
    if (panel / 4 * 4 >= num_panels) {
      return skip_stages(cursor, ceil_div(in_features, has_half_shared(tile) ? SharedStage::K : RoutedStage::K));
    }

    int feature = tile.feature + PANEL_ROWS * panel;
    BiasPair bias;
    if (HAS_BIAS && projection.bias) {
      const float* biases = projection.bias + tile.expert() * out_features;
      bias = BiasPair(biases, feature + lane_index() / 4, out_features, GATED && !is_down);
    }

    Accumulators acc = {};
    if (has_half_shared(tile)) {
      multiply_tile<SharedStage>(acc, cursor, panel, num_rows, in_features);
    } else {
      multiply_tile<RoutedStage>(acc, cursor, panel, num_rows, in_features);
    }
    if (panel >= num_panels) return;
    if (is_down) {
      store_panel<true>(acc, bias, projection, tile, num_rows, feature, storage.transposed[panel]);
    } else {
      store_panel<false>(acc, bias, projection, tile, num_rows, feature, storage.transposed[panel]);
    }
  });
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ MoeGemmArguments args) {
  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    storage.stages.init(1 + NUM_GATHER_THREADS, NUM_PANELS);
    storage.tiles.init(1, NUM_THREADS / WARP_SIZE - 1);
    for (Tile& tile : storage.tiles.stages) tile.num_rows = 0;
    for (auto& projections : args.projections) {
      prefetch_tensor_map(projections[0].weights);
      if (IS_MXFP4 || IS_INT4) prefetch_tensor_map(projections[0].scales);
    }
  }
  int warp = warp_index();
  pdl_wait();
  int first_tile = warp == SCHEDULER_WARP ? take_tile(args) : 0;
  measure_lists(storage.list_lengths, args);
  __syncthreads();

  if (warp < NUM_PANELS) {
    if constexpr (CONSUMER_REGISTERS > 0) take_consumer_registers<CONSUMER_REGISTERS>();
    consume(storage, args, warp);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) keep_producer_registers<PRODUCER_REGISTERS>();
    if (warp == SCHEDULER_WARP) {
      schedule_tiles(storage.tiles, storage.list_lengths, args, first_tile);
    } else if (warp == WEIGHT_WARP) {
      produce_weights(storage, args);
    } else {
      produce_rows(storage, args);
    }
  }
}
