// The bfloat16 or MXFP4 experts of very few tokens, in two launches: moe_stream_gate_up.cu and moe_stream_down.cu.
//
// Such experts are too large for the whole panels of moe_panels.cuh. Here a warp streams one panel of 16 features
// through a ring of its own, by cp.async. With CHOOSES_EXPERTS each warp repeats its token's top-k, and otherwise it
// reads the `Routing` of triton/moe/routing.py.
//
// The weights, the order of each sum and the roundings are those of Triton's grouped GEMM and `moe_sum_kernel`.
#pragma once
#include "activation.cuh"
#include "async_copy.cuh"
#include "dequantize.cuh"
#include "moe_routing.cuh"
#include "pipeline.cuh"

constexpr int PANEL_ROWS = 16;
constexpr int PANELS_PER_EXPERT = OUT_FEATURES / PANEL_ROWS;
constexpr int CHUNK_UNITS = CHUNK_K / UNIT_K;

// A token's experts are its TOP_K ranks, and then the shared expert if these kernels compute it.
constexpr int EXPERTS_PER_TOKEN = TOP_K + HAS_SHARED;

struct ExpertWeights {
  const u8* data;
  const u8* scales;
  const float* bias;
  float output_scale;
};

struct StreamArguments {
  RouterLogits logits;
  ExpertWeights routed;
  ExpertWeights shared;
  const int* num_tokens;
  const int* topk_ids;  // this and the next two are null with CHOOSES_EXPERTS
  const float* topk_weights;
  const float* shared_weights;
  const float* shared_output;  // of a shared expert that other kernels have computed
  const u16* x;                // a row for each token, or in the down projection for each of its experts
  void* out;
  int x_stride;
  int out_stride;
  int shared_output_stride;
};

// Starts a warp's copy of consecutive bytes, of which those from `num_valid` on become zeros.
template <int NUM_BYTES>
DEVICE void start_warp_copy(void* target, const u8* source, int num_valid) {
  UNROLL
  for (int start = 0; start < NUM_BYTES; start += COPY_BYTES * WARP_SIZE) {
    int offset = start + COPY_BYTES * lane_index();
    if (NUM_BYTES % (COPY_BYTES * WARP_SIZE) != 0 && offset >= NUM_BYTES) break;
    start_copy(shared_address(target) + offset, source + offset, num_valid == NUM_BYTES || offset < num_valid);
  }
}

// CHUNK_K inputs of a panel and of its token. `load` starts on `length` of the panel's K inputs, from `k` on.
#if IS_MXFP4
struct alignas(16) Chunk {
  static constexpr float RESULT_SCALE = MXFP4_RESULT_SCALE;

  uint2 words[CHUNK_UNITS][WARP_SIZE];
  Mxfp4Scales scales[CHUNK_UNITS];
  u16 x[CHUNK_K];

  template <int K>
  DEVICE void load(const ExpertWeights& weights, i64 panel, int k, int length) {
    i64 unit = panel * (K / UNIT_K) + k / UNIT_K;
    int num_units = length / UNIT_K;
    start_warp_copy<sizeof(words)>(words, weights.data + unit * sizeof(words[0]), num_units * sizeof(words[0]));
    start_warp_copy<sizeof(scales)>(scales, weights.scales + unit * sizeof(scales[0]), num_units * sizeof(scales[0]));
  }

  // Returns a function that gives the left operands of a unit's two MMAs.
  DEVICE auto unit_reader() const {
    return [this, dequantizer = Mxfp4Dequantizer(scales)](u32(&fragments)[2][4], int unit) {
      dequantizer.convert(unit, words[unit][lane_index()], fragments);
    };
  }
};
#else
struct alignas(16) Chunk {
  static constexpr float RESULT_SCALE = 1;

  u16 rows[PANEL_ROWS][CHUNK_K + 8];  // the padding spreads the rows over all banks
  u16 x[CHUNK_K];

  template <int K>
  DEVICE void load(const ExpertWeights& weights, i64 panel, int k, int length) {
    constexpr int LANES_PER_ROW = CHUNK_K / 8;
    static_assert(WARP_SIZE % LANES_PER_ROW == 0);
    int first_row = lane_index() / LANES_PER_ROW;
    int column = 8 * (lane_index() % LANES_PER_ROW);
    const u16* source = reinterpret_cast<const u16*>(weights.data) + (panel * PANEL_ROWS + first_row) * K + k + column;
    UNROLL
    for (int row = 0; row < PANEL_ROWS; row += WARP_SIZE / LANES_PER_ROW) {
      start_copy(shared_address(&rows[first_row + row][column]), source + row * K, column < length);
    }
  }

  DEVICE auto unit_reader() const {
    return [row = &rows[lane_index() % 16][8 * (lane_index() / 16)]](u32(&fragments)[2][4], int unit) {
      UNROLL
      for (int mma = 0; mma < 2; ++mma) load_four_matrices(fragments[mma], row + UNIT_K * unit + 16 * mma);
    };
  }
};
#endif

// The sums of features lane / 4 and lane / 4 + 8. In a gated weight they are a gate and its up projection.
struct PanelSums {
  float first;
  float second;
};

// A warp's panel of K inputs on its way through a ring. Chunk i is the warp's i-th group of copies.
template <int K, int RING_SIZE>
struct PanelStream {
  static constexpr int NUM_CHUNKS = ceil_div(K, CHUNK_K);

  Chunk* ring;
  const ExpertWeights& weights;
  i64 panel;  // counted across all experts
  const u16* x;

  // Fills the ring, if the weights are known before x is ready. It waits for the kernel before.
  DEVICE void start_ahead() const {
    UNROLL
    for (int index = 0; index < RING_SIZE; ++index) load_weights(index, ring[index]);
    pdl_wait();
    UNROLL
    for (int index = 0; index < RING_SIZE; ++index) load_input_and_commit(index, ring[index]);
  }

  DEVICE void start() const {
    UNROLL
    for (int index = 0; index < RING_SIZE; ++index) {
      load_weights(index, ring[index]);
      load_input_and_commit(index, ring[index]);
    }
  }

  DEVICE PanelSums multiply() const {
    float acc[4] = {};
    _Pragma("unroll 1") for (int index = 0; index < NUM_CHUNKS; ++index) {
      Chunk& chunk = ring[u32(index) % RING_SIZE];
      wait_for_warp_copies<RING_SIZE - 1>();
      auto read_unit = chunk.unit_reader();
      UNROLL
      for (int unit = 0; unit < CHUNK_UNITS; ++unit) {
        u32 fragments[2][4];
        u32 inputs[4];  // all 8 columns of the right operands hold the token
        read_unit(fragments, unit);
        load_four_matrices(inputs, &chunk.x[UNIT_K * unit + 8 * (lane_index() / 8)]);
        mma_m16n8k16(acc, fragments[0], &inputs[0]);
        mma_m16n8k16(acc, fragments[1], &inputs[2]);
      }

      __syncwarp();
      load_weights(index + RING_SIZE, chunk);
      load_input_and_commit(index + RING_SIZE, chunk);
    }
    return {acc[0] * Chunk::RESULT_SCALE, acc[2] * Chunk::RESULT_SCALE};
  }

  static DEVICE int chunk_length(int index) { return K % CHUNK_K ? min(K - index * CHUNK_K, CHUNK_K) : CHUNK_K; }

  DEVICE void load_weights(int index, Chunk& chunk) const {
    if (index < NUM_CHUNKS) chunk.load<K>(weights, panel, index * CHUNK_K, chunk_length(index));
  }

  DEVICE void load_input_and_commit(int index, Chunk& chunk) const {
    const u8* source = reinterpret_cast<const u8*>(x + index * CHUNK_K);
    if (index < NUM_CHUNKS) start_warp_copy<sizeof(chunk.x)>(chunk.x, source, chunk_length(index) * sizeof(u16));
    commit_copies();
  }
};
