// Adds each token's LoRA adapter (Hu et al., 2021) to a GEMM's sums, and then runs that GEMM's epilogue.
//
// Tokens are sorted by adapter, and cut into *tiles* of a few that share one. The threads first share out the shrink,
// low_rank = scale * A x. After a barrier they share out the expand, B low_rank. One adapter's matrices thus come from
// memory once. A token's sums have the same order in a tile of any height, so its bits depend on no other token.
//
// Both matrices are rows of PANEL_WIDTH elements, in the order of `panel_index`, and are read from start to end:
//
//   A  [max_loras][parts][max_rank / RANK_BLOCK][panels of inputs][RANK_BLOCK]
//   B  [max_loras], then [panels of outputs][the adapter's highest rank in this weight, rounded up to RANK_BLOCK]
#include "kernels/common/bump_allocator.h"
#include "kernels/common/microkernel.h"
#include "kernels/gemm/epilogue.h"

namespace longstride::ISA {
namespace {
namespace lora {

constexpr Size RANK_BLOCK = LORA_RANK_BLOCK;
constexpr int MAX_HEIGHT = LANES == 16 ? 4 : 2;  // each token of a tile has four accumulators
constexpr Size PREFETCH_BYTES = 4096;

// Consecutive tokens of the sorted order.
struct Tile {
  Size first, height;
  Size index;  // of their adapter
  Size rank;   // of its B
};

// One thread's view of a step.
struct Schedule {
  std::int32_t* order;  // the tokens whose adapters change this weight, by adapter, and then the others
  Tile* tiles;
  Size num_adapted, num_tiles;
  float* inputs;  // one tile's normalized inputs, each padded with zeros to whole panels
};

Size highest_rank(const LoraWeights& weights, Size index) {
  Size rank = 0;
  for (Size part = 0; part < weights.num_parts; ++part) {
    rank = max(rank, Size(weights.ranks[index * weights.num_parts + part]));
  }
  return min(round_up(rank, RANK_BLOCK), weights.max_rank);
}

// Sorts the tokens by counting them.
Schedule sort_by_adapter(Worker& worker, const LoraWeights& weights, const std::int32_t* indices, Size num_tokens,
                         Size in_features) {
  const Size max_loras = weights.max_loras;
  Schedule schedule{};
  Size* ranks = nullptr;
  Size* starts = nullptr;
  const auto allocate = [&](BumpAllocator allocator) {
    schedule.order = allocator.allocate<std::int32_t>(num_tokens);
    schedule.tiles = allocator.allocate<Tile>(num_tokens);
    schedule.inputs = allocator.allocate<float>(MAX_HEIGHT * round_up(in_features, PANEL_WIDTH));
    ranks = allocator.allocate<Size>(max_loras);
    starts = allocator.allocate<Size>(max_loras + 2);
    return allocator.num_bytes;
  };
  allocate({.buffer = worker.thread_scratch(allocate({}))});
  for (Size index = 0; index < max_loras; ++index) ranks[index] = highest_rank(weights, index);

  const auto group_of = [&](Size token) {
    const Size index = indices[token];
    if (index >= max_loras) worker.fail("a LoRA index is outside the adapters");
    const bool is_adapted = index >= 0 && index < max_loras && ranks[index] > 0;
    return is_adapted ? index : max_loras;
  };
  for (Size group = 0; group < max_loras + 2; ++group) starts[group] = 0;
  for (Size token = 0; token < num_tokens; ++token) ++starts[group_of(token) + 1];

  for (Size index = 0; index < max_loras; ++index) {
    const Size end = starts[index + 1] += starts[index];
    for (Size first = starts[index]; first < end; first += MAX_HEIGHT) {
      const Size height = min(Size(MAX_HEIGHT), end - first);
      schedule.tiles[schedule.num_tiles++] = {.first = first, .height = height, .index = index, .rank = ranks[index]};
    }
  }
  schedule.num_adapted = starts[max_loras];
  for (Size token = 0; token < num_tokens; ++token) schedule.order[starts[group_of(token)]++] = token;
  return schedule;
}

void normalize_input(const float* x, const RMSNorm& norm, Size in_features, float* input) {
  const float inv_rms = norm.weight ? inverse_rms(x, in_features, norm.eps) : 1;
  for (Size k = 0; k < round_up(in_features, PANEL_WIDTH); k += LANES) {
    const VecF values = load_partial(x + k, in_features - k);
    store(input + k, norm.weight ? values * inv_rms * load_partial(norm.weight + k, in_features - k) : values);
  }
}

template <class Storage>
INLINE void prefetch_block(const Storage* rows) {
  UNROLL
  for (Size offset = 0; offset < RANK_BLOCK * PANEL_WIDTH * Size(sizeof(Storage)); offset += CACHE_LINE) {
    prefetch_line(rows, PREFETCH_BYTES + offset);
  }
}

// Writes RANK_BLOCK elements of each token's low-rank vector, which lie `stride` apart.
template <class Dtype, int Height>
INLINE void shrink_block(const typename Dtype::Storage* a, const float* inputs, Size num_panels, float scale,
                         float* low_rank, Size stride) {
  VecF sums[Height][RANK_BLOCK] = {};
  for (Size panel = 0; panel < num_panels; ++panel) {
    prefetch_block(a);
    UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      VecF x[Height];
      UNROLL
      for (int t = 0; t < Height; ++t) x[t] = load(inputs + (t * num_panels + panel) * PANEL_WIDTH + vector * LANES);
      UNROLL
      for (Size r = 0; r < RANK_BLOCK; ++r) {
        const VecF values = Dtype::load_panel(a + r * PANEL_WIDTH, vector);
        UNROLL
        for (int t = 0; t < Height; ++t) sums[t][r] = fma(values, x[t], sums[t][r]);
      }
    }
    a += RANK_BLOCK * PANEL_WIDTH;
  }

  UNROLL
  for (int i = 0; i < Height * RANK_BLOCK; ++i) {
    low_rank[i / RANK_BLOCK * stride + i % RANK_BLOCK] = reduce_sum(sums[i / RANK_BLOCK][i % RANK_BLOCK]) * scale;
  }
}

// Writes some blocks of a tile's [tokens][parts][max_rank] low-rank vectors. Ranks that a part lacks get zeros.
template <class Dtype, int Height>
NOINLINE void shrink(const LoraWeights& weights, Size index, const float* inputs, Size num_panels, Range blocks,
                     float* low_rank) {
  const Size blocks_per_part = weights.max_rank / RANK_BLOCK;
  const Size stride = weights.num_parts * weights.max_rank;
  const auto* a = reinterpret_cast<const typename Dtype::Storage*>(weights.a);

  for (Size block = blocks.begin; block < blocks.end; ++block) {
    const Size matrix = index * weights.num_parts + block / blocks_per_part;
    const Size block_in_part = block % blocks_per_part;
    float* out = low_rank + block * RANK_BLOCK;
    if (block_in_part * RANK_BLOCK >= weights.ranks[matrix]) {
      for (int t = 0; t < Height; ++t) zero_floats(out + t * stride, RANK_BLOCK);
      continue;
    }
    const Size first_row = (matrix * blocks_per_part + block_in_part) * num_panels * RANK_BLOCK;
    shrink_block<Dtype, Height>(a + first_row * PANEL_WIDTH, inputs, num_panels, weights.scales[matrix], out, stride);
  }
}

// Multiplies a panel of B, and calls add(token, vector, product) for each token and each of the panel's two vectors.
// Those have their own low-rank vectors, since they may be a gate and its up projection.
template <class Dtype, int Height>
INLINE void expand_panel(const typename Dtype::Storage* b, Size rank, const float* const (&low_rank)[2], Size stride,
                         auto add) {
  VecF sums[Height][2][2] = {};  // by token, vector, and whether the rank is odd
  for (Size block = 0; block < rank; block += RANK_BLOCK) {
    prefetch_block(b);
    UNROLL
    for (int i = 0; i < 2 * RANK_BLOCK; ++i) {
      const int r = i / 2;
      const int vector = i % 2;
      const VecF values = Dtype::load_panel(b + r * PANEL_WIDTH, vector);
      UNROLL
      for (int t = 0; t < Height; ++t) {
        VecF& sum = sums[t][vector][r % 2];
        sum = fma(values, splat(low_rank[vector][t * stride + block + r]), sum);
      }
    }
    b += RANK_BLOCK * PANEL_WIDTH;
  }

  UNROLL
  for (int i = 0; i < 2 * Height; ++i) add(i / 2, i % 2, sums[i / 2][i % 2][0] + sums[i / 2][i % 2][1]);
}

// Adds an adapter's term to some panels of each token's sums.
template <class Dtype, int Height>
NOINLINE void expand(const LoraWeights& weights, const Tile& tile, const float* low_rank, Size num_panels, Range panels,
                     float* const* sums) {
  const Size stride = weights.num_parts * weights.max_rank;
  const auto* all_b = reinterpret_cast<const typename Dtype::Storage*>(weights.b);
  const std::int32_t* part_ranks = weights.ranks + tile.index * weights.num_parts;

  for (Size panel = panels.begin; panel < panels.end; ++panel) {
    const auto* b = all_b + (tile.index * num_panels * weights.max_rank + panel * tile.rank) * PANEL_WIDTH;
    const std::int32_t* parts = weights.column_parts + panel * PANEL_WIDTH;

    // There is one pass, unless a part ends inside a vector. Each pass adds to the lanes of one part of each vector.
    const Size num_passes = 1 + max(Size(parts[LANES - 1] - parts[0]), Size(parts[PANEL_WIDTH - 1] - parts[LANES]));
    for (std::int32_t pass = 0; pass < num_passes; ++pass) {
      const Size first_part = min(Size(parts[0] + pass), weights.num_parts - 1);
      const Size second_part = min(Size(parts[LANES] + pass), weights.num_parts - 1);
      if (part_ranks[first_part] == 0 && part_ranks[second_part] == 0) continue;

      const auto add = [&](int token, int vector, VecF product) INLINE_LAMBDA {
        float* to = sums[token] + panel * PANEL_WIDTH + vector * LANES;
        const VecI lane_parts = load<VecI>(parts + vector * LANES);
        store(to, lane_parts == parts[vector * LANES] + pass ? load(to) + product : load(to));
      };
      const float* const vectors[2] = {low_rank + first_part * weights.max_rank,
                                       low_rank + second_part * weights.max_rank};
      expand_panel<Dtype, Height>(b, tile.rank, vectors, stride, add);
    }
  }
}

// Calls body(dtype, height) with an instance of the adapters' type, and a tile's height as a constant.
INLINE void dispatch_tile(const LoraWeights& weights, const Tile& tile, auto body) {
  dispatch_dtype(weights.format, [&](auto dtype) {
    dispatch_constant<MAX_HEIGHT>(tile.height, [&](auto height) { body(dtype, height); });
  });
}

}  // namespace lora
}  // namespace

// `sums` has whole panels, and is overwritten. Of `weight` only the sizes and what the epilogue needs are read.
void lora_epilogue(Worker& worker, const Tensor& x, const RMSNorm& norm, const Weight& weight,
                   const LoraWeights& weights, const std::int32_t* lora_indices, const Tensor& sums,
                   const RowCount& token_count, bool accumulate, const Tensor& out) {
  const Size num_tokens = checked_count(worker, token_count);
  const Size num_input_panels = ceil_div(weight.in_features, PANEL_WIDTH);
  const Size num_panels = sums.width / PANEL_WIDTH;
  const Size low_rank_width = weights.num_parts * weights.max_rank;
  const lora::Schedule schedule = lora::sort_by_adapter(worker, weights, lora_indices, num_tokens, weight.in_features);

  Gemm row{.weight = weight, .activations = nullptr, .num_rows = 1, .out = out, .accumulate = accumulate};
  const auto finish = [&](Size token, Range panels) {
    row.out = slice_from(out, token);
    const PanelGroup group{.first = panels.begin, .stride = 1, .count = panels.end - panels.begin};
    epilogue(row, group, at(sums, token) + panels.begin * PANEL_WIDTH);
  };

  if (schedule.num_adapted > 0) {
    auto* low_rank = static_cast<float*>(worker.shared_scratch(schedule.num_adapted * low_rank_width * sizeof(float)));
    parallel_for_2d(worker, schedule.num_tiles, low_rank_width / lora::RANK_BLOCK, 1, [&](Size i, Range blocks) {
      const lora::Tile& tile = schedule.tiles[i];
      for (Size t = 0; t < tile.height; ++t) {
        float* input = schedule.inputs + t * num_input_panels * PANEL_WIDTH;
        lora::normalize_input(at(x, schedule.order[tile.first + t]), norm, weight.in_features, input);
      }
      float* vectors = low_rank + tile.first * low_rank_width;
      lora::dispatch_tile(weights, tile, [&]<class Dtype>(Dtype, auto height) {
        lora::shrink<Dtype, height.value>(weights, tile.index, schedule.inputs, num_input_panels, blocks, vectors);
      });
    });
    worker.barrier();

    parallel_for_2d(worker, schedule.num_tiles, num_panels, 1, [&](Size i, Range panels) {
      const lora::Tile& tile = schedule.tiles[i];
      const std::int32_t* tokens = schedule.order + tile.first;
      float* token_sums[lora::MAX_HEIGHT];
      for (Size t = 0; t < tile.height; ++t) token_sums[t] = at(sums, tokens[t]);

      const float* vectors = low_rank + tile.first * low_rank_width;
      lora::dispatch_tile(weights, tile, [&]<class Dtype>(Dtype, auto height) {
        lora::expand<Dtype, height.value>(weights, tile, vectors, num_panels, panels, token_sums);
      });
      for (Size t = 0; t < tile.height; ++t) finish(tokens[t], panels);
    });
  }

  const std::int32_t* others = schedule.order + schedule.num_adapted;
  parallel_for_2d(worker, num_tokens - schedule.num_adapted, num_panels, 1,
                  [&](Size i, Range panels) { finish(others[i], panels); });
}

}  // namespace longstride::ISA
