// LoRA's first product, scale * x @ A.T, for each token's own adapter.
//
// A block takes 16 ranks of one adapter's A for one part of the weight, over one split of K, and holds them in
// registers. It loads them while the kernels before it still run, so all that follows its wait is one read of x. It
// then passes over the tokens of its chunk that use the adapter, eight at a time.
//
// Each warp sums its own piece of the split, and the warps' sums are added in order. Whoever reads the result adds the
// splits. That order depends on K alone.
#include "ptx.cuh"

constexpr int NUM_WARPS = NUM_THREADS / WARP_SIZE;
constexpr int BLOCK_RANKS = 16;
constexpr int GROUP_TOKENS = 8;
constexpr int STEP_K = 32;  // a lane has eight consecutive inputs of a step, in both operands
constexpr int NUM_STEPS = SPLIT_SIZE / NUM_WARPS / STEP_K;

struct ShrinkArguments {
  const u16* x;
  const int* indices;   // [tokens]
  const u16* a;         // [max_loras, parts, max_rank, a_stride]
  const int* ranks;     // [max_loras, parts]
  const float* scales;  // [max_loras, parts]
  float* low_rank;      // [splits, tokens, parts, max_rank]
  int x_stride;
  int a_stride;
  int max_tokens;
  int in_features;
  int max_loras;
  int num_parts;
  int max_rank;
};

struct WorkItem {
  int part;
  int first_rank;
  int split;
  int adapter;
  int first_token;
};

DEVICE WorkItem own_item(const ShrinkArguments& args) {
  u32 rest = blockIdx.x;
  auto take = [&](u32 count) {
    int digit = rest % count;
    rest /= count;
    return digit;
  };
  WorkItem item;
  item.part = take(args.num_parts);
  item.first_rank = take(args.max_rank / BLOCK_RANKS) * BLOCK_RANKS;
  item.split = take(ceil_div(args.in_features, SPLIT_SIZE));
  item.adapter = take(args.max_loras);
  item.first_token = rest * CHUNK_TOKENS;
  return item;
}

// Lists the chunk's tokens that use the adapter, and returns their number.
DEVICE int list_tokens(int (&tokens)[CHUNK_TOKENS], const ShrinkArguments& args, const WorkItem& item) {
  int count = 0;
  UNROLL
  for (int offset = 0; offset < CHUNK_TOKENS; offset += WARP_SIZE) {
    int token = item.first_token + offset + lane_index();
    bool is_own = token < args.max_tokens && args.indices[token] == item.adapter;
    u32 own_lanes = __ballot_sync(~0u, is_own);
    int place = count + __popc(own_lanes & ((1u << lane_index()) - 1));
    if (is_own && threadIdx.x < WARP_SIZE) tokens[place] = token;
    count += __popc(own_lanes);
  }
  __syncthreads();
  return count;
}

// Loads this lane's inputs of a row of x or A, which has `num_left` more from `first` on. Zeros follow those.
DEVICE void load_row(uint4 (&steps)[NUM_STEPS], const u16* first, int num_left) {
  UNROLL
  for (int step = 0; step < NUM_STEPS; ++step) {
    int offset = step * STEP_K;
    steps[step] = offset < num_left ? __ldcg(reinterpret_cast<const uint4*>(first + offset)) : uint4{};
  }
}

// Accumulator 2h + e of a thread holds rank lane / 4 + 8h, and token 2 * (lane % 4) + e.
DEVICE void multiply(float (&acc)[4], const uint4 (&a)[2][NUM_STEPS], const uint4 (&x)[NUM_STEPS]) {
  UNROLL
  for (int step = 0; step < NUM_STEPS; ++step) {
    uint4 low = a[0][step];
    uint4 high = a[1][step];
    u32 inputs[4] = {x[step].x, x[step].y, x[step].z, x[step].w};
    mma_m16n8k16(acc, {low.x, high.x, low.y, high.y}, &inputs[0]);
    mma_m16n8k16(acc, {low.z, high.z, low.w, high.w}, &inputs[2]);
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 2) KERNEL_NAME(const ShrinkArguments args) {
  __shared__ int tokens[CHUNK_TOKENS];
  __shared__ float warp_sums[2][NUM_WARPS][GROUP_TOKENS][BLOCK_RANKS];  // groups take the two in turn
  pdl_launch_dependents();

  WorkItem item = own_item(args);
  int matrix = item.adapter * args.num_parts + item.part;
  float scale = args.scales[matrix];
  bool has_ranks = args.ranks[matrix] > item.first_rank;
  bool is_read = false;  // the second product reads every part up to the highest of their ranks
  _Pragma("unroll 1") for (int part = lane_index(); part < args.num_parts; part += WARP_SIZE) {
    is_read |= args.ranks[item.adapter * args.num_parts + part] > item.first_rank;
  }
  int num_tokens = list_tokens(tokens, args, item);
  if (num_tokens == 0 || !__any_sync(~0u, is_read)) {
    if (blockIdx.x == 0) pdl_wait();  // the next kernel waits for this one alone
    return;
  }

  int row = lane_index() / 4;
  int warp = threadIdx.x / WARP_SIZE;
  int first_input = item.split * SPLIT_SIZE + warp * NUM_STEPS * STEP_K + lane_index() % 4 * 8;
  int num_left = has_ranks ? args.in_features - first_input : 0;
  const u16* a_row = args.a + (i64(matrix) * args.max_rank + item.first_rank + row) * args.a_stride;
  uint4 a[2][NUM_STEPS];
  load_row(a[0], a_row + first_input, num_left);
  load_row(a[1], a_row + first_input + 8 * i64(args.a_stride), num_left);

  // The last token stands in for those that a group lacks.
  auto x_row = [&](int first) { return args.x + i64(tokens[min(first + row, num_tokens - 1)]) * args.x_stride; };
  const u16* next_x_row = x_row(0);
  pdl_wait();

  for (int first = 0; first < num_tokens; first += GROUP_TOKENS) {
    uint4 x[NUM_STEPS];
    load_row(x, next_x_row + first_input, num_left);
    next_x_row = x_row(first + GROUP_TOKENS);
    float acc[4] = {};
    multiply(acc, a, x);

    auto& sums = warp_sums[first / GROUP_TOKENS % 2];
    UNROLL
    for (int i = 0; i < 4; ++i) sums[warp][2 * (lane_index() % 4) + i % 2][row + i / 2 * 8] = acc[i];
    __syncthreads();

    int place = threadIdx.x / BLOCK_RANKS;
    int rank = threadIdx.x % BLOCK_RANKS;
    if (place >= min(num_tokens - first, GROUP_TOKENS)) continue;
    float total = 0;
    UNROLL
    for (int piece = 0; piece < NUM_WARPS; ++piece) total += sums[piece][place][rank];
    i64 out_row = (i64(item.split) * args.max_tokens + tokens[first + place]) * args.num_parts + item.part;
    args.low_rank[out_row * args.max_rank + item.first_rank + rank] = total * scale;
  }
}
