// Merges the splits of decode attention, as triton/attention/decode.py does: their average, weighted by their LSEs.
//
// An item is LANE_DIMS dimensions for each lane of a warp, in one head of one token. Only the splits that the token
// uses are read, SPLITS_PER_PASS at a time. They are added in an order that depends on the token's position alone.
#include "attention_shape.cuh"
#include "eight.cuh"

constexpr int ITEMS_PER_HEAD = HEAD_DIM / (LANE_DIMS * WARP_SIZE);
constexpr int SPLITS_PER_LANE = ceil_div(NUM_SPLITS, WARP_SIZE);
constexpr int NUM_WARPS = NUM_THREADS / WARP_SIZE;

struct MergeArguments {
  AttentionOutput out;
  const float* split_out;
  const float* split_lse;
  WorkList tokens;
};

struct alignas(4 * LANE_DIMS) Floats {
  float values[LANE_DIMS];
};

struct alignas(2 * LANE_DIMS) Halves {
  u32 pairs[LANE_DIMS / 2];
};

// The splits that hold a key which a token sees, from that of its window's first key on.
struct UsedSplits {
  u32 first;
  int count;

  DEVICE explicit UsedSplits(int position) {
    first = first_visible_page(position) * PAGE_SIZE / PARTITION_SIZE;
    count = min(position / PARTITION_SIZE + 1 - int(first), NUM_SPLITS);
  }

  DEVICE int operator[](int index) const { return SLIDING_WINDOW ? (first + index) % NUM_SPLITS : index; }
};

// Deals the used splits' weights to the lanes, and returns the sum of those and the sink's.
DEVICE float weigh_splits(float (&weights)[SPLITS_PER_LANE], const float* split_lse, UsedSplits splits, float sink) {
  float lses[SPLITS_PER_LANE];
  float max_lse = fmaxf(sink, -1e30f);
  UNROLL
  for (int i = 0; i < SPLITS_PER_LANE; ++i) {
    int index = i * WARP_SIZE + lane_index();
    lses[i] = index < splits.count ? split_lse[splits[index]] : NEGATIVE_INFINITY;
    max_lse = fmaxf(max_lse, lses[i]);
  }
  max_lse = max_over_lanes<WARP_SIZE>(max_lse);

  float sum = 0;
  UNROLL
  for (int i = 0; i < SPLITS_PER_LANE; ++i) {
    weights[i] = fast_exp2(lses[i] - max_lse);
    sum += weights[i];
  }
  return sum_over_lanes<WARP_SIZE>(sum) + fast_exp2(sink - max_lse);
}

DEVICE void merge(const MergeArguments& args, int item) {
  i64 query = item / ITEMS_PER_HEAD;
  int head = query % NUM_HEADS;
  int dim = (item % ITEMS_PER_HEAD * WARP_SIZE + lane_index()) * LANE_DIMS;
  Span span = args.tokens[query / NUM_HEADS];
  i64 token = span.first_token();
  UsedSplits splits(span.position());
  float sink = args.out.sinks ? args.out.sinks[head] * LOG2_E : NEGATIVE_INFINITY;
  pdl_wait();

  Halves gates;
  if constexpr (HAS_GATE) gates = *reinterpret_cast<const Halves*>(args.out.gate_of(token, head) + dim);

  const float* split_out = args.split_out + query * NUM_SPLITS * HEAD_DIM + dim;
  float sums[LANE_DIMS] = {};
  float weights[SPLITS_PER_LANE];
  float total_weight;
  UNROLL
  for (int first = 0; first < NUM_SPLITS; first += SPLITS_PER_PASS) {
    if (first > 0 && first >= splits.count) break;
    Floats parts[SPLITS_PER_PASS] = {};
    UNROLL
    for (int index = first; index < first + SPLITS_PER_PASS && index < NUM_SPLITS; ++index) {
      const float* source = split_out + splits[index] * HEAD_DIM;
      if (index < splits.count) parts[index - first] = *reinterpret_cast<const Floats*>(source);
    }
    __syncwarp();  // or the assembler would save registers, by delaying each load until it is needed
    if (first == 0) total_weight = weigh_splits(weights, args.split_lse + query * NUM_SPLITS, splits, sink);

    UNROLL
    for (int index = first; index < first + SPLITS_PER_PASS && index < NUM_SPLITS; ++index) {
      float weight = __shfl_sync(~0u, weights[index / WARP_SIZE], index % WARP_SIZE);
      UNROLL
      for (int i = 0; i < LANE_DIMS; ++i) sums[i] = fmaf(parts[index - first].values[i], weight, sums[i]);
    }
  }

  float factor = 1.0f / total_weight;
  Halves result;
  UNROLL
  for (int i = 0; i < LANE_DIMS; ++i) {
    sums[i] = (sums[i] + 0.0f) * factor;  // the sign of a zero must not depend on how many unused splits a pass had
    if constexpr (HAS_GATE) sums[i] *= sigmoid(unpack_half<Q_IS_BFLOAT16>(gates.pairs[i / 2], i % 2));
    if (i % 2) result.pairs[i / 2] = pack_halves<Q_IS_BFLOAT16>(sums[i - 1], sums[i]);
  }
  *reinterpret_cast<Halves*>(args.out.head(token, head) + dim) = result;
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1) KERNEL_NAME(const MergeArguments args) {
  pdl_launch_dependents();
  int item = blockIdx.x * NUM_WARPS + warp_index();
  if (item < args.tokens.size() * NUM_HEADS * ITEMS_PER_HEAD) merge(args, item);
  if (blockIdx.x == 0) pdl_wait();  // the next kernel waits for this one alone
}
