// The down projections of a few tokens' experts, and their weighted sum; see moe_stream.cuh.
//
// A block has the same PANELS_PER_BLOCK panels of each of one token's experts. The router has finished when the kernel
// starts, so it fills its rings before its input is ready. A wider shared expert has a longer ring, to keep pace.
#include "moe_stream.cuh"

constexpr int BLOCK_FEATURES = PANELS_PER_BLOCK * PANEL_ROWS;
constexpr int BLOCKS_PER_TOKEN = PANELS_PER_EXPERT / PANELS_PER_BLOCK;
static_assert(PANELS_PER_EXPERT % PANELS_PER_BLOCK == 0);
static_assert(NUM_THREADS == PANELS_PER_BLOCK * EXPERTS_PER_TOKEN * WARP_SIZE);

struct Storage {
  Chunk rings[PANELS_PER_BLOCK][TOP_K * NUM_STAGES + HAS_SHARED * NUM_SHARED_STAGES];
  float results[EXPERTS_PER_TOKEN][BLOCK_FEATURES];
  float weights[EXPERTS_PER_TOKEN];
};

// Returns the expert of a rank with its weight, in every lane.
DEVICE Choice find_choice(const StreamArguments& args, int token, int rank) {
  if (HAS_SHARED && rank == TOP_K) {
    return {0, CHOOSES_EXPERTS ? args.logits.shared_weight(token) : __ldcg(args.shared_weights + token)};
  }
  if constexpr (!CHOOSES_EXPERTS) {
    return {__ldcg(args.topk_ids + token * TOP_K + rank), __ldcg(args.topk_weights + token * TOP_K + rank)};
  }
  Choice choice = choose_experts(args.logits, token);
  return {__shfl_sync(~0u, choice.expert, rank), __shfl_sync(~0u, choice.weight, rank)};
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS) KERNEL_NAME(const __grid_constant__ StreamArguments args) {
  pdl_launch_dependents();
  Storage& storage = shared_storage<Storage>();
  int lane = lane_index();
  int token = blockIdx.x / BLOCKS_PER_TOKEN;
  int rank = warp_index() % EXPERTS_PER_TOKEN;
  int panel_in_block = warp_index() / EXPERTS_PER_TOKEN;
  int panel = blockIdx.x % BLOCKS_PER_TOKEN * PANELS_PER_BLOCK + panel_in_block;
  int column = blockIdx.x % BLOCKS_PER_TOKEN * BLOCK_FEATURES + threadIdx.x % BLOCK_FEATURES;
  float* out = static_cast<float*>(args.out) + i64(token) * args.out_stride + column;

  int num_tokens = __ldcg(args.num_tokens);
  Choice choice = find_choice(args, token, rank);
  if (token >= num_tokens) {
    pdl_wait();
    if (!ADD_RESIDUAL) *out = 0;
    return;
  }

  bool is_shared = HAS_SHARED && rank == TOP_K;
  const ExpertWeights& weights = is_shared ? args.shared : args.routed;
  Chunk* ring = &storage.rings[panel_in_block][rank * NUM_STAGES];
  const u16* x = args.x + i64(token * EXPERTS_PER_TOKEN + rank) * args.x_stride;
  PanelStream<IN_FEATURES, NUM_STAGES> routed{ring, weights, i64(choice.expert) * PANELS_PER_EXPERT + panel, x};
  PanelStream<SHARED_IN_FEATURES, NUM_SHARED_STAGES> shared{ring, weights, panel, x};
  BiasPair bias(weights.bias + choice.expert * OUT_FEATURES, PANEL_ROWS * panel + lane / 4, OUT_FEATURES);
  is_shared ? shared.start_ahead() : routed.start_ahead();

  // These loads end while the panels are multiplied.
  float total = ADD_RESIDUAL ? __ldcg(out) : 0;
  float shared_output = 0;
  float shared_weight = 0;
  if constexpr (HAS_SHARED_OUTPUT) {
    shared_output = __ldcg(args.shared_output + i64(token) * args.shared_output_stride + column);
    shared_weight = __ldcg(args.shared_weights + token);
  }

  PanelSums sums = is_shared ? shared.multiply() : routed.multiply();
  float scale = weights.output_scale;
  u32 rounded = pack_halves(bias.ungated(sums.first, 0) * scale, bias.ungated(sums.second, 1) * scale);
  int h = lane % 4;
  if (h < 2) storage.results[rank][PANEL_ROWS * panel_in_block + lane / 4 + 8 * h] = unpack_half(rounded, h);
  if (panel_in_block == 0 && lane == 0) storage.weights[rank] = choice.weight;
  __syncthreads();

  if (threadIdx.x >= BLOCK_FEATURES) return;
  UNROLL
  for (int expert = 0; expert < EXPERTS_PER_TOKEN; ++expert) {
    total = fmaf(storage.results[expert][threadIdx.x], storage.weights[expert], total);
  }
  *out = HAS_SHARED_OUTPUT ? fmaf(shared_output, shared_weight, total) : total;
}
