// Adds each token's LoRA adapter (Hu et al., 2021) to a GEMM's sums, with no barrier or pass over the sums of its own.
//
// Each row block's tokens are sorted by adapter, and cut into *tiles* of a few that share one. The threads share out
// the shrink, low_rank = scale * A x, while they pack the GEMM's activations. The expand, B low_rank, is the first step
// of each panel's epilogue. A token's sums have the same order in a tile of any height, so its bits depend on no other
// token.
//
// Both matrices are rows of PANEL_WIDTH elements, in the order of `panel_index`, and are read from start to end:
//
//   A  [max_loras][parts][max_rank / RANK_BLOCK][panels of inputs][RANK_BLOCK]
//   B  [max_loras], then [panels of outputs][the adapter's highest rank in this weight, rounded up to RANK_BLOCK]
#include "kernels/lora/lora.h"

#include "kernels/common/bump_allocator.h"
#include "kernels/common/microkernel.h"
#include "kernels/gemm/gemm.h"

namespace longstride::ISA {
namespace {
namespace lora {

constexpr Size RANK_BLOCK = LORA_RANK_BLOCK;
constexpr int MAX_HEIGHT = LANES == 16 ? 4 : 2;  // each token of a tile has four accumulators
constexpr Size SHRINK_PREFETCH_DISTANCE = 4096;  // in bytes

Size highest_rank(const LoraWeights& weights, Size index) {
  Size rank = 0;
  for (Size part = 0; part < weights.num_parts; ++part) {
    rank = max(rank, Size(weights.ranks[index * weights.num_parts + part]));
  }
  return min(round_up(rank, RANK_BLOCK), weights.max_rank);
}

// Appends the tiles of one row block. It sorts by counting, in `starts`. `ranks` has each adapter's `highest_rank`.
void add_tiles(LoraSchedule& schedule, const std::int32_t* indices, Range tokens, const Size* ranks, Size* starts) {
  const Size max_loras = schedule.weights.max_loras;
  const auto for_each_adapted = [&](auto body) {
    for (Size token = tokens.begin; token < tokens.end; ++token) {
      const Size index = indices[token];
      if (index >= 0 && index < max_loras && ranks[index] > 0) body(token, index);
    }
  };

  for (Size index = 0; index < max_loras; ++index) starts[index] = 0;
  for_each_adapted([&](Size /*token*/, Size index) { ++starts[index]; });

  for (Size index = 0; index < max_loras; ++index) {
    const Size end = schedule.num_adapted + starts[index];
    starts[index] = schedule.num_adapted;
    schedule.num_adapted = end;
    for (Size first = starts[index]; first < end; first += MAX_HEIGHT) {
      const Size height = min(Size(MAX_HEIGHT), end - first);
      schedule.tiles[schedule.num_tiles++] = {.first = first, .height = height, .index = index, .rank = ranks[index]};
    }
  }
  for_each_adapted([&](Size token, Size index) { schedule.order[starts[index]++] = token; });
}

void normalize_input(const float* x, const RMSNorm& norm, Size in_features, float* input) {
  const float inv_rms = norm.weight ? inverse_rms(x, in_features, norm.eps) : 1;
  for (Size k = 0; k < round_up(in_features, PANEL_WIDTH); k += LANES) {
    const VecF values = load_partial(x + k, in_features - k);
    store(input + k, norm.weight ? values * inv_rms * load_partial(norm.weight + k, in_features - k) : values);
  }
}

template <class Storage>
INLINE void prefetch_block(const Storage* rows, Size distance) {
  UNROLL
  for (Size offset = 0; offset < RANK_BLOCK * PANEL_WIDTH * Size(sizeof(Storage)); offset += CACHE_LINE) {
    prefetch_line(rows, distance + offset);
  }
}

// Writes RANK_BLOCK elements of each token's low-rank vector, which lie `stride` apart.
template <class Dtype, int Height>
INLINE void shrink_block(const typename Dtype::Storage* a, const float* inputs, Size num_panels, float scale,
                         float* low_rank, Size stride) {
  VecF sums[Height][RANK_BLOCK] = {};
  for (Size panel = 0; panel < num_panels; ++panel) {
    prefetch_block(a, SHRINK_PREFETCH_DISTANCE);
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
// Those have their own low-rank vectors, since they may be a gate and its up projection. It prefetches the next panel.
template <class Dtype, int Height>
INLINE void expand_panel(const typename Dtype::Storage* b, Size rank, const float* const (&low_rank)[2], Size stride,
                         auto add) {
  VecF sums[Height][2][2] = {};  // by token, vector, and whether the rank is odd
  for (Size block = 0; block < rank; block += RANK_BLOCK) {
    prefetch_block(b, rank * PANEL_WIDTH * sizeof *b);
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

// Adds the adapters' terms to those lanes of a panel's two vectors that belong to their `pass`th parts.
template <class Dtype>
NOINLINE void expand(const LoraSchedule& schedule, Range tiles, Size panel, std::int32_t pass, float* sums) {
  const LoraWeights& weights = schedule.weights;
  const Size stride = weights.num_parts * weights.max_rank;
  const auto* all_b = reinterpret_cast<const typename Dtype::Storage*>(weights.b);
  const std::int32_t* parts = weights.column_parts + panel * PANEL_WIDTH;
  const Size first_part = min(Size(parts[0] + pass), weights.num_parts - 1);
  const Size second_part = min(Size(parts[LANES] + pass), weights.num_parts - 1);
  const VecI is_in_pass[] = {load<VecI>(parts) == parts[0] + pass, load<VecI>(parts + LANES) == parts[LANES] + pass};

  for (Size i = tiles.begin; i < tiles.end; ++i) {
    const LoraTile& tile = schedule.tiles[i];
    const std::int32_t* part_ranks = weights.ranks + tile.index * weights.num_parts;
    if (part_ranks[first_part] == 0 && part_ranks[second_part] == 0) continue;

    const auto* b = all_b + (tile.index * schedule.num_panels * weights.max_rank + panel * tile.rank) * PANEL_WIDTH;
    const float* low_rank = schedule.low_rank + tile.first * stride;
    const float* const vectors[2] = {low_rank + first_part * weights.max_rank,
                                     low_rank + second_part * weights.max_rank};
    const auto add = [&](int t, int vector, VecF product) INLINE_LAMBDA {
      const Size row = std::uint32_t(schedule.order[tile.first + t]) % BLOCK_M;
      float* to = sums + row * PANEL_WIDTH + vector * LANES;
      store(to, is_in_pass[vector] ? load(to) + product : load(to));
    };
    dispatch_constant<MAX_HEIGHT>(tile.height, [&](auto height) INLINE_LAMBDA {
      expand_panel<Dtype, height.value>(b, tile.rank, vectors, stride, add);
    });
  }
}

}  // namespace lora
}  // namespace

LoraSchedule sort_by_adapter(Worker& worker, const LoraWeights& weights, const std::int32_t* indices, Size num_tokens,
                             Size in_features, Size num_panels) {
  const Size num_row_blocks = ceil_div(num_tokens, BLOCK_M);
  LoraSchedule schedule{.weights = weights, .num_panels = num_panels};
  Size* ranks = nullptr;
  Size* starts = nullptr;
  const auto allocate = [&](BumpAllocator allocator) {
    schedule.order = allocator.allocate<std::int32_t>(num_tokens);
    schedule.tiles = allocator.allocate<LoraTile>(num_tokens);
    schedule.first_tiles = allocator.allocate<Size>(num_row_blocks + 1);
    schedule.inputs = allocator.allocate<float>(lora::MAX_HEIGHT * round_up(in_features, PANEL_WIDTH));
    ranks = allocator.allocate<Size>(weights.max_loras);
    starts = allocator.allocate<Size>(weights.max_loras);
    return allocator.num_bytes;
  };
  allocate({.buffer = worker.thread_scratch(allocate({}))});

  for (Size token = 0; token < num_tokens; ++token) {
    if (indices[token] >= weights.max_loras) worker.fail("a LoRA index is outside the adapters");
  }
  for (Size index = 0; index < weights.max_loras; ++index) ranks[index] = lora::highest_rank(weights, index);

  schedule.first_tiles[0] = 0;
  for (Size block = 0; block < num_row_blocks; ++block) {
    lora::add_tiles(schedule, indices, {block * BLOCK_M, min((block + 1) * BLOCK_M, num_tokens)}, ranks, starts);
    schedule.first_tiles[block + 1] = schedule.num_tiles;
  }
  return schedule;
}

void lora_shrink(Worker& worker, const LoraSchedule& schedule, const Tensor& x, const RMSNorm& norm) {
  const LoraWeights& weights = schedule.weights;
  const Size num_panels = ceil_div(x.width, PANEL_WIDTH);
  const Size low_rank_width = weights.num_parts * weights.max_rank;

  parallel_for_2d(worker, schedule.num_tiles, low_rank_width / lora::RANK_BLOCK, 1, [&](Size i, Range blocks) {
    const LoraTile& tile = schedule.tiles[i];
    for (Size t = 0; t < tile.height; ++t) {
      float* input = schedule.inputs + t * num_panels * PANEL_WIDTH;
      lora::normalize_input(at(x, schedule.order[tile.first + t]), norm, x.width, input);
    }

    float* low_rank = schedule.low_rank + tile.first * low_rank_width;
    dispatch_dtype(weights.format, [&]<class Dtype>(Dtype) {
      dispatch_constant<lora::MAX_HEIGHT>(tile.height, [&](auto height) {
        lora::shrink<Dtype, height.value>(weights, tile.index, schedule.inputs, num_panels, blocks, low_rank);
      });
    });
  });
}

void lora_expand(const LoraSchedule& schedule, Size row_block, Size panel, float* sums) {
  const Range tiles{schedule.first_tiles[row_block], schedule.first_tiles[row_block + 1]};
  const std::int32_t* parts = schedule.weights.column_parts + panel * PANEL_WIDTH;

  for (Size i = 0; i < PANEL_WIDTH; i += FLOATS_PER_CACHE_LINE) __builtin_prefetch(parts + PANEL_WIDTH + i);

  // There is one pass, unless a part ends inside a vector.
  const Size num_passes = 1 + max(Size(parts[LANES - 1] - parts[0]), Size(parts[PANEL_WIDTH - 1] - parts[LANES]));
  dispatch_dtype(schedule.weights.format, [&]<class Dtype>(Dtype) {
    for (std::int32_t pass = 0; pass < num_passes; ++pass) lora::expand<Dtype>(schedule, tiles, panel, pass, sums);
  });
}

}  // namespace longstride::ISA
