// The weight formats of moe_gemm.cu. Each is a stage of its ring, which TMA loads and a warp multiplies.
//
// `start` takes mma.sync for up to MAX_MMA_SYNC_ROWS rows. For more it starts wgmmas, which the caller commits.
//
// Accumulator 4j + 2h + e of a thread holds feature lane / 4 + 8h of its panel, and row 8j + 2 * (lane % 4) + e.
#pragma once
#include "dequantize.cuh"
#include "moe_tiles.cuh"
#include "wgmma.cuh"

constexpr int K_BLOCK = K_BLOCK_BYTES / sizeof(u16);
using KBlockRows = u8[TILE_M][K_BLOCK_BYTES];  // swizzled

template <int NUM_FEATURES, int NUM_K_BLOCKS>
struct alignas(1024) HalfStage {
  KBlockRows x[NUM_K_BLOCKS];
  u8 w[NUM_K_BLOCKS][NUM_FEATURES][K_BLOCK_BYTES];

  static constexpr int K = NUM_K_BLOCKS * K_BLOCK;
  static constexpr int WEIGHT_BYTES = sizeof(w);
  static constexpr int MAX_MMA_SYNC_ROWS = 0;
  static constexpr float RESULT_SCALE = 1;

  DEVICE void load(const Projection& projection, const Tile& tile, int k, Mbarrier& barrier, u64 policy) {
    UNROLL
    for (int block = 0; block < NUM_K_BLOCKS; ++block) {
      tma_load_rows(w[block], projection.weights, barrier, tile.expert(), tile.feature, k / K_BLOCK + block, policy);
    }
  }

  template <int N>
  DEVICE void start(float (&acc)[N], int panel) const {
    fence_async_proxy();  // for the copies of x
    pin_registers(acc);
    wgmma_fence();
    UNROLL
    for (int block = 0; block < NUM_K_BLOCKS; ++block) {
      u64 weights = wgmma_descriptor(w[block][panel / 4 * WGMMA_M]);
      u64 inputs = wgmma_descriptor(x[block]);
      UNROLL
      for (int offset = 0; offset < K_BLOCK_BYTES; offset += MMA_K_BYTES) {
        wgmma(acc, advance_descriptor(weights, offset), advance_descriptor(inputs, offset), true);
      }
    }
  }
};

constexpr int STAGE_K = STAGE_K_BLOCKS * K_BLOCK;
constexpr int STAGE_UNITS = STAGE_K / UNIT_K;

// The scales of 4-bit weights. Their tensor maps count in elements of 8 bytes.
struct Mxfp4StageScales {
  Mxfp4Scales scales[NUM_PANELS][STAGE_UNITS];

  static constexpr int NUM_BYTES = sizeof(scales);
  static constexpr float RESULT_SCALE = MXFP4_RESULT_SCALE;

  DEVICE void load(const Projection& projection, int first_panel, int k, Mbarrier& barrier) {
    tma_load(scales, projection.scales, barrier, first_panel, 2 * k / UNIT_K);
  }

  // Returns a function that dequantizes a panel's units, in order.
  DEVICE auto converter(int panel) const {
    return [dequantizer = Mxfp4Dequantizer(scales[panel])](int unit, uint2 words, u32(*fragments)[4]) {
      dequantizer.convert(unit, words, fragments);
    };
  }
};

struct Int4StageScales {
  GroupScales scales[NUM_PANELS][ceil_div(STAGE_K, GROUP_SIZE)];
  alignas(128) GroupZeros zeros[NUM_PANELS][ceil_div(STAGE_K, GROUP_SIZE)];

  using Dequantizer = Int4Dequantizer<HAS_ZEROS, IS_AFFINE>;
  static constexpr int NUM_BYTES = sizeof(scales) + HAS_ZEROS * sizeof(zeros);
  static constexpr float RESULT_SCALE = Dequantizer::RESULT_SCALE;

  DEVICE void load(const Projection& projection, int first_panel, int k, Mbarrier& barrier) {
    tma_load(scales, projection.scales, barrier, first_panel, 4 * (k / GROUP_SIZE));
    if constexpr (HAS_ZEROS) tma_load(zeros, projection.zeros, barrier, first_panel, 2 * (k / GROUP_SIZE));
  }

  DEVICE auto converter(int panel) const {
    return [this, panel, dequantizer = Dequantizer()](int unit, uint2 words, u32(*fragments)[4]) mutable {
      int group = unit * UNIT_K / GROUP_SIZE;
      if (unit * UNIT_K % GROUP_SIZE == 0) dequantizer.start_group(scales[panel][group], zeros[panel][group]);
      dequantizer.convert(words, fragments);
    };
  }
};

template <class Scales>
struct alignas(1024) FourBitStage {
  static constexpr int NUM_BOXES = ceil_div(STAGE_K, 256);  // no side of a TMA box is longer
  static constexpr int BOX_UNITS = STAGE_UNITS / NUM_BOXES;

  KBlockRows x[STAGE_K_BLOCKS];
  uint2 w[NUM_BOXES][NUM_PANELS][BOX_UNITS][WARP_SIZE];
  alignas(128) Scales scales;

  static constexpr int K = STAGE_K;
  static constexpr int WEIGHT_BYTES = sizeof(w) + Scales::NUM_BYTES;
  static constexpr int MAX_MMA_SYNC_ROWS = MMA_SYNC_ROWS;
  static constexpr float RESULT_SCALE = Scales::RESULT_SCALE;

  // The weights' map has an element for each input of a panel.
  DEVICE void load(const Projection& projection, const Tile& tile, int k, Mbarrier& barrier, u64 policy) {
    int first_panel = (tile.expert() * projection.out_features + tile.feature) / PANEL_ROWS;
    UNROLL
    for (int box = 0; box < NUM_BOXES; ++box) {
      tma_load(w[box], projection.weights, barrier, first_panel, k + box * BOX_UNITS * UNIT_K, policy);
    }
    scales.load(projection, first_panel, k, barrier);
  }

  template <int N>
  DEVICE void start(float (&acc)[N], int panel) const {
    constexpr int NUM_ROWS = 2 * N;
    int lane = lane_index();
    auto convert = scales.converter(panel);
    u32 weights[STAGE_K_BLOCKS][MMAS_PER_K_BLOCK][4];  // wgmma reads them until the wait
    UNROLL
    for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        int unit = 2 * block + half;
        convert(unit, w[unit / BOX_UNITS][panel][unit % BOX_UNITS][lane], &weights[block][2 * half]);
      }

      if constexpr (NUM_ROWS <= MAX_MMA_SYNC_ROWS) {
        UNROLL
        for (int mma = 0; mma < MMAS_PER_K_BLOCK; mma += 2) {
          UNROLL
          for (int j = 0; j < NUM_ROWS / 8; ++j) {
            u32 inputs[4];
            load_four_matrices(inputs, &x[block][8 * j + lane % 8][16 * ((2 * mma + lane / 8) ^ lane % 8)]);
            mma_m16n8k16(&acc[4 * j], weights[block][mma], &inputs[0]);
            mma_m16n8k16(&acc[4 * j], weights[block][mma + 1], &inputs[2]);
          }
        }
      } else {
        u64 inputs = wgmma_descriptor(x[block]);
        pin_registers(weights[block]);
        if (block == 0) {
          fence_async_proxy();  // for the copies of x
          pin_registers(acc);
        }
        wgmma_fence();
        UNROLL
        for (int mma = 0; mma < MMAS_PER_K_BLOCK; ++mma) {
          wgmma(acc, weights[block][mma], advance_descriptor(inputs, mma * MMA_K_BYTES), true);
        }
      }
    }
  }
};

#if IS_MXFP4
using RoutedStage = FourBitStage<Mxfp4StageScales>;
#elif IS_INT4
using RoutedStage = FourBitStage<Int4StageScales>;
#else
using RoutedStage = HalfStage<TILE_N, STAGE_K_BLOCKS>;
#endif

// A bfloat16 shared expert beside 4-bit routed ones has tiles of its own, whose stages have about as many bytes.
#if HAS_HALF_SHARED
using SharedStage = HalfStage<SHARED_TILE_N, SHARED_K_BLOCKS>;
#else
using SharedStage = RoutedStage;
#endif

union Stage {
  RoutedStage routed;
  SharedStage shared;

  template <class Format>
  DEVICE Format& as() {
    return reinterpret_cast<Format&>(*this);
  }
};

// A whole warp calls this.
DEVICE bool has_half_shared(const Tile& tile) { return HAS_HALF_SHARED && __shfl_sync(~0u, tile.list, 0) == 0; }
