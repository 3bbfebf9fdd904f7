// GEMM with 16-bit or block-FP8 weights: persistent and warp-specialised, on TMA and wgmma.
//
// Producer warps stream k-blocks of both operands through a ring. The blocks of a cluster share their weights, of which
// each loads a part and multicasts it. A consumer warpgroup owns 64 tokens of the tile.
//
// In block FP8 (DeepSeek-V3, arXiv:2412.19437, section 3.3) tensor cores sum one k-block of 128 inputs at a time, and
// that sum is scaled and added in float32. One warpgroup does so while the other's wgmmas run.
//
// Every tile sums along K in the same order, so a token's bits do not depend on the tile. Any splits of K are those
// of gemm_swapped.cu, taken in turn.
#include "fp8.cuh"
#include "gemm.cuh"
#include "lora_expand.cuh"

constexpr int NUM_MMA_COLUMNS = TILE_N / MMA_N;  // the wgmmas that lie side by side in a tile
constexpr int NUM_ACCUMULATORS = MMA_N / 2;      // of one thread, for one of those

// A tile of fewer than 64 tokens lets wgmma read on into the weights. Those rows of the result are not used.
struct alignas(1024) Stage {
  u8 x[STAGE_K_BLOCKS][TILE_M][K_BLOCK_BYTES];
  u8 w[STAGE_K_BLOCKS][TILE_N][K_BLOCK_BYTES];
#if IS_FP8
  alignas(128) float x_scales[STAGE_K_BLOCKS][TILE_M];
  alignas(128) float w_scales[STAGE_K_BLOCKS][TILE_N / 8];  // one for every 8 rows
#endif
};
static_assert(sizeof(Stage::w) >= (WGMMA_M - TILE_M % WGMMA_M) % WGMMA_M * K_BLOCK_BYTES);

using StageRing = Ring<Stage, NUM_STAGES>;
using Cursor = RingCursor<Stage, NUM_STAGES>;
using Schedule = TileSchedule<TILE_M * CLUSTER_SIZE, TILE_N>;
using Accumulators = float[NUM_MMA_COLUMNS][NUM_ACCUMULATORS];

DEVICE TileOrigin own_origin(const Schedule& schedule) {
  TileOrigin origin = schedule.origin();
  if constexpr (CLUSTER_SIZE > 1) origin.token += cluster_rank() * TILE_M;
  return origin;
}

// Loads this block's part of the cluster's weights: some of a stage's k-blocks, or if it has one, some of its rows.
DEVICE void load_weights(Stage& stage, const TensorMap& w, Mbarrier& barrier, int feature, int k_block, u64 policy) {
  int part = CLUSTER_SIZE > 1 ? cluster_rank() : 0;
  int block = STAGE_K_BLOCKS > 1 ? part * (STAGE_K_BLOCKS / CLUSTER_SIZE) : 0;
  int row = STAGE_K_BLOCKS > 1 ? 0 : part * (TILE_N / CLUSTER_SIZE);
  tma_load_swizzled<CLUSTER_SIZE>(stage.w[block][row], w, barrier, feature + row, k_block + block, policy);
}

DEVICE void produce_weights(StageRing& ring, const TensorMap& w, const TensorMap& scales, const GemmArguments& args) {
  Cursor cursor(ring);
  for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
    int feature = own_origin(schedule).feature;
    for (int k_block = 0; k_block < args.num_k_blocks; k_block += STAGE_K_BLOCKS) {
#if IS_FP8
      Stage& stage = cursor.acquire(sizeof(Stage::w) + sizeof(Stage::w_scales));
      tma_load(stage.w_scales, scales, cursor.full_barrier(), k_block, feature / 8);
#else
      Stage& stage = cursor.acquire(sizeof(Stage::w));
#endif
      load_weights(stage, w, cursor.full_barrier(), feature, k_block, schedule.weight_policy());
      cursor.advance();
    }
  }
}

DEVICE void produce_activations(StageRing& ring, const TensorMap& x, const TensorMap& scales,
                                const GemmArguments& args) {
  prefetch_tensor_map(x);
  if constexpr (IS_FP8) prefetch_tensor_map(scales);
  pdl_wait();

  Cursor cursor(ring);
  for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
    int token = own_origin(schedule).token;
    int first_block = first_x_block(args, own_origin(schedule).feature);
    for (int k_block = 0; k_block < args.num_k_blocks; k_block += STAGE_K_BLOCKS) {
#if IS_FP8
      Stage& stage = cursor.acquire(sizeof(Stage::x) + sizeof(Stage::x_scales));
      tma_load(stage.x_scales, scales, cursor.full_barrier(), first_block + k_block, token);
#else
      Stage& stage = cursor.acquire(sizeof(Stage::x));
#endif
      tma_load_swizzled(stage.x, x, cursor.full_barrier(), token, first_block + k_block);
      cursor.advance();
    }
  }
}

// Accumulator 4j + 2h + e of a thread holds token `row + 8h` and feature 8j + 2 * (lane % 4) + e.
#if IS_FP8
DEVICE void multiply_stage(Accumulators& acc, Cursor& cursor, int warpgroup, int row) {
  constexpr int NUM_SCALE_SPANS = MMA_N / SCALE_SPAN;
  const Stage& stage = cursor.wait();
  UNROLL
  for (int column = 0; column < NUM_MMA_COLUMNS; ++column) {
    float block_sums[STAGE_K_BLOCKS][NUM_ACCUMULATORS];
    wgmma_fence();
    UNROLL
    for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
      start_k_block(block_sums[block], stage.x[block][warpgroup * WGMMA_M], stage.w[block][column * MMA_N], false);
    }

    // In a span of features, groups of 8 alternate between two scales: a gate's and its up projection's.
    float scales[STAGE_K_BLOCKS][NUM_SCALE_SPANS][2][2];
    UNROLL
    for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
      UNROLL
      for (int span = 0; span < NUM_SCALE_SPANS; ++span) {
        int first_group = (column * MMA_N + span * SCALE_SPAN) / 8;
        float2 w_scales = *reinterpret_cast<const float2*>(&stage.w_scales[block][first_group]);
        UNROLL
        for (int h = 0; h < 2; ++h) {
          float x_scale = stage.x_scales[block][(row + 8 * h) % TILE_M];
          scales[block][span][0][h] = w_scales.x * x_scale;
          scales[block][span][1][h] = w_scales.y * x_scale;
        }
      }
    }
    if (column == NUM_MMA_COLUMNS - 1) fence_async_proxy();  // for the loads of the scales
    wgmma_commit_and_wait();
    pin_registers(block_sums);
    if (column == NUM_MMA_COLUMNS - 1) cursor.release<CLUSTER_SIZE>();

    UNROLL
    for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
      UNROLL
      for (int i = 0; i < NUM_ACCUMULATORS; ++i) {
        float scale = scales[block][i / (SCALE_SPAN / 2)][i / 4 % 2][i / 2 % 2];
        acc[column][i] = fmaf(block_sums[block][i], scale, acc[column][i]);
      }
    }
    pin_registers(acc[column]);
  }
}
#else
DEVICE void multiply_stage(Accumulators& acc, Cursor& cursor, int warpgroup, int row) {
  static_assert(NUM_MMA_COLUMNS == 1);
  const Stage& stage = cursor.wait();
  pin_registers(acc);
  wgmma_fence();
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    start_k_block(acc[0], stage.x[block][warpgroup * WGMMA_M], stage.w[block], true);
  }
  wgmma_commit_and_wait();
  pin_registers(acc);
  cursor.release<CLUSTER_SIZE>();
}
#endif

DEVICE void multiply_split(Accumulators& acc, Cursor& cursor, const GemmArguments& args, int warpgroup, int row) {
  for (int k_block = 0; k_block < args.num_k_blocks / SPLIT_K; k_block += STAGE_K_BLOCKS) {
    multiply_stage(acc, cursor, warpgroup, row);
    cursor.advance();
  }
}

// Stores 16 columns of a token, of which each lane of a quad holds a pair in each half.
DEVICE void store_columns(const GemmArguments& args, int token, int column, const float (&values)[2][2], bool is_live) {
  int quad_lane = lane_index() % 4;
  i64 offset = i64(token) * args.out_stride + column;
  if constexpr (OUTPUT == Output::HALF) {
    // Neighbours swap pairs, so that a quad writes a whole 32-byte sector at once.
    u32 left = pack_halves(values[0][0], values[0][1]);
    u32 right = pack_halves(values[1][0], values[1][1]);
    bool takes_right = quad_lane % 2;
    u32 received = __shfl_xor_sync(~0u, takes_right ? left : right, 1);
    uint2 four = takes_right ? make_uint2(received, right) : make_uint2(left, received);
    u16* target = static_cast<u16*>(args.out) + offset + 8 * takes_right + 4 * (quad_lane / 2);
    if (is_live) *reinterpret_cast<uint2*>(target) = four;
  } else if (is_live) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      float* target = static_cast<float*>(args.out) + offset + 8 * half + 2 * quad_lane;
      if constexpr (OUTPUT == Output::ADD_TO_FLOAT) {
        add_to_global(target, values[half][0], values[half][1]);
      } else {
        *reinterpret_cast<float2*>(target) = make_float2(values[half][0], values[half][1]);
      }
    }
  }
}

constexpr int FEATURES_PER_COLUMN = GATED ? 2 : 1;

// A thread's result for token `row + 8h`, in column 8j + 2 * (lane % 4) + e of the tile.
DEVICE float result(const Accumulators& acc, const GemmArguments& args, TileOrigin origin, int j, int h, int e) {
  int feature = 8 * j * FEATURES_PER_COLUMN;
  const float* sums = &acc[feature / MMA_N][feature % MMA_N / 2 + 2 * h + e];
  BiasPair bias(args.bias, origin.feature + feature + 2 * (lane_index() % 4) + e, args.out_features);
  return (GATED ? bias.gated(sums[0], sums[4]) : bias.ungated(sums[0], 0)) * args.output_scale;
}

DEVICE void store_tile(const Accumulators& acc, const GemmArguments& args, TileOrigin origin, int row, int num_tokens) {
  UNROLL
  for (int j = 0; j < TILE_N / FEATURES_PER_COLUMN / 8; j += 2) {
    int feature = origin.feature + 8 * j * FEATURES_PER_COLUMN;
    UNROLL
    for (int h = 0; h < 2; ++h) {
      float values[2][2];
      UNROLL
      for (int i = 0; i < 4; ++i) values[i / 2][i % 2] = result(acc, args, origin, j + i / 2, h, i % 2);
      int token = origin.token + row + 8 * h;
      bool is_live = row + 8 * h < TILE_M && token < num_tokens && feature < args.out_features;
      store_columns(args, token, feature / FEATURES_PER_COLUMN, values, is_live);
    }
  }
}

// Each lane of a quad has two bytes from each of four groups of 8 columns. Returns all of group `lane % 4`.
DEVICE uint2 transpose_in_quad(u32 groups_0_1, u32 groups_2_3) {
  bool is_upper = lane_index() & 2;
  u32 received = __shfl_xor_sync(~0u, is_upper ? groups_0_1 : groups_2_3, 2);
  u32 low_columns = is_upper ? received : groups_0_1;
  u32 high_columns = is_upper ? groups_2_3 : received;

  bool is_odd = lane_index() & 1;
  u32 even_group = __byte_perm(low_columns, high_columns, 0x5410);
  u32 odd_group = __byte_perm(low_columns, high_columns, 0x7632);
  received = __shfl_xor_sync(~0u, is_odd ? even_group : odd_group, 1);
  u32 from_even_lane = is_odd ? received : even_group;
  u32 from_odd_lane = is_odd ? odd_group : received;
  return {__byte_perm(from_even_lane, from_odd_lane, 0x5410), __byte_perm(from_even_lane, from_odd_lane, 0x7632)};
}

// Stores a tile that is one group of the next GEMM's input, with the bits that quantize.cu would give it.
DEVICE void store_fp8_tile(const Accumulators& acc, const GemmArguments& args, TileOrigin origin, int row,
                           int num_tokens) {
  constexpr int NUM_COLUMNS = TILE_N / FEATURES_PER_COLUMN;
  static_assert(OUTPUT != Output::FP8 || NUM_COLUMNS == 128);
  int first_column = origin.feature / FEATURES_PER_COLUMN;
  UNROLL
  for (int h = 0; h < 2; ++h) {
    float values[NUM_COLUMNS / 4];
    float absmax = 0;
    UNROLL
    for (int j = 0; j < NUM_COLUMNS / 8; ++j) {
      u32 halves = pack_halves(result(acc, args, origin, j, h, 0), result(acc, args, origin, j, h, 1));
      UNROLL
      for (int e = 0; e < 2; ++e) {
        values[2 * j + e] = unpack_half(halves, e);
        absmax = fmaxf(absmax, fabsf(values[2 * j + e]));
      }
    }
    Fp8Rounder rounder = Fp8Rounder::of_group<4>(absmax);

    int token = origin.token + row + 8 * h;
    uint2* target = reinterpret_cast<uint2*>(static_cast<u8*>(args.out) + i64(token) * args.out_stride + first_column);
    UNROLL
    for (int j = 0; j < NUM_COLUMNS / 8; j += 4) {
      uint2 eight = transpose_in_quad(rounder.round_four(&values[2 * j]), rounder.round_four(&values[2 * j + 4]));
      if (token < num_tokens) target[j + lane_index() % 4] = eight;
    }
    if (token < num_tokens && lane_index() % 4 == 0) {
      args.out_scales[first_column / NUM_COLUMNS * args.out_scales_stride + token] = rounder.scale();
    }
  }
}

DEVICE void consume(StageRing& ring, const GemmArguments& args, int warp) {
  int row = 16 * warp + lane_index() / 4;
  pdl_wait();
  int num_tokens = *args.num_tokens;

  Cursor cursor(ring);
  for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
    LoraTerm lora(args, own_origin(schedule), row);
    Accumulators acc = {};
    if constexpr (SPLIT_K == 1) {
      multiply_split(acc, cursor, args, warp / 4, row);
    } else {
      _Pragma("unroll 1") for (int split = 0; split < SPLIT_K; ++split) {
        Accumulators part = {};
        multiply_split(part, cursor, args, warp / 4, row);
        UNROLL
        for (int i = 0; i < NUM_ACCUMULATORS; ++i) acc[0][i] += part[0][i];
      }
    }
    if (schedule.is_last_tile()) pdl_launch_dependents();
    lora.add_to(acc);
    if constexpr (OUTPUT == Output::FP8) {
      store_fp8_tile(acc, args, own_origin(schedule), row, num_tokens);
    } else {
      store_tile(acc, args, own_origin(schedule), row, num_tokens);
    }
  }
  if constexpr (CLUSTER_SIZE > 1) cluster_sync();  // other blocks may still release stages here
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
                const __grid_constant__ TensorMap x_scales, const __grid_constant__ TensorMap w_scales,
                const GemmArguments args) {
  StageRing& ring = shared_storage<StageRing>();
  if (threadIdx.x == 0) ring.init(NUM_PRODUCERS, NUM_CONSUMER_WARPS * CLUSTER_SIZE);
  CLUSTER_SIZE > 1 ? cluster_sync() : __syncthreads();

  int warp = warp_index();
  if (warp < NUM_CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) take_consumer_registers();
    consume(ring, args, warp);
  } else {
    if constexpr (MOVES_REGISTERS) keep_producer_registers();
    if (lane_index() != 0) return;
    if (warp == WEIGHT_PRODUCER) produce_weights(ring, w, w_scales, args);
    if (warp == ACTIVATION_PRODUCER) produce_activations(ring, x, x_scales, args);
  }
}
