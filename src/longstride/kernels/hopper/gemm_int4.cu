// GEMM with 4-bit integer weights and bfloat16 activations, after Marlin (arXiv:2408.11743).
//
// Weights are the tensor cores' left operand, which comes from registers: a warp dequantises its panel of 16 features
// there, from the layout that gemm/packing.py describes. Up to 16 tokens take mma.sync, and more take wgmma.
//
// K is cut into SPLIT_K equal parts, a number that depends on the weight's shape alone. Each is summed from zero, and
// the sums are added in order. With few tokens each part has a block of a cluster, and the sums meet in distributed
// shared memory. With many, one block takes the parts in turn, and a cluster shares its activations by multicast.
// The bits are the same.
#include "gemm.cuh"
#include "wgmma.cuh"

constexpr int K_BLOCK = K_BLOCK_BYTES / 2;
constexpr int STAGE_K = STAGE_K_BLOCKS * K_BLOCK;
constexpr int UNIT_K = 32;  // a warp loads a unit of 16 x 32 weights at once, as two words a lane
constexpr int NUM_PANELS = NUM_CONSUMER_WARPS;
constexpr int STAGE_GROUPS = ceil_div(STAGE_K, GROUP_SIZE);
constexpr int NUM_ACCUMULATORS = TILE_M / 2;
constexpr int CLUSTER_K = PARALLEL_SPLIT_K ? CLUSTER_SIZE : 1;
constexpr int CLUSTER_N = PARALLEL_SPLIT_K ? 1 : CLUSTER_SIZE;
constexpr int SPLITS_PER_BLOCK = SPLIT_K / CLUSTER_K;
constexpr int LAUNCH_LEAD = 4;  // the next kernel may start this many stages before the last load
static_assert(IS_BFLOAT16 && TILE_N == 16 * NUM_PANELS && (CLUSTER_K == 1 || CLUSTER_K == SPLIT_K));

struct alignas(1024) Stage {
  u8 x[STAGE_K_BLOCKS][TILE_M][K_BLOCK_BYTES];
  uint2 w[NUM_PANELS][STAGE_K / UNIT_K][WARP_SIZE];
  alignas(128) u32 scales[NUM_PANELS][STAGE_GROUPS][8];  // float16, of features r and r + 8
  alignas(128) u16 zeros[NUM_PANELS][STAGE_GROUPS][8];   // int8, likewise
};

using StageRing = Ring<Stage, NUM_STAGES>;
using Cursor = RingCursor<Stage, NUM_STAGES>;
using Schedule = TileSchedule<TILE_M, TILE_N * CLUSTER_N>;

// Accumulator 4j + 2h + e of a thread holds feature lane / 4 + 8h of its panel, and token 8j + 2 * (lane % 4) + e.
using Accumulators = float[NUM_ACCUMULATORS];

DEVICE TileOrigin own_origin(const Schedule& schedule) {
  TileOrigin origin = schedule.origin();
  if constexpr (CLUSTER_N > 1) origin.feature += cluster_rank() * TILE_N;
  return origin;
}

struct KRange {
  int begin;
  int end;
};

DEVICE KRange own_k_blocks(const GemmArguments& args) {
  int count = args.num_k_blocks / CLUSTER_K;
  int begin = CLUSTER_K > 1 ? cluster_rank() * count : 0;
  return {begin, begin + count};
}

DEVICE void produce_weights(StageRing& ring, const TensorMap& w, const TensorMap& scales, const TensorMap& zeros,
                            const GemmArguments& args) {
  constexpr int NUM_BYTES = sizeof(Stage::w) + sizeof(Stage::scales) + (HAS_ZEROS ? sizeof(Stage::zeros) : 0);
  KRange range = own_k_blocks(args);
  Cursor cursor(ring);
  for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
    int panel = own_origin(schedule).feature / 16;
    for (int k_block = range.begin; k_block < range.end; k_block += STAGE_K_BLOCKS) {
      if (range.end - k_block <= LAUNCH_LEAD * STAGE_K_BLOCKS && schedule.is_last_tile()) pdl_launch_dependents();

      // The maps count in elements of 8 bytes: one for each input of a panel, and four or two for each group.
      int k = k_block * K_BLOCK;
      int group = k / GROUP_SIZE;
      Stage& stage = cursor.acquire(NUM_BYTES);
      tma_load(stage.w, w, cursor.full_barrier(), panel, k, schedule.weight_policy());
      tma_load(stage.scales, scales, cursor.full_barrier(), panel, 4 * group);
      if constexpr (HAS_ZEROS) tma_load(stage.zeros, zeros, cursor.full_barrier(), panel, 2 * group);
      cursor.advance();
    }
  }
}

DEVICE void produce_activations(StageRing& ring, const TensorMap& x, const GemmArguments& args) {
  prefetch_tensor_map(x);
  pdl_wait();

  KRange range = own_k_blocks(args);
  Cursor cursor(ring);
  for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
    int token = schedule.origin().token;
    for (int k_block = range.begin; k_block < range.end; k_block += STAGE_K_BLOCKS) {
      Stage& stage = cursor.acquire(sizeof(Stage::x));
      int own_block = CLUSTER_N > 1 ? cluster_rank() * (STAGE_K_BLOCKS / CLUSTER_N) : 0;
      tma_load_swizzled<CLUSTER_N>(stage.x[own_block], x, cursor.full_barrier(), token, k_block + own_block);
      cursor.advance();
    }
  }
}

// Turns the codes of one feature and group into bfloat16 weights, times 2^-23 and rounded once.
//
// A code u in the low bits of a bfloat16 reads as u * 2^-133, and one in the next four bits as 16 times that. So a
// mask and a multiply-add make two weights.
class Dequantizer {
 public:
  static constexpr float RESULT_SCALE = 0x1p23f;  // undoes the 2^-23

  DEVICE Dequantizer() {}

  DEVICE Dequantizer(const Stage& stage, int panel, int group, int h) {
    int r = lane_index() / 4;
    float scale = float16_to_float(stage.scales[panel][group][r] >> 16 * h);
    if constexpr (HAS_ZEROS) {
      float zero = 8 + static_cast<signed char>(stage.zeros[panel][group][r] >> 8 * h);
      factors_[0] = twice(0x1p110f);
      factors_[1] = twice(0x1p106f);
      addend_ = twice(zero * -0x1p-23f);
      scale_ = twice(scale);
    } else {  // the zero point is 8, a power of two, so the scale folds in without more rounding
      u32 rounded = twice(scale);
      factors_[0] = fma_bfloat16_pairs(rounded, twice(0x1p110f), NEGATIVE_ZEROS);
      factors_[1] = fma_bfloat16_pairs(rounded, twice(0x1p106f), NEGATIVE_ZEROS);
      addend_ = fma_bfloat16_pairs(rounded, twice(8 * -0x1p-23f), NEGATIVE_ZEROS);
    }
  }

  // Pair 0 to 3 of a word.
  DEVICE u32 operator()(u32 word, int pair) const {
    u32 codes = word >> 8 * (pair / 2) & 0x000F000F << 4 * (pair % 2);
    u32 weights = fma_bfloat16_pairs(codes, factors_[pair % 2], addend_);
    return HAS_ZEROS ? fma_bfloat16_pairs(weights, scale_, 0) : weights;
  }

 private:
  static constexpr u32 NEGATIVE_ZEROS = 0x80008000;
  static DEVICE u32 twice(float value) { return pack_halves(value, value); }

  u32 factors_[2];
  u32 addend_;
  u32 scale_;
};

using Fragments = u32[MMAS_PER_K_BLOCK][4];

DEVICE void multiply_k_block(Accumulators& acc, Fragments& weights, const u8 (&x)[TILE_M][K_BLOCK_BYTES]) {
#if TILE_M <= 16
  int row = lane_index() % 8;
  UNROLL
  for (int mma = 0; mma < MMAS_PER_K_BLOCK; mma += 2) {
    int swizzled_chunk = (2 * mma + lane_index() / 8) ^ row;
    UNROLL
    for (int j = 0; j < TILE_M / 8; ++j) {
      u32 tokens[4];
      load_four_matrices(tokens, &x[8 * j + row][16 * swizzled_chunk]);
      mma_m16n8k16(&acc[4 * j], weights[mma], &tokens[0]);
      mma_m16n8k16(&acc[4 * j], weights[mma + 1], &tokens[2]);
    }
  }
#else
  u64 descriptor = wgmma_descriptor(x);
  pin_registers(weights);
  pin_registers(acc);
  wgmma_fence();
  UNROLL
  for (int mma = 0; mma < MMAS_PER_K_BLOCK; ++mma) {
    wgmma(acc, weights[mma], advance_descriptor(descriptor, mma * MMA_K_BYTES), true);
  }
#endif
}

DEVICE void multiply_stage(Accumulators& acc, Cursor& cursor, int panel) {
  const Stage& stage = cursor.wait();
  Dequantizer dequantizers[2];
  Fragments weights[STAGE_K_BLOCKS];  // wgmma reads them until the wait, so each k-block has its own
  UNROLL
  for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      int unit = 2 * block + half;
      uint2 words = stage.w[panel][unit][lane_index()];
      UNROLL
      for (int h = 0; h < 2; ++h) {
        if (unit * UNIT_K % GROUP_SIZE == 0) dequantizers[h] = Dequantizer(stage, panel, unit * UNIT_K / GROUP_SIZE, h);
        UNROLL
        for (int pair = 0; pair < 4; ++pair) {
          weights[block][2 * half + pair / 2][2 * (pair % 2) + h] = dequantizers[h](h ? words.y : words.x, pair);
        }
      }
    }
    multiply_k_block(acc, weights[block], stage.x[block]);
  }
  if constexpr (TILE_M > 16) {
    wgmma_commit_and_wait();
    pin_registers(acc);
  } else {
    fence_async_proxy();
  }
  cursor.release<CLUSTER_N>();
}

// Adds up the sums of the cluster's blocks in order. Returns whether this warp holds the total of its panel.
DEVICE bool reduce_in_cluster(Accumulators& acc, StageRing& ring, int panel) {
  using Inbox = float4[ceil_div(NUM_PANELS, CLUSTER_K)][CLUSTER_K][NUM_ACCUMULATORS / 4][WARP_SIZE];
  static_assert(CLUSTER_K == 1 || sizeof(Inbox) <= sizeof(ring.stages));
  auto& parts = reinterpret_cast<Inbox&>(ring.stages)[panel / CLUSTER_K];
  int owner = panel % CLUSTER_K;

  cluster_sync();  // a cluster has one tile, so every ring is now idle
  UNROLL
  for (int j = 0; j < NUM_ACCUMULATORS / 4; ++j) {
    store_in_cluster(cluster_address(&parts[cluster_rank()][j][lane_index()], owner), &acc[4 * j]);
  }
  cluster_sync_stores();
  if (owner != cluster_rank()) return false;

  UNROLL
  for (int j = 0; j < NUM_ACCUMULATORS / 4; ++j) {
    UNROLL
    for (int rank = 0; rank < CLUSTER_K; ++rank) {
      float4 part = parts[rank][j][lane_index()];
      float values[4] = {part.x, part.y, part.z, part.w};
      UNROLL
      for (int i = 0; i < 4; ++i) acc[4 * j + i] = (rank ? acc[4 * j + i] : 0.0f) + values[i];
    }
  }
  return true;
}

// The store is predicated in PTX: given an `if`, the compiler would branch around each element's arithmetic.
DEVICE void store_element(void* target, float value, bool is_live) {
#define IF_LIVE(INSTRUCTION, OPERAND)                                                                         \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p " INSTRUCTION " [%0], %1; }" ::"l"(target), OPERAND, \
               "r"(int(is_live)))
  if constexpr (OUTPUT == Output::HALF) IF_LIVE("st.global.b16", "h"(u16(pack_halves(value, value))));
  if constexpr (OUTPUT == Output::FLOAT) IF_LIVE("st.global.f32", "f"(value));
  if constexpr (OUTPUT == Output::ADD_TO_FLOAT) IF_LIVE("red.global.add.f32", "f"(value));
#undef IF_LIVE
}

DEVICE void store_panel(const Accumulators& acc, const GemmArguments& args, TileOrigin origin, int num_tokens) {
  constexpr int ELEMENT_BYTES = OUTPUT == Output::HALF ? 2 : 4;
  if (origin.feature >= args.out_features) return;
  int first_token = origin.token + 2 * (lane_index() % 4);
  int column = (GATED ? origin.feature / 2 : origin.feature) + lane_index() / 4;
  u8* out = static_cast<u8*>(args.out) + (i64(first_token) * args.out_stride + column) * ELEMENT_BYTES;

  UNROLL
  for (int j = 0; j < TILE_M / 8; ++j) {
    UNROLL
    for (int e = 0; e < 2; ++e) {
      bool is_live = 8 * j + e < num_tokens - first_token;
      u8* target = out + i64((8 * j + e) * ELEMENT_BYTES) * args.out_stride;
      float first = acc[4 * j + e] * Dequantizer::RESULT_SCALE;
      float second = acc[4 * j + 2 + e] * Dequantizer::RESULT_SCALE;
      if constexpr (GATED) {
        store_element(target, swiglu(first, second) * args.output_scale, is_live);
      } else {
        store_element(target, first * args.output_scale, is_live);
        store_element(target + 8 * ELEMENT_BYTES, second * args.output_scale, is_live);
      }
    }
  }
}

DEVICE void consume(StageRing& ring, const GemmArguments& args, int panel) {
  pdl_wait();
  int num_tokens = *args.num_tokens;
  int stages_per_split = args.num_k_blocks / (SPLIT_K * STAGE_K_BLOCKS);

  Cursor cursor(ring);
  for (Schedule schedule(args); schedule.has_tile(); schedule.advance()) {
    Accumulators total = {};
    _Pragma("unroll 1") for (int split = 0; split < SPLITS_PER_BLOCK; ++split) {
      Accumulators acc = {};
      for (int step = 0; step < stages_per_split; ++step) {
        multiply_stage(acc, cursor, panel);
        cursor.advance();
      }
      UNROLL
      for (int i = 0; i < NUM_ACCUMULATORS; ++i) total[i] = SPLITS_PER_BLOCK > 1 ? total[i] + acc[i] : acc[i];
    }

    if (CLUSTER_K > 1 && !reduce_in_cluster(total, ring, panel)) return;
    TileOrigin origin = own_origin(schedule);
    store_panel(total, args, {origin.token, origin.feature + 16 * panel}, num_tokens);
  }
  if constexpr (CLUSTER_N > 1) cluster_sync();  // other blocks may still release stages here
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
                const __grid_constant__ TensorMap scales, const __grid_constant__ TensorMap zeros,
                const GemmArguments args) {
  StageRing& ring = shared_storage<StageRing>();
  if (threadIdx.x == 0) ring.init(NUM_PRODUCERS, NUM_CONSUMER_WARPS * CLUSTER_N);
  CLUSTER_N > 1 ? cluster_sync() : __syncthreads();

  int warp = warp_index();
  if (warp < NUM_CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) take_consumer_registers();
    consume(ring, args, warp);
  } else {
    if constexpr (MOVES_REGISTERS) keep_producer_registers();
    if (lane_index() != 0) return;
    if (warp == WEIGHT_PRODUCER) produce_weights(ring, w, scales, zeros, args);
    if (warp == ACTIVATION_PRODUCER) produce_activations(ring, x, args);
  }
}
