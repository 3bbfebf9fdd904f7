// LoRA's second product, low_rank @ B.T, inside gemm.cu. It has the bits of the Triton kernel's.
//
// Each consumer warp computes the term for its own 16 tokens. It reads their first product as a tile begins, and after
// the main loop passes over the adapters that they use, of which a prefill has one. A token takes only its own
// adapter's products, so the other rows of an operand may hold anything. Each 8 features lie in one part of the weight.
#pragma once
#include "gemm.cuh"

#ifdef LORA_PARTS
class LoraTerm {
 public:
  // This thread has the tokens `row` and `row + 8` of the tile.
  DEVICE LoraTerm(const GemmArguments& args, TileOrigin tile, int row)
      : args_(args.lora), first_feature_(tile.feature) {
    group_part_ = __ldg(args_.column_parts + min(tile.feature + 8 * lane_index(), args_.b_rows - 1));
    UNROLL
    for (int h = 0; h < 2; ++h) {
      int token = min(tile.token + row + 8 * h, args.max_tokens - 1);
      indices_[h] = __ldg(args_.indices + token);
      load_low_rank(token, args.max_tokens, h);
    }
  }

  template <int NUM_COLUMNS, int COLUMN_SIZE>
  DEVICE void add_to(float (&acc)[NUM_COLUMNS][COLUMN_SIZE]) {
    int pending[2] = {drop_unwritten_ranks(0), drop_unwritten_ranks(1)};
    while (true) {
      int adapter = __reduce_max_sync(~0u, max(pending[0], pending[1]));
      if (adapter < 0) return;

      GroupOfB b[BATCH_GROUPS];
      UNROLL
      for (int group = 0; group < NUM_GROUPS; ++group) {
        if (group % BATCH_GROUPS == 0) load_b(b, adapter, group);
        float term[4] = {};
        multiply(term, b[group % BATCH_GROUPS], group);
        float* sums = &acc[4 * group / COLUMN_SIZE][4 * group % COLUMN_SIZE];
        UNROLL
        for (int i = 0; i < 4; ++i) {
          if (pending[i / 2] == adapter && term[i] != 0) sums[i] += term[i];  // a zero leaves the sign of a zero
        }
      }
      UNROLL
      for (int h = 0; h < 2; ++h) pending[h] = pending[h] == adapter ? -1 : pending[h];
    }
  }

 private:
  static constexpr int BLOCK_RANKS = 16;
  static constexpr int NUM_BLOCKS = LORA_RANK / BLOCK_RANKS;
  static constexpr int NUM_GROUPS = TILE_N / 8;
  static constexpr int BATCH_GROUPS = 32 / NUM_BLOCKS;  // whose B is loaded at once
  using GroupOfB = u32[NUM_BLOCKS][2];

  DEVICE void load_low_rank(int token, int max_tokens, int h) {
    constexpr int PAIRS_PER_TOKEN = LORA_PARTS * LORA_RANK / 2;
    const float2* pairs = reinterpret_cast<const float2*>(args_.low_rank) + token * PAIRS_PER_TOKEN + lane_index() % 4;
    UNROLL
    for (int i = 0; i < PAIRS_PER_TOKEN / 4; ++i) {
      float2 sum = {};
      UNROLL
      for (int split = 0; split < LORA_SPLITS; ++split) {
        float2 part = __ldcg(pairs + split * max_tokens * PAIRS_PER_TOKEN + 4 * i);
        sum = {sum.x + part.x, sum.y + part.y};
      }
      low_rank_[i / 2 / NUM_BLOCKS][i / 2 % NUM_BLOCKS][i % 2 * 2 + h] = pack_halves(sum.x, sum.y);
    }
  }

  // Zeroes what the first product did not write. Returns the token's adapter, or -1 if it leaves this weight alone.
  DEVICE int drop_unwritten_ranks(int h) {
    int rank = 0;
    UNROLL
    for (int part = 0; part < LORA_PARTS; ++part) {
      rank = max(rank, __ldg(args_.ranks + max(indices_[h], 0) * LORA_PARTS + part));
    }
    UNROLL
    for (int part = 0; part < LORA_PARTS; ++part) {
      UNROLL
      for (int block = 1; block < NUM_BLOCKS; ++block) {
        if (rank <= block * BLOCK_RANKS) low_rank_[part][block][h] = low_rank_[part][block][h + 2] = 0;
      }
    }
    return rank > 0 ? indices_[h] : -1;
  }

  DEVICE void load_b(GroupOfB (&b)[BATCH_GROUPS], int adapter, int first_group) const {
    constexpr int ROW_PAIRS = BLOCK_RANKS / 2;
    UNROLL
    for (int block = 0; block < NUM_BLOCKS; ++block) {
      i64 row = i64(adapter * NUM_BLOCKS + block) * args_.b_rows + first_feature_ + lane_index() / 4;
      const u32* pairs = args_.b + row * ROW_PAIRS + lane_index() % 4;
      UNROLL
      for (int group = first_group; group < min(first_group + BATCH_GROUPS, NUM_GROUPS); ++group) {
        bool is_inside = 8 * group < args_.b_rows - first_feature_;
        UNROLL
        for (int i = 0; i < 2; ++i) {
          b[group - first_group][block][i] = is_inside ? __ldca(pairs + 8 * group * ROW_PAIRS + 4 * i) : 0;
        }
      }
    }
    __syncwarp();  // or the compiler would move each load down to its use, and wait for them in turn
  }

  DEVICE void multiply(float (&term)[4], const GroupOfB& b, int group) const {
    int own_part = LORA_PARTS > 1 ? __shfl_sync(~0u, group_part_, group) : 0;
    UNROLL
    for (int block = 0; block < NUM_BLOCKS; ++block) {
      u32 ranks[4] = {};
      UNROLL
      for (int part = 0; part < LORA_PARTS; ++part) {
        UNROLL
        for (int i = 0; i < 4; ++i) ranks[i] = part == 0 || part == own_part ? low_rank_[part][block][i] : ranks[i];
      }
      mma_m16n8k16(term, ranks, b[block]);
    }
  }

  const LoraArguments& args_;
  int first_feature_;
  int group_part_;  // the part of the tile's features from 8 * lane on
  int indices_[2];
  u32 low_rank_[LORA_PARTS][NUM_BLOCKS][4];  // as left operands
};
#else
// A GEMM without adapters compiles to none of it.
struct LoraTerm {
  DEVICE LoraTerm(const GemmArguments&, TileOrigin, int) {}
  DEVICE void add_to(auto&) {}
};
#endif
