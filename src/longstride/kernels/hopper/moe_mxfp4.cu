// One projection of a few tokens' MXFP4 experts: gate and up with SwiGLU, or down with the weighted sum.
//
// Such experts are too large for the whole panels of moe_panels.cuh. Here a warp streams one panel of 16 features
// through a ring of its own, by cp.async, and a block has the same PANELS_PER_BLOCK panels of each of one token's
// experts. The routing is complete when the down projection starts, so it fills its rings before its input is ready.
//
// The weights, the order of each sum and the roundings are those of Triton's grouped GEMM and `moe_sum_kernel`.
#include "activation.cuh"
#include "dequantize.cuh"
#include "pipeline.cuh"

constexpr int PANEL_ROWS = 16;
constexpr int PANELS_PER_EXPERT = OUT_FEATURES / PANEL_ROWS;
constexpr int BLOCKS_PER_TOKEN = PANELS_PER_EXPERT / PANELS_PER_BLOCK;
constexpr int CHUNK_UNITS = CHUNK_K / UNIT_K;
constexpr int NUM_CHUNKS = IN_FEATURES / CHUNK_K;
static_assert(IS_BFLOAT16 && NUM_THREADS == PANELS_PER_BLOCK * TOP_K * WARP_SIZE);
static_assert(IN_FEATURES % CHUNK_K == 0 && PANELS_PER_EXPERT % PANELS_PER_BLOCK == 0);

struct ExpertArguments {
  const u8* data;
  const u8* scales;
  const int* num_tokens;
  const int* topk_ids;
  const float* topk_weights;
  const float* shared_output;  // this and the next are null without a shared expert
  const float* shared_weights;
  const u16* x;  // a row for each token, or in the down projection for each of its experts
  void* out;
  int x_stride;
  int out_stride;
  int shared_stride;
  float output_scale;
};

struct alignas(16) Chunk {
  uint2 words[CHUNK_UNITS][WARP_SIZE];
  Mxfp4Scales scales[CHUNK_UNITS];
  u16 x[CHUNK_K];
};

struct Storage {
  Chunk rings[PANELS_PER_BLOCK * TOP_K][NUM_STAGES];
  float results[TOP_K][PANELS_PER_BLOCK * PANEL_ROWS];
};

// Starts a warp's copy of consecutive bytes, 16 to a lane at a time. It reads past the L1 cache.
template <int NUM_BYTES>
DEVICE void start_warp_copy(void* target, const void* source) {
  UNROLL
  for (int start = 0; start < NUM_BYTES; start += 16 * WARP_SIZE) {
    int offset = start + 16 * lane_index();
    if (NUM_BYTES % (16 * WARP_SIZE) != 0 && offset >= NUM_BYTES) break;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target) + offset),
                 "l"(static_cast<const u8*>(source) + offset)
                 : "memory");
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most NUM_PENDING of the warp's committed groups of copies are still under way.
template <int NUM_PENDING>
DEVICE void wait_for_warp_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(NUM_PENDING) : "memory");
  __syncwarp();
}

// A warp's ring. Chunk i is the warp's i-th group of copies.
struct PanelStream {
  Chunk* ring;
  const ExpertArguments& args;
  i64 panel;  // counted across all experts
  const u16* x;

  DEVICE void load_weights(int index) const {
    if (index >= NUM_CHUNKS) return;
    Chunk& chunk = ring[index % NUM_STAGES];
    i64 place = panel * NUM_CHUNKS + index;
    start_warp_copy<sizeof(chunk.words)>(chunk.words, args.data + place * sizeof(chunk.words));
    start_warp_copy<sizeof(chunk.scales)>(chunk.scales, args.scales + place * sizeof(chunk.scales));
  }

  DEVICE void load_input_and_commit(int index) const {
    Chunk& chunk = ring[index % NUM_STAGES];
    if (index < NUM_CHUNKS) start_warp_copy<sizeof(chunk.x)>(chunk.x, x + index * CHUNK_K);
    commit_copies();
  }

  // Adds up the panel's products. Accumulators 0 and 2 are features lane / 4 and lane / 4 + 8.
  DEVICE void multiply(float (&acc)[4]) const {
    int lane = lane_index();
    _Pragma("unroll 1") for (int index = 0; index < NUM_CHUNKS; ++index) {
      const Chunk& chunk = ring[index % NUM_STAGES];
      wait_for_warp_copies<NUM_STAGES - 1>();
      UNROLL
      for (int unit = 0; unit < CHUNK_UNITS; ++unit) {
        u32 weights[2][4];
        u32 inputs[4];  // all 8 columns of the right operands hold the token
        dequantize_mxfp4(chunk.words[unit][lane], chunk.scales[unit], weights);
        load_four_matrices(inputs, &chunk.x[UNIT_K * unit + 8 * (lane / 8)]);
        mma_m16n8k16(acc, weights[0], &inputs[0]);
        mma_m16n8k16(acc, weights[1], &inputs[2]);
      }

      __syncwarp();
      load_weights(index + NUM_STAGES);
      load_input_and_commit(index + NUM_STAGES);
    }
  }
};

// Adds up a column of the block's results in the order of the ranks, and then the shared expert's.
class WeightedSum {
 public:
  // It loads all but the results, so that those loads end while the panels are multiplied.
  DEVICE WeightedSum(const ExpertArguments& args, int token, int column)
      : out_(static_cast<float*>(args.out) + i64(token) * args.out_stride + column) {
    if (ADD_RESIDUAL) residual_ = __ldcg(out_);
    UNROLL
    for (int rank = 0; rank < TOP_K; ++rank) weights_[rank] = __ldcg(args.topk_weights + token * TOP_K + rank);
    if (HAS_SHARED) {
      shared_output_ = __ldcg(args.shared_output + i64(token) * args.shared_stride + column);
      shared_weight_ = __ldcg(args.shared_weights + token);
    }
  }

  DEVICE void store(const Storage& storage, int column_in_block) const {
    float total = residual_;
    UNROLL
    for (int rank = 0; rank < TOP_K; ++rank)
      total = fmaf(storage.results[rank][column_in_block], weights_[rank], total);
    *out_ = HAS_SHARED ? fmaf(shared_output_, shared_weight_, total) : total;
  }

 private:
  float* out_;
  float residual_ = 0;
  float weights_[TOP_K];
  float shared_output_;
  float shared_weight_;
};

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 2) KERNEL_NAME(const __grid_constant__ ExpertArguments args) {
  constexpr int BLOCK_FEATURES = PANELS_PER_BLOCK * PANEL_ROWS;
  Storage& storage = shared_storage<Storage>();
  int warp = warp_index();
  int lane = lane_index();
  int token = blockIdx.x / BLOCKS_PER_TOKEN;
  int rank = warp % TOP_K;
  int pair = token * TOP_K + rank;
  int panel_in_block = warp / TOP_K;
  int panel = blockIdx.x % BLOCKS_PER_TOKEN * PANELS_PER_BLOCK + panel_in_block;
  int column = blockIdx.x % BLOCKS_PER_TOKEN * BLOCK_FEATURES + threadIdx.x % BLOCK_FEATURES;

  if (!IS_DOWN) pdl_wait();
  pdl_launch_dependents();

  int expert = __ldcg(args.topk_ids + pair);
  if (token >= __ldcg(args.num_tokens)) {
    pdl_wait();
    if (IS_DOWN && !ADD_RESIDUAL) static_cast<float*>(args.out)[i64(token) * args.out_stride + column] = 0;
    return;
  }

  const u16* x = args.x + i64(IS_DOWN ? pair : token) * args.x_stride;
  PanelStream stream{storage.rings[warp], args, i64(expert) * PANELS_PER_EXPERT + panel, x};
  if (IS_DOWN) {
    UNROLL
    for (int index = 0; index < NUM_STAGES; ++index) stream.load_weights(index);
    pdl_wait();
  }
  UNROLL
  for (int index = 0; index < NUM_STAGES; ++index) {
    if (!IS_DOWN) stream.load_weights(index);
    stream.load_input_and_commit(index);
  }

  float acc[4] = {};
#if IS_DOWN
  WeightedSum sum(args, token, column);
  stream.multiply(acc);
  u32 rounded =
      pack_halves(acc[0] * MXFP4_RESULT_SCALE * args.output_scale, acc[2] * MXFP4_RESULT_SCALE * args.output_scale);
  int row = lane / 4 + 8 * (lane % 4);
  if (lane % 4 < 2) storage.results[rank][PANEL_ROWS * panel_in_block + row] = unpack_half(rounded, lane % 4);
  __syncthreads();
  if (threadIdx.x < BLOCK_FEATURES) sum.store(storage, threadIdx.x);
#else
  stream.multiply(acc);
  float gate = acc[0] * MXFP4_RESULT_SCALE;
  float up = acc[2] * MXFP4_RESULT_SCALE;
  float value = activate_and_multiply(gate, up) * args.output_scale;
  u16* row = static_cast<u16*>(args.out) + i64(pair) * args.out_stride;
  if (lane % 4 == 0) row[PANEL_ROWS / 2 * panel + lane / 4] = pack_halves(value, value);
#endif
}
