// The grouped GEMM of an MoE layer: one projection of the shared expert and of all chosen experts, in one launch.
//
// It is persistent, and its operands are swapped as in gemm_swapped.cu: each consumer warp has a panel of 16 features.
// An expert's rows are then the width of a wgmma, which each tile chooses to fit its own. Four more warps feed them:
// one finds the tiles (moe_tiles.cuh), one loads the weights by TMA, and two gather the rows of x by cp.async.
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
  return args.projections[HAS_SHARED ? tile.is_shared : 0];
}

DEVICE void produce_weights(Storage& storage, const MoeGemmArguments& args) {
  Cursor cursor(storage.stages);
  for_each_tile(storage.tiles, [&](const Tile& tile, int) {
    if (lane_index() != 0) return;
    const Projection& projection = projection_of(tile, args);
    u64 policy = tile.is_only_reader ? EVICT_FIRST : EVICT_NORMAL;
    for (int k = 0; k < projection.in_features; k += STAGE_K) {
      Stage& stage = cursor.acquire(WEIGHT_BYTES);
      load_weights(stage, projection, tile, k, cursor.full_barrier(), policy);
      cursor.advance();
    }
  });
}

// Eight threads copy a k-block of a row. Rows past the tile's last may hold anything, as their sums are not used.
DEVICE void gather_rows(Storage& storage, const MoeGemmArguments& args) {
  constexpr int ROWS_AT_ONCE = NUM_GATHER_THREADS / 8;
  constexpr int ROWS_PER_THREAD = TILE_M / ROWS_AT_ONCE;
  static_assert(ROWS_AT_ONCE == 8, "a thread's rows must be swizzled alike");
  int piece = threadIdx.x % 8;
  int first_row = threadIdx.x % NUM_GATHER_THREADS / 8;
  pdl_wait();

  Cursor cursor(storage.stages);
  for_each_tile(storage.tiles, [&](const Tile& tile, int num_rows) {
    const Projection& projection = projection_of(tile, args);
    int in_features = projection.in_features;
    const uint4* x = reinterpret_cast<const uint4*>(projection.x) + piece;

    // They stay in registers, as a load from shared memory would wait behind the copies.
    u32 row_starts[ROWS_PER_THREAD];
    UNROLL
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      row_starts[i] = tile.x_rows[min(first_row + i * ROWS_AT_ONCE, num_rows - 1)] * (u32(projection.x_stride) / 8);
    }

    for (int k = 0; k < in_features; k += STAGE_K, x += STAGE_K / 8) {
      u32 target = shared_address(cursor.wait_until_free().x[0][first_row]) + COPY_BYTES * (piece ^ first_row);
      UNROLL
      for (int i = 0; i < ROWS_PER_THREAD; ++i) {
        if ((i == 1 || i * ROWS_AT_ONCE % ROW_STEP == 0) && i * ROWS_AT_ONCE >= num_rows) break;
        UNROLL
        for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
          u32 offset = (block * TILE_M + i * ROWS_AT_ONCE) * K_BLOCK_BYTES;
          bool in_bounds = block == 0 || k + block * K_BLOCK < in_features;
          start_copy(target + offset, x + row_starts[i] + block * (K_BLOCK / 8), in_bounds);
        }
      }
      arrive_after_copies(cursor.full_barrier());
      cursor.advance();
    }
  });
  commit_copies();
  wait_for_warp_copies<0>();
}

// Sums a tile with the narrowest wgmma that holds its rows. The widths are 8, and the multiples of ROW_STEP.
template <int WIDTH = 8>
DEVICE void multiply_tile(Accumulators& acc, Cursor& cursor, int panel, int num_rows, int in_features) {
  if constexpr (WIDTH < TILE_M) {
    constexpr int NEXT_WIDTH = (WIDTH / ROW_STEP + 1) * ROW_STEP;
    if (num_rows > WIDTH) return multiply_tile<NEXT_WIDTH>(acc, cursor, panel, num_rows, in_features);
  }
  auto& sums = reinterpret_cast<float (&)[WIDTH / 2]>(acc);
  _Pragma("unroll 1") for (int k = 0; k < in_features; k += STAGE_K) {
    start_stage(sums, cursor.wait(), panel);
    if constexpr (WIDTH > MAX_MMA_SYNC_ROWS) {
      wgmma_commit_and_wait();
      pin_registers(sums);
    } else {
      fence_async_proxy();  // see `RingCursor::release`
    }
    cursor.release();
    cursor.advance();
  }
}

// Transposes the results through shared memory, four matrices of 8 x 8 at a time, so that each lane stores 16 bytes.
DEVICE void store_panel(const Accumulators& acc, BiasPair bias, const Projection& projection, const Tile& tile,
                        int num_rows, int feature, uint4 (&transposed)[WARP_SIZE]) {
  constexpr int LANES_PER_ROW = GATED ? 1 : 2;
  constexpr int ROWS_AT_ONCE = WARP_SIZE / LANES_PER_ROW;
  int lane = lane_index();
  int place = GATED ? lane : lane / 16 * 16 + lane % 8 * 2 + lane / 8 % 2;
  u16* out = projection.out + (GATED ? feature / 2 : feature + 8 * (lane % 2));
  u32 out_stride = projection.out_stride;
  float output_scale = projection.output_scale;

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
        float sum = acc[4 * j + 2 * h + e] * RESULT_SCALE;
        values[e] = GATED ? bias.gated(sum, acc[4 * j + 2 + e] * RESULT_SCALE) : bias.ungated(sum, h);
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
    int out_features = projection.out_features;
    int feature = tile.feature + PANEL_ROWS * panel;
    BiasPair bias(projection.bias + tile.expert * out_features, feature + lane_index() / 4, out_features);

    Accumulators acc = {};
    multiply_tile(acc, cursor, panel, num_rows, __shfl_sync(~0u, projection.in_features, 0));
    if (feature < out_features) store_panel(acc, bias, projection, tile, num_rows, feature, storage.transposed[panel]);
  });
}

// The routing is complete when a down projection starts, so it loads weights before its input is ready.
extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ MoeGemmArguments args) {
  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    storage.stages.init(1 + NUM_GATHER_THREADS, NUM_PANELS);
    storage.tiles.init(1, NUM_THREADS / WARP_SIZE - 1);
    prefetch_tensor_map(args.projections[0].weights);
    if (IS_MXFP4) prefetch_tensor_map(args.projections[0].scales);
  }
  if (!IS_DOWN) pdl_wait();
  measure_lists(storage.list_lengths, args);
  __syncthreads();

  int warp = warp_index();
  if (warp < NUM_PANELS) {
    if constexpr (CONSUMER_REGISTERS > 0) take_consumer_registers<CONSUMER_REGISTERS>();
    consume(storage, args, warp);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) keep_producer_registers<PRODUCER_REGISTERS>();
    if (warp == SCHEDULER_WARP) {
      schedule_tiles(storage.tiles, storage.list_lengths, args);
      pdl_launch_dependents();
    } else if (warp == WEIGHT_WARP) {
      produce_weights(storage, args);
    } else {
      gather_rows(storage, args);
    }
  }
}
