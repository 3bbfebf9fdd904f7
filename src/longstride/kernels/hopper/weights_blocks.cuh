// Every other quantised format in gemm_swapped.cu: what a stage holds, for block_decoder.cuh to dequantise.
#pragma once
#include "block_decoder.cuh"
#include "multiply_fragments.cuh"

constexpr int STAGE_UNITS = STAGE_K / UNIT_K;
constexpr int STAGE_GROUPS = GROUP_SIZE ? ceil_div(STAGE_K, GROUP_SIZE) : 1;  // a size of 0 stands for a whole row
constexpr int BOX_UNITS = WEIGHT_BITS <= 4 ? STAGE_UNITS : 4;                 // TMA loads 2 KiB of a row at most
constexpr int NUM_BOXES = STAGE_UNITS / BOX_UNITS;
static_assert(STAGE_UNITS % 4 == 0);

struct alignas(1024) Stage {
  ActivationTile x;
  UnitWords w[NUM_BOXES][NUM_PANELS][BOX_UNITS];
  alignas(128) PanelScales scales[NUM_PANELS][STAGE_GROUPS];
  alignas(128) UnitSubScales sub_scales[NUM_PANELS][STAGE_UNITS];
};

constexpr float RESULT_SCALE = 1 / UNDERSCALE;
constexpr int WEIGHT_BYTES =
    sizeof(Stage::w) + sizeof(Stage::scales) + (NUM_SUB_SCALES ? sizeof(Stage::sub_scales) : 0);
constexpr int X_SCALE_BYTES = 0;

DEVICE int group_of(int unit) {
  if constexpr (GROUP_SIZE == 0)
    return 0;
  else
    return unit * UNIT_K / GROUP_SIZE;
}

// The maps count in elements of 8 bytes.
DEVICE void load_weights(Stage& stage, const OperandMaps& maps, Mbarrier& barrier, StageOrigin origin, u64 policy) {
  int panel = origin.feature / PANEL_ROWS;
  int unit = origin.k_block * K_BLOCK / UNIT_K;
  UNROLL
  for (int box = 0; box < NUM_BOXES; ++box) {
    tma_load(stage.w[box], maps.w, barrier, panel, (unit + box * BOX_UNITS) * (sizeof(UnitWords) / 8), policy);
  }
  tma_load(stage.scales, maps.scales, barrier, panel, group_of(unit) * (sizeof(PanelScales) / 8));
  if constexpr (NUM_SUB_SCALES > 0) {
    tma_load(stage.sub_scales, maps.extra, barrier, panel, unit * (sizeof(UnitSubScales) / 8));
  }
}

DEVICE void load_x_scales(Stage&, const OperandMaps&, Mbarrier&, StageOrigin) {}

DEVICE void multiply_stage(Accumulators& acc, const Stage& stage, StageOrigin, int panel) {
  Fragments weights[STAGE_K_BLOCKS];  // wgmma reads them until the wait, so each k-block has its own
  UNROLL
  for (int first = 0; first < STAGE_UNITS; first += 4) {
    const UnitWords* units = &stage.w[first / BOX_UNITS][panel][first % BOX_UNITS];
    const UnitSubScales* sub_scales = &stage.sub_scales[panel][first];
    int own = lane_index() % 4;
    UnitScales own_scales(stage.scales[panel][group_of(first) + group_of(own)], sub_scales[own], units[own]);

    UNROLL
    for (int i = 0; i < 4; ++i) {
      int block = (first + i) / 2;
      constexpr bool ARE_ALL_EQUAL = NUM_SUB_SCALES == 0 && !HAS_GRID && GROUP_SIZE % (4 * UNIT_K) == 0;
      decode_unit(units[i], sub_scales[i], ARE_ALL_EQUAL ? own_scales : own_scales.from_lane(i),
                  &weights[block][2 * (i % 2)]);
      if (i % 2 == 1) multiply_k_block(acc, weights[block], stage.x[block]);
    }
  }
  finish_stage(acc);
}
