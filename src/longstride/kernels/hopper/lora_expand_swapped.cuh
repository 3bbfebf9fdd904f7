// LoRA's second product, low_rank @ B.T, inside gemm_swapped.cu. It has the bits of the Triton kernel's.
//
// One warp computes the term for one panel. A *pass* takes 16 ranks of up to eight adapters, with one MMA for each, in
// which the other adapters' tokens are zeros. The B of a block's first pass is loaded before the PDL wait.
//
// With LORA_WARPS, each panel has a warp of its own for this, which hands the term over through shared memory: a
// consumer that waited for those loads would fall behind the weights. Without, a consumer does it as each tile begins.
#pragma once
#include "gemm_swapped.cuh"

#ifdef LORA_PARTS
// The first product's result, with its splits added up, as pairs of halves.
using LowRank = u32[TILE_M][LORA_PARTS][LORA_RANK / 2];

struct TileTerms {
  float values[NUM_PANELS][NUM_ACCUMULATORS][WARP_SIZE];
};

// It lies behind the GEMM's ring.
struct LoraStorage {
  LowRank low_rank;
#if LORA_WARPS
  Ring<TileTerms, 1> terms;
#endif
};
constexpr int LORA_BYTES = sizeof(LoraStorage);

// A thread's share of a panel's term.
class PanelTerm {
 public:
  // A token of the base model keeps even the sign of a zero.
  DEVICE float add_to(float sum, int accumulator) const {
    return term_[accumulator] == 0 ? sum : sum + term_[accumulator];
  }

 protected:
  Accumulators term_;
};

class TermComputer : public PanelTerm {
 public:
  DEVICE TermComputer(const GemmArguments& args, void* storage, int panel)
      : args_(args.lora),
        max_tokens_(args.max_tokens),
        panel_(panel),
        low_rank_(static_cast<LoraStorage*>(storage)->low_rank) {
    u32 used = 0;
    UNROLL
    for (int j = 0; j < NUM_GROUPS; ++j) {
      int token = 8 * j + lane_index() / 4;
      int index = token < max_tokens_ ? args_.indices[token] : -1;
      token_bits_[j] = index < 0 ? 0 : 1u << index;
      used |= token_bits_[j];
    }

    int rank = 0;
    UNROLL
    for (int part = 0; part < LORA_PARTS; ++part) {
      rank = max(rank, args_.ranks[min(lane_index(), args_.max_loras - 1) * LORA_PARTS + part]);
    }
    rank_ = __reduce_or_sync(~0u, used) >> lane_index() & 1 ? rank : 0;
  }

  // `is_stored` says whether this block will store the panel.
  DEVICE void start_panel(int first_feature, bool is_stored) {
    UNROLL
    for (int h = 0; h < 2; ++h) {
      features_[h] = min(first_feature + lane_index() / 4 + 8 * h, args_.b_rows - 1);
      parts_[h] = __ldg(args_.column_parts + features_[h]);
    }
    first_adapters_ = is_stored ? adapters_above(0) : 0;
    load_b(first_adapters_, 0);
  }

  // All panels' warps call this once for each tile, after the first product has ended.
  DEVICE void compute() {
    if (!has_low_rank_ && adapters_above(0)) load_low_rank();
    has_low_rank_ = true;

    UNROLL
    for (int i = 0; i < NUM_ACCUMULATORS; ++i) term_[i] = 0;
    int first_rank = 0;
    for (u32 adapters = first_adapters_; adapters;) {
      add_pass(adapters, first_rank);
      UNROLL
      for (int place = 0; place < PASS_ADAPTERS; ++place) adapters &= adapters - 1;
      if (!adapters) {
        first_rank += PASS_RANKS;
        adapters = adapters_above(first_rank);
      }
      if (adapters) load_b(adapters, first_rank);
    }
  }

  DEVICE void receive() {}

  DEVICE void send(RingCursor<TileTerms, 1>& cursor) const {
    TileTerms& terms = cursor.wait_until_free();
    UNROLL
    for (int i = 0; i < NUM_ACCUMULATORS; ++i) terms.values[panel_][i][lane_index()] = term_[i];
    cursor.publish();
    cursor.advance();
  }

 private:
  static constexpr int PASS_RANKS = 16;
  static constexpr int PASS_ADAPTERS = 8;
  static constexpr int NUM_GROUPS = TILE_M / 8;

  // Returns a bit for each of the step's adapters that has a higher rank than this.
  DEVICE u32 adapters_above(int rank) const { return __ballot_sync(~0u, rank_ > rank); }

  DEVICE void load_b(u32 adapters, int first_rank) {
    UNROLL
    for (int place = 0; place < PASS_ADAPTERS; ++place) {
      i64 first_row = i64((__ffs(adapters) - 1) * (LORA_RANK / PASS_RANKS) + first_rank / PASS_RANKS) * args_.b_rows;
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const u32* row = args_.b + (first_row + features_[i % 2]) * (PASS_RANKS / 2);
        b_[place][i] = load_once(row + lane_index() % 4 + i / 2 * 4, adapters != 0);
      }
      adapters &= adapters - 1;
    }
  }

  // It is volatile so that the compiler does not move it down to its first use.
  static DEVICE u32 load_once(const u32* source, bool is_live) {
    u32 value = 0;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cs.b32 %0, [%1]; }"
                 : "+r"(value)
                 : "l"(source), "r"(int(is_live)));
    return value;
  }

  // What the first product did not write is loaded too, and never used.
  DEVICE void load_low_rank() {
    constexpr int NUM_LOADERS = NUM_PANELS * WARP_SIZE;
    constexpr int QUADS_PER_TOKEN = LORA_PARTS * LORA_RANK / 4;
    int num_quads = max_tokens_ * QUADS_PER_TOKEN;
    UNROLL
    for (int first = 0; first < TILE_M * QUADS_PER_TOKEN; first += NUM_LOADERS) {
      int quad = min(first + panel_ * WARP_SIZE + lane_index(), num_quads - 1);
      float4 sum = {};
      UNROLL
      for (int split = 0; split < LORA_SPLITS; ++split) {
        float4 part = __ldcg(args_.low_rank + split * num_quads + quad);
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      reinterpret_cast<uint2*>(low_rank_)[quad] = {pack_halves(sum.x, sum.y), pack_halves(sum.z, sum.w)};
    }
    asm volatile("bar.sync 1, %0;" ::"n"(NUM_LOADERS) : "memory");
  }

  // A panel may hold features of several parts, such as gate and up, and each has its own first product.
  DEVICE void add_pass(u32 adapters, int first_rank) {
    int first_part = __reduce_min_sync(~0u, min(parts_[0], parts_[1]));
    int last_part = __reduce_max_sync(~0u, max(parts_[0], parts_[1]));
    _Pragma("unroll 1") for (int part = first_part; part <= last_part; ++part) {
      UNROLL
      for (int j = 0; j < NUM_GROUPS; ++j) {
        const u32* pairs = &low_rank_[8 * j + lane_index() / 4][part][first_rank / 2 + lane_index() % 4];
        u32 ranks[2] = {pairs[0], pairs[4]};
        int own_place = adapters & token_bits_[j] ? __popc(adapters & (token_bits_[j] - 1)) : -1;

        float sums[4] = {term_[4 * j], term_[4 * j + 1], term_[4 * j + 2], term_[4 * j + 3]};
        UNROLL
        for (int place = 0; place < PASS_ADAPTERS; ++place) {
          u32 own_ranks[2] = {place == own_place ? ranks[0] : 0, place == own_place ? ranks[1] : 0};
          mma_m16n8k16(sums, b_[place], own_ranks);
        }
        UNROLL
        for (int i = 0; i < 4; ++i) term_[4 * j + i] = parts_[i / 2] == part ? sums[i] : term_[4 * j + i];
      }
    }
  }

  const LoraArguments& args_;
  int max_tokens_;
  int panel_;
  LowRank& low_rank_;
  bool has_low_rank_ = false;
  int rank_;                    // the highest of adapter `lane`, or 0 if no token uses it
  u32 token_bits_[NUM_GROUPS];  // the bit of the adapter of token 8j + lane / 4

  int features_[2];  // this lane's two of the panel
  int parts_[2];
  u32 first_adapters_;
  u32 b_[PASS_ADAPTERS][4];
};

#if LORA_WARPS
// What a consumer does for the term, at each point of a tile.
class LoraTerm : public PanelTerm {
 public:
  DEVICE LoraTerm(const GemmArguments&, void* storage, int panel)
      : cursor_(static_cast<LoraStorage*>(storage)->terms), panel_(panel) {}
  DEVICE void start_panel(int, bool) {}
  DEVICE void compute() {}

  DEVICE void receive() {
    const TileTerms& terms = cursor_.wait();
    UNROLL
    for (int i = 0; i < NUM_ACCUMULATORS; ++i) term_[i] = terms.values[panel_][i][lane_index()];
    cursor_.release();
    cursor_.advance();
  }

 private:
  RingCursor<TileTerms, 1> cursor_;
  int panel_;
};
#else
using LoraTerm = TermComputer;
#endif

#else
// A GEMM without adapters compiles to none of it.
constexpr int LORA_BYTES = 0;

struct LoraTerm {
  DEVICE LoraTerm(const GemmArguments&, void*, int) {}
  DEVICE void start_panel(int, bool) {}
  DEVICE void compute() {}
  DEVICE void receive() {}
  DEVICE float add_to(float sum, int) const { return sum; }
};
#endif
