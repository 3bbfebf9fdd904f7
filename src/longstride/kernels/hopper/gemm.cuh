// What the GEMM kernels share: their arguments, their warps' roles and the order of their tiles.
//
// M counts tokens, N output features and K input features. A block has NUM_CONSUMER_WARPS that multiply, and two
// producer warps. The one for weights does not wait for the kernel before, so the ring is full when that kernel ends.
#pragma once
#include "activation.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

enum class Output { HALF, FLOAT, ADD_TO_FLOAT, FP8 };
constexpr Output OUTPUT = Output(OUTPUT_KIND);

// What lora_expand.cuh and lora_expand_swapped.cuh read.
struct LoraArguments {
  const float4* low_rank;  // [splits, tokens, parts, max_rank]
  const int* indices;
  const u32* b;  // pairs of halves: [max_loras, max_rank / 16, b_rows, 8]
  const int* ranks;
  const int* column_parts;
  int b_rows;
  int max_loras;
};

struct GemmArguments {
  void* out;
  float* out_scales;  // of an FP8 result: [groups, tokens]
  const int* num_tokens;
  int out_stride;
  int out_scales_stride;
  int max_tokens;
  int out_features;  // rows of the weight: twice the result's columns if GATED
  int num_k_blocks;
  float output_scale;
  // The kernel before is a GEMM of the same input. gemm_swapped.cu then runs beside it, and waits for it at the end.
  int input_is_ready;
  const float* bias;
#ifdef LORA_PARTS
  LoraArguments lora;
#endif
};

constexpr int WEIGHT_PRODUCER = NUM_CONSUMER_WARPS;
constexpr int ACTIVATION_PRODUCER = NUM_CONSUMER_WARPS + 1;
constexpr int NUM_PRODUCERS = 2;

// Starts the wgmmas of one k-block whose operands are both in shared memory. Without `accumulate` they overwrite `acc`.
template <int N>
DEVICE void start_k_block(float (&acc)[N], const void* left, const void* right, bool accumulate) {
  u64 left_descriptor = wgmma_descriptor(left);
  u64 right_descriptor = wgmma_descriptor(right);
  UNROLL
  for (int mma = 0; mma < MMAS_PER_K_BLOCK; ++mma) {
    int offset = mma * MMA_K_BYTES;
    wgmma(acc, advance_descriptor(left_descriptor, offset), advance_descriptor(right_descriptor, offset),
          accumulate || mma > 0);
  }
}

// In a grouped GEMM, each MATRIX_FEATURES rows of the weight multiply their own part of x. No tile spans two matrices.
DEVICE int first_x_block(const GemmArguments& args, int feature) {
  if constexpr (MATRIX_FEATURES > 0) return feature / max(MATRIX_FEATURES, 1) * args.num_k_blocks;
  return 0;
}

struct TileOrigin {
  int token;
  int feature;
};

// Deals the tiles of the live tokens to the clusters, in bands of tokens so that neighbours share operands in L2.
template <int CLUSTER_TOKENS, int CLUSTER_FEATURES>
class TileSchedule {
 public:
  DEVICE explicit TileSchedule(const GemmArguments& args) {
    num_n_tiles_ = ceil_div(args.out_features, CLUSTER_FEATURES);
    if (args.max_tokens > CLUSTER_TOKENS) {
      pdl_wait();
      num_m_tiles_ = ceil_div(*args.num_tokens, CLUSTER_TOKENS);
    }
  }

  DEVICE bool has_tile() const { return index_ < num_m_tiles_ * num_n_tiles_; }
  DEVICE bool is_last_tile() const { return index_ + gridDim.x / CLUSTER_SIZE >= num_m_tiles_ * num_n_tiles_; }
  DEVICE void advance() { index_ += gridDim.x / CLUSTER_SIZE; }

  DEVICE TileSchedule next() const {
    TileSchedule later = *this;
    later.advance();
    return later;
  }

  // Weights that are read once should not push the activations out of the L2 cache.
  DEVICE u64 weight_policy() const { return num_m_tiles_ == 1 ? EVICT_FIRST : EVICT_NORMAL; }

  DEVICE TileOrigin origin() const {
    int band = index_ / (BAND_TILES * num_n_tiles_);
    int index_in_band = index_ % (BAND_TILES * num_n_tiles_);
    int band_height = min(BAND_TILES, num_m_tiles_ - band * BAND_TILES);
    int m_tile = band * BAND_TILES + index_in_band % band_height;
    int n_tile = index_in_band / band_height;
    return {m_tile * CLUSTER_TOKENS, n_tile * CLUSTER_FEATURES};
  }

 private:
  static constexpr int BAND_TILES = ceil_div(2048, CLUSTER_TOKENS);
  int index_ = blockIdx.x / CLUSTER_SIZE;
  int num_m_tiles_ = 1;
  int num_n_tiles_;
};
