// A warp's panel of 16 features with all its inputs, in shared memory, and its product with one token.
//
// A panel arrives in chunks, so that the first are multiplied while the others load. The sums run along K in the order
// of Triton's grouped GEMM, and have its bits.
#pragma once
#include "dequantize.cuh"

constexpr int PANEL_ROWS = 16;
constexpr int CHUNK_K = IN_FEATURES % 512 == 0 ? 512 : 128;
constexpr int NUM_CHUNKS = IN_FEATURES / CHUNK_K;
static_assert(IS_BFLOAT16 && IN_FEATURES % CHUNK_K == 0);

struct WeightPointers {
  const u8* data;
  const GroupScales* scales;
  const GroupZeros* zeros;
};

// The sums of features lane / 4 and lane / 4 + 8. In a gated weight they are a gate and its up projection.
struct PanelSums {
  float first;
  float second;
};

struct alignas(16) Token {
  u16 values[IN_FEATURES];
  Mbarrier loaded;

  // One thread calls this, once the barrier is initialised.
  DEVICE void start_loading(const u16* source) {
    loaded.arrive_and_expect(sizeof(values));
    tma_load_bytes(values, source, sizeof(values), loaded, EVICT_NORMAL);
  }

  // Loads the right operands of a unit's two MMAs. All their 8 columns hold the token.
  DEVICE void load_unit(u32 (&fragments)[4], int unit) const {
    load_four_matrices(fragments, &values[UNIT_K * unit + 8 * (lane_index() / 8)]);
  }
};

struct ChunkBarriers {
  Mbarrier loaded[NUM_CHUNKS];

  DEVICE void init() {
    if (lane_index() < NUM_CHUNKS) loaded[lane_index()].init(1);
    fence_barrier_init();
    __syncwarp();
  }
};

template <bool WITH_ZEROS>
struct alignas(16) Int4Panel {
  static constexpr int CHUNK_UNITS = CHUNK_K / UNIT_K;
  static constexpr int CHUNK_GROUPS = CHUNK_K / GROUP_SIZE;

  uint2 words[NUM_CHUNKS][CHUNK_UNITS][WARP_SIZE];
  GroupScales scales[NUM_CHUNKS][CHUNK_GROUPS];
  GroupZeros zeros[NUM_CHUNKS][CHUNK_GROUPS];
  ChunkBarriers barriers;

  // `panel` counts across all experts.
  DEVICE void start_loading(const WeightPointers& weight, i64 panel) {
    int chunk = lane_index();
    if (chunk >= NUM_CHUNKS) return;
    i64 place = panel * NUM_CHUNKS + chunk;
    Mbarrier& barrier = barriers.loaded[chunk];
    barrier.arrive_and_expect(sizeof(words[0]) + sizeof(scales[0]) + WITH_ZEROS * sizeof(zeros[0]));
    tma_load_bytes(words[chunk], weight.data + place * sizeof(words[0]), sizeof(words[0]), barrier, EVICT_FIRST);
    tma_load_bytes(scales[chunk], weight.scales + place * CHUNK_GROUPS, sizeof(scales[0]), barrier, EVICT_FIRST);
    if constexpr (WITH_ZEROS) {
      tma_load_bytes(zeros[chunk], weight.zeros + place * CHUNK_GROUPS, sizeof(zeros[0]), barrier, EVICT_FIRST);
    }
  }

  DEVICE PanelSums multiply(const Token& x) {
    float acc[4] = {};
    _Pragma("unroll 1") for (int chunk = 0; chunk < NUM_CHUNKS; ++chunk) {
      barriers.loaded[chunk].wait(0);
      Int4Dequantizer<WITH_ZEROS, IS_AFFINE> dequantizer;
      UNROLL
      for (int unit = 0; unit < CHUNK_UNITS; ++unit) {
        int group = unit * UNIT_K / GROUP_SIZE;
        if (unit * UNIT_K % GROUP_SIZE == 0) dequantizer.start_group(scales[chunk][group], zeros[chunk][group]);
        u32 weights[2][4];
        u32 inputs[4];
        dequantizer.convert(words[chunk][unit][lane_index()], weights);
        x.load_unit(inputs, chunk * CHUNK_UNITS + unit);
        mma_m16n8k16(acc, weights[0], &inputs[0]);
        mma_m16n8k16(acc, weights[1], &inputs[2]);
      }
    }
    constexpr float SCALE = Int4Dequantizer<WITH_ZEROS>::RESULT_SCALE;
    return {acc[0] * SCALE, acc[2] * SCALE};
  }
};

struct alignas(16) HalfPanel {
  u16 rows[PANEL_ROWS][IN_FEATURES + 8];  // the padding spreads the rows over all banks
  ChunkBarriers barriers;                 // it loads ahead of its input, so it needs only the first

  DEVICE void start_loading(const WeightPointers& weight, i64 panel) {
    constexpr int ROW_BYTES = IN_FEATURES * sizeof(u16);
    int row = lane_index();
    if (row == 0) barriers.loaded[0].arrive_and_expect(PANEL_ROWS * ROW_BYTES);
    __syncwarp();
    if (row >= PANEL_ROWS) return;
    tma_load_bytes(rows[row], weight.data + (panel * PANEL_ROWS + row) * ROW_BYTES, ROW_BYTES, barriers.loaded[0],
                   EVICT_FIRST);
  }

  DEVICE PanelSums multiply(const Token& x) {
    float acc[4] = {};
    barriers.loaded[0].wait(0);
    _Pragma("unroll 16") for (int unit = 0; unit < IN_FEATURES / UNIT_K; ++unit) {
      u32 inputs[4];
      x.load_unit(inputs, unit);
      UNROLL
      for (int mma = 0; mma < 2; ++mma) {
        u32 weights[4];
        load_four_matrices(weights, &rows[lane_index() % 16][UNIT_K * unit + 16 * mma + 8 * (lane_index() / 16)]);
        mma_m16n8k16(acc, weights, &inputs[2 * mma]);
      }
    }
    return {acc[0], acc[2]};
  }
};

using RoutedPanel = Int4Panel<HAS_ZEROS>;
#if SHARED_IS_HALF
using SharedPanel = HalfPanel;
#else
using SharedPanel = RoutedPanel;
#endif

// A token's experts are its TOP_K ranks, and then the shared expert if there is one.
constexpr int EXPERTS_PER_TOKEN = TOP_K + HAS_SHARED;
