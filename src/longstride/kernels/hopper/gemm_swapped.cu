// GEMM with swapped operands: the weights are the tensor cores' left operand, and each warp has a panel of 16 features.
//
// That suits few tokens, as the right operand may be 8 wide, and weights that are dequantised in registers. A header
// for each layout of the weights loads and multiplies them; see gemm_swapped.cuh.
//
// K is cut into SPLIT_K equal parts, a number that depends on the weight's shape alone. Each is summed from zero, and
// the sums are added in order. With few tokens each part has a block of a cluster, and the sums meet in distributed
// shared memory. With many, one block takes the parts in turn, and a cluster shares its activations by multicast.
// The bits are the same.
//
// With few tokens the aim is to keep memory busy between two GEMMs. The next one is launched at once, so each of its
// blocks starts when an SM has room, and fills its ring while it waits for its input. Prefetching into L2 is slower.
#include "lora_expand_swapped.cuh"
#if IS_ROW_MAJOR
#include "weights_row_major.cuh"
#elif defined(WEIGHT_BITS)
#include "weights_blocks.cuh"
#else
#include "weights_int4.cuh"
#endif

constexpr int CLUSTER_K = PARALLEL_SPLIT_K ? CLUSTER_SIZE : 1;
constexpr int CLUSTER_N = PARALLEL_SPLIT_K ? 1 : CLUSTER_SIZE;
constexpr int SPLITS_PER_BLOCK = SPLIT_K / CLUSTER_K;
static_assert(CLUSTER_K == 1 || CLUSTER_K == SPLIT_K);

using StageRing = Ring<Stage, NUM_STAGES>;
static_assert(sizeof(StageRing) + LORA_BYTES + TABLE_BYTES <= SHARED_BYTES);
using Cursor = RingCursor<Stage, NUM_STAGES>;
using Schedule = TileSchedule<TILE_M, TILE_N * CLUSTER_N>;

DEVICE StageOrigin own_origin(const Schedule& schedule, int k_block = 0) {
  TileOrigin tile = schedule.origin();
  if constexpr (CLUSTER_N > 1) tile.feature += cluster_rank() * TILE_N;
  return {tile.token, tile.feature, k_block};
}

// Walks a block's stages, tile by tile.
class StageWalk {
 public:
  DEVICE explicit StageWalk(const GemmArguments& args) : schedule_(args) {
    int num_k_blocks = args.num_k_blocks / CLUSTER_K;
    first_k_block_ = CLUSTER_K > 1 ? cluster_rank() * num_k_blocks : 0;
    end_k_block_ = first_k_block_ + num_k_blocks;
    start_tile();
  }

  DEVICE bool has_stage() const { return schedule_.has_tile(); }
  DEVICE bool is_in_last_tile() const { return schedule_.is_last_tile(); }
  DEVICE StageOrigin origin() const { return origin_; }
  DEVICE u64 weight_policy() const { return schedule_.weight_policy(); }

  DEVICE void advance() {
    origin_.k_block += STAGE_K_BLOCKS;
    if (origin_.k_block < end_k_block_) return;
    schedule_.advance();
    start_tile();
  }

 private:
  DEVICE void start_tile() {
    if (has_stage()) origin_ = own_origin(schedule_, first_k_block_);
  }

  Schedule schedule_;
  StageOrigin origin_;
  int first_k_block_;
  int end_k_block_;
};

DEVICE void produce_weights(StageRing& ring, const OperandMaps& maps, const GemmArguments& args) {
  Cursor cursor(ring);
  for (StageWalk walk(args); walk.has_stage(); walk.advance()) {
    Stage& stage = cursor.acquire(WEIGHT_BYTES);
    load_weights(stage, maps, cursor.full_barrier(), walk.origin(), walk.weight_policy());
    cursor.advance();
  }
}

DEVICE void produce_activations(StageRing& ring, const OperandMaps& maps, const GemmArguments& args) {
  prefetch_tensor_map(maps.x);
  if constexpr (X_SCALE_BYTES > 0) prefetch_tensor_map(maps.extra);
  Cursor cursor(ring);
  StageWalk walk(args);
  if (!args.input_is_ready) pdl_wait();

  for (; walk.has_stage(); walk.advance()) {
    if (TILE_M <= 16 || walk.is_in_last_tile()) pdl_launch_dependents();
    StageOrigin origin = walk.origin();
    origin.k_block += first_x_block(args, origin.feature);
    Stage& stage = cursor.acquire(sizeof(Stage::x) + X_SCALE_BYTES);
    int own_block = CLUSTER_N > 1 ? cluster_rank() * (STAGE_K_BLOCKS / CLUSTER_N) : 0;
    tma_load_swizzled<CLUSTER_N>(stage.x[own_block], maps.x, cursor.full_barrier(), origin.token,
                                 origin.k_block + own_block);
    load_x_scales(stage, maps, cursor.full_barrier(), origin);
    cursor.advance();
  }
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

DEVICE void store_panel(const Accumulators& acc, const LoraTerm& lora, BiasPair bias, const GemmArguments& args,
                        StageOrigin tile, int panel, int num_tokens) {
  constexpr int ELEMENT_BYTES = OUTPUT == Output::HALF ? 2 : 4;
  int first_feature = tile.feature + PANEL_ROWS * panel;
  int num_features = min(args.out_features, tile.feature + TILE_N) - first_feature;
  int row = lane_index() / 4;
  if (row >= num_features) return;

  int first_token = tile.token + 2 * (lane_index() % 4);
  int column = (GATED ? first_feature / 2 : first_feature) + row;
  u8* out = static_cast<u8*>(args.out) + (i64(first_token) * args.out_stride + column) * ELEMENT_BYTES;
  UNROLL
  for (int j = 0; j < TILE_M / 8; ++j) {
    UNROLL
    for (int e = 0; e < 2; ++e) {
      bool is_live = 8 * j + e < num_tokens - first_token;
      u8* target = out + i64((8 * j + e) * ELEMENT_BYTES) * args.out_stride;
      float first = lora.add_to(acc[4 * j + e] * RESULT_SCALE, 4 * j + e);
      float second = lora.add_to(acc[4 * j + 2 + e] * RESULT_SCALE, 4 * j + 2 + e);
      if constexpr (GATED) {
        store_element(target, bias.gated(first, second) * args.output_scale, is_live);
      } else {
        store_element(target, bias.ungated(first, 0) * args.output_scale, is_live);
        store_element(target + 8 * ELEMENT_BYTES, bias.ungated(second, 1) * args.output_scale,
                      is_live && row + 8 < num_features);
      }
    }
  }
}

DEVICE void start_lora_panel(auto& lora, const Schedule& schedule, int panel) {
  if (LORA_BYTES == 0 || !schedule.has_tile()) return;
  bool is_owner = CLUSTER_K == 1 || panel % CLUSTER_K == cluster_rank();
  lora.start_panel(own_origin(schedule).feature + PANEL_ROWS * panel, is_owner && PANEL_ROWS * panel < TILE_N);
}

#if LORA_WARPS
constexpr int FIRST_LORA_WARP = NUM_CONSUMER_WARPS + NUM_PRODUCERS;
static_assert(NUM_THREADS == (FIRST_LORA_WARP + NUM_PANELS) * WARP_SIZE);

// A lone block counts as half as large again, which leaves the registers for a block of the next lora_shrink.cu.
constexpr int THREAD_BOUND = BLOCKS_PER_SM == 1 ? NUM_THREADS * 3 / 2 : NUM_THREADS;

DEVICE LoraStorage& lora_storage(StageRing& ring) { return *reinterpret_cast<LoraStorage*>(&ring + 1); }

DEVICE void produce_lora_terms(LoraStorage& storage, const GemmArguments& args, int panel) {
  RingCursor<TileTerms, 1> cursor(storage.terms);
  Schedule schedule(args);
  TermComputer computer(args, &storage, panel);
  start_lora_panel(computer, schedule, panel);
  if (!args.input_is_ready) pdl_wait();

  for (; schedule.has_tile(); schedule.advance()) {
    computer.compute();
    computer.send(cursor);
    start_lora_panel(computer, schedule.next(), panel);
  }
}
#else
constexpr int THREAD_BOUND = NUM_THREADS;
#endif

DEVICE void consume(StageRing& ring, const GemmArguments& args, int panel) {
#if TABLE_BYTES
  fill_pair_table<NUM_CONSUMER_WARPS * WARP_SIZE>();
#endif
  Cursor cursor(ring);
  Schedule schedule(args);
  int stages_per_split = ceil_div(args.num_k_blocks, SPLIT_K * STAGE_K_BLOCKS);
  LoraTerm lora(args, &ring + 1, panel);
  start_lora_panel(lora, schedule, panel);
  if (!args.input_is_ready) pdl_wait();
  int num_tokens = __ldcg(args.num_tokens);

  for (; schedule.has_tile(); schedule.advance()) {
    StageOrigin tile = own_origin(schedule);
    BiasPair bias(args.bias, tile.feature + PANEL_ROWS * panel + lane_index() / 4, args.out_features);
    lora.compute();
    Accumulators total = {};
    _Pragma("unroll 1") for (int split = 0; split < SPLITS_PER_BLOCK; ++split) {
      Accumulators acc = {};
      for (int step = 0; step < stages_per_split; ++step) {
        multiply_stage(acc, cursor.wait(), tile, panel);
        cursor.release<CLUSTER_N>();
        cursor.advance();
      }
      UNROLL
      for (int i = 0; i < NUM_ACCUMULATORS; ++i) total[i] = SPLITS_PER_BLOCK > 1 ? total[i] + acc[i] : acc[i];
    }

    if (CLUSTER_K > 1 && !reduce_in_cluster(total, ring, panel)) return;
    lora.receive();
    store_panel(total, lora, bias, args, tile, panel, num_tokens);
    start_lora_panel(lora, schedule.next(), panel);
  }
  if constexpr (CLUSTER_N > 1) cluster_sync();  // other blocks may still release stages here
}

// Under launch bounds the compiler spares registers that nothing else wants, by recomputing addresses in the main loop.
// The block decoder has no time for that. These limits are what one block an SM allows.
#if defined(WEIGHT_BITS) && TILE_M <= 16 && BLOCKS_PER_SM == 1 && !MOVES_REGISTERS && !LORA_WARPS
#define REGISTER_LIMIT __maxnreg__(NUM_THREADS <= 512 ? 128 : NUM_THREADS <= 640 ? 96 : 80)
#else
#define REGISTER_LIMIT __launch_bounds__(THREAD_BOUND, BLOCKS_PER_SM)
#endif

extern "C" __global__ void REGISTER_LIMIT KERNEL_NAME(const __grid_constant__ OperandMaps maps,
                                                      const GemmArguments args) {
  StageRing& ring = shared_storage<StageRing>();
  if (threadIdx.x == 0) ring.init(NUM_PRODUCERS, NUM_CONSUMER_WARPS * CLUSTER_N);
#if LORA_WARPS
  if (threadIdx.x == 0) lora_storage(ring).terms.init(NUM_PANELS, NUM_CONSUMER_WARPS);
#endif
  CLUSTER_N > 1 ? cluster_sync() : __syncthreads();

  int warp = warp_index();
#if LORA_WARPS
  if (warp >= FIRST_LORA_WARP) return produce_lora_terms(lora_storage(ring), args, warp - FIRST_LORA_WARP);
#endif
  if (warp < NUM_CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) take_consumer_registers();
    consume(ring, args, warp);
    if (threadIdx.x == 0) pdl_wait();  // see `GemmArguments::input_is_ready`
  } else {
    if constexpr (MOVES_REGISTERS) keep_producer_registers();
    if (lane_index() != 0) return;
    if (warp == WEIGHT_PRODUCER) produce_weights(ring, maps, args);
    if (warp == ACTIVATION_PRODUCER) produce_activations(ring, maps, args);
  }
}
