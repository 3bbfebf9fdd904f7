// The RMSNorm before an MoE layer and its router's GEMM, in one launch, for steps that are bound by latency.
//
// A block has a panel of 16 experts and BLOCK_TOKENS tokens, whose norm it repeats. Each warp has SPLIT_SIZE inputs,
// and loads their weights into registers while the kernel before ends. The warps' sums are added in order, as
// gemm_swapped.cu adds its splits. So a larger step gets the same bits from that GEMM, after this kernel without
// WITH_LOGITS.
#include "eight.cuh"
#include "pipeline.cuh"

constexpr int PANEL_ROWS = 16;
constexpr int SPLIT_SIZE = 8 * WARP_SIZE;
constexpr int SPLIT_MMAS = SPLIT_SIZE / 16;
constexpr int NUM_WARPS = ceil_div(IN_FEATURES, SPLIT_SIZE);
constexpr int NUM_PANELS = WITH_LOGITS ? ceil_div(OUT_FEATURES, PANEL_ROWS) : 1;
static_assert(NUM_THREADS == NUM_WARPS * WARP_SIZE && BLOCK_TOKENS <= 8);

struct RouterArguments {
  const void* x;  // float32 if HAS_NORM
  const float* norm_weight;
  const u16* weight;
  const float* bias;
  u16* normalized;
  float* logits;
  int x_stride;
  int normalized_stride;
  int logits_stride;
  int max_tokens;
  float eps;
};

struct Storage {
  uint4 x[NUM_WARPS][BLOCK_TOKENS][WARP_SIZE + 1];  // the padding spreads the tokens over all banks
  float sums[NUM_WARPS][BLOCK_TOKENS][PANEL_ROWS];
  float squares[BLOCK_TOKENS][NUM_WARPS];
};

using SplitWeights = u32[SPLIT_MMAS][4];
using TokenInputs = uint4[BLOCK_TOKENS];  // a thread's 8 inputs of each token

DEVICE void load_weights(SplitWeights& weights, const RouterArguments& args, int panel, int warp) {
  const u16* row = args.weight + i64(PANEL_ROWS * panel + lane_index() / 4) * IN_FEATURES + 2 * (lane_index() % 4);
  UNROLL
  for (int mma = 0; mma < SPLIT_MMAS; ++mma) {
    int k = SPLIT_SIZE * warp + 16 * mma;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const u16* pair = row + i % 2 * 8 * IN_FEATURES + k + i / 2 * 8;
      weights[mma][i] = k < IN_FEATURES ? __ldg(reinterpret_cast<const u32*>(pair)) : 0;
    }
  }
}

// Waits for the kernel before. Tokens past the tier's last repeat it.
DEVICE void load_inputs(TokenInputs& inputs, Storage& storage, const RouterArguments& args, int first_token) {
  int column = 8 * threadIdx.x;
  bool is_inside = column < IN_FEATURES;
  Eight gains = HAS_NORM && is_inside ? Eight::load(args.norm_weight + column) : Eight{};
  pdl_wait();

  Eight values[BLOCK_TOKENS];
  UNROLL
  for (int t = 0; t < BLOCK_TOKENS; ++t) {
    i64 offset = i64(min(first_token + t, args.max_tokens - 1)) * args.x_stride + column;
    if constexpr (HAS_NORM) {
      values[t] = is_inside ? Eight::load(static_cast<const float*>(args.x) + offset) : Eight{};
    } else {
      inputs[t] = is_inside ? *reinterpret_cast<const uint4*>(static_cast<const u16*>(args.x) + offset) : uint4{};
    }
  }
  if constexpr (!HAS_NORM) return;

  UNROLL
  for (int t = 0; t < BLOCK_TOKENS; ++t) {
    float squares = sum_over_lanes<WARP_SIZE>(values[t].sum_of_squares());
    if (lane_index() == 0) storage.squares[t][threadIdx.x / WARP_SIZE] = squares;
  }
  __syncthreads();

  UNROLL
  for (int t = 0; t < BLOCK_TOKENS; ++t) {
    float squares = 0;
    UNROLL
    for (int warp = 0; warp < NUM_WARPS; ++warp) squares += storage.squares[t][warp];
    float inverse_rms = fast_rsqrt(squares * (1.0f / IN_FEATURES) + args.eps);
    UNROLL
    for (int i = 0; i < 8; ++i) values[t].values[i] = values[t].values[i] * inverse_rms * gains.values[i];
    inputs[t] = is_inside ? values[t].to_halves() : uint4{};
  }
}

DEVICE void multiply_split(Storage& storage, const SplitWeights& weights, const TokenInputs& inputs, int warp) {
  int lane = lane_index();
  UNROLL
  for (int t = 0; t < BLOCK_TOKENS; ++t) storage.x[warp][t][lane] = inputs[t];
  __syncwarp();

  float acc[4] = {};
  UNROLL
  for (int mma = 0; mma < SPLIT_MMAS; mma += 2) {
    u32 tokens[4];
    load_four_matrices(tokens, &storage.x[warp][lane % 8 % BLOCK_TOKENS][2 * mma + lane / 8]);
    mma_m16n8k16(acc, weights[mma], &tokens[0]);
    mma_m16n8k16(acc, weights[mma + 1], &tokens[2]);
  }
  UNROLL
  for (int i = 0; i < 4; ++i) {
    int t = 2 * (lane % 4) + i % 2;
    if (t < BLOCK_TOKENS) storage.sums[warp][t][lane / 4 + 8 * (i / 2)] = acc[i];
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS) KERNEL_NAME(const RouterArguments args) {
  pdl_launch_dependents();
  Storage& storage = shared_storage<Storage>();
  int warp = warp_index();
  int panel = blockIdx.x % NUM_PANELS;
  int first_token = blockIdx.x / NUM_PANELS * BLOCK_TOKENS;
  int num_tokens = min(BLOCK_TOKENS, args.max_tokens - first_token);
  int row = threadIdx.x % PANEL_ROWS;
  int expert = PANEL_ROWS * panel + row;

  SplitWeights weights;
  if constexpr (WITH_LOGITS) load_weights(weights, args, panel, warp);
  float bias = HAS_BIAS ? __ldg(args.bias + min(expert, OUT_FEATURES - 1)) : 0;
  TokenInputs inputs;
  load_inputs(inputs, storage, args, first_token);

  UNROLL
  for (int t = 0; t < BLOCK_TOKENS; ++t) {
    if (!HAS_NORM || panel > 0 || t >= num_tokens || 8 * threadIdx.x >= IN_FEATURES) break;
    reinterpret_cast<uint4*>(args.normalized + i64(first_token + t) * args.normalized_stride)[threadIdx.x] = inputs[t];
  }
  if constexpr (!WITH_LOGITS) return;

  multiply_split(storage, weights, inputs, warp);
  __syncthreads();
  if (expert >= OUT_FEATURES) return;
  for (int t = threadIdx.x / PANEL_ROWS; t < num_tokens; t += NUM_THREADS / PANEL_ROWS) {
    float total = 0;
    UNROLL
    for (int split = 0; split < NUM_WARPS; ++split) total += storage.sums[split][t][row];
    args.logits[i64(first_token + t) * args.logits_stride + expert] = total + bias;
  }
}
