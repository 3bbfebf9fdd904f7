// Adds each token's LoRA adapter (Hu et al., 2021) to a GEMM's sums, and then runs that GEMM's epilogue.
//
// The threads first share out the shrink, low_rank = scale * A x. After a barrier they share out the expand, B
// low_rank. Tokens are taken in the order of their adapters, so one adapter's matrices come from memory once. Each
// token is computed alone, so its bits depend on no other.
//
// Both matrices are rows of PANEL_WIDTH elements, in the order of `panel_index`, and are read from start to end:
//
//   A  [max_loras][parts][max_rank / RANK_BLOCK][panels of inputs][RANK_BLOCK]
//   B  [max_loras], then [panels of outputs][the adapter's highest rank in this weight, rounded up to RANK_BLOCK]
#include "kernels/common/bump_allocator.h"
#include "kernels/gemm/epilogue.h"

namespace longstride::ISA {
namespace {

constexpr Size RANK_BLOCK = LORA_RANK_BLOCK;
constexpr Size LORA_PREFETCH_BYTES = 4096;

// One thread's view of a step.
struct LoraTokens {
  std::int32_t* order;  // the tokens whose adapters change this weight, by adapter, and then the others
  Size num_adapted;
  Size* ranks;   // of each adapter's B
  float* input;  // one token's normalized input, padded with zeros to whole panels
};

template <class Storage>
INLINE void prefetch_ahead(const Storage* rows, Size num_rows) {
  for (Size offset = 0; offset < num_rows * PANEL_WIDTH * Size(sizeof(Storage)); offset += CACHE_LINE) {
    prefetch_line(rows, LORA_PREFETCH_BYTES + offset);
  }
}

// Sorts the tokens by counting them.
LoraTokens sort_by_adapter(Worker& worker, const LoraWeights& lora, const std::int32_t* lora_indices, Size num_tokens,
                           Size in_features) {
  LoraTokens tokens{};
  Size* starts = nullptr;
  const auto allocate = [&](BumpAllocator allocator) {
    tokens.order = allocator.allocate<std::int32_t>(num_tokens);
    tokens.ranks = allocator.allocate<Size>(lora.max_loras);
    tokens.input = allocator.allocate<float>(round_up(in_features, PANEL_WIDTH));
    starts = allocator.allocate<Size>(lora.max_loras + 2);
    return allocator.num_bytes;
  };
  allocate({.buffer = worker.thread_scratch(allocate({}))});

  for (Size index = 0; index < lora.max_loras; ++index) {
    Size rank = 0;
    for (Size part = 0; part < lora.num_parts; ++part)
      rank = max(rank, Size(lora.ranks[index * lora.num_parts + part]));
    tokens.ranks[index] = min(round_up(rank, RANK_BLOCK), lora.max_rank);
  }

  const auto group_of = [&](Size token) {
    const Size index = lora_indices[token];
    if (index >= lora.max_loras) worker.fail("a LoRA index is outside the adapters");
    const bool is_adapted = index >= 0 && index < lora.max_loras && tokens.ranks[index] > 0;
    return is_adapted ? index : lora.max_loras;
  };
  for (Size group = 0; group < lora.max_loras + 2; ++group) starts[group] = 0;
  for (Size token = 0; token < num_tokens; ++token) ++starts[group_of(token) + 1];
  for (Size group = 0; group < lora.max_loras; ++group) starts[group + 1] += starts[group];

  tokens.num_adapted = starts[lora.max_loras];
  for (Size token = 0; token < num_tokens; ++token) tokens.order[starts[group_of(token)]++] = token;
  return tokens;
}

void normalize_lora_input(const float* x, const RMSNorm& norm, Size in_features, float* input) {
  const float inv_rms = norm.weight ? inverse_rms(x, in_features, norm.eps) : 1;
  for (Size k = 0; k < round_up(in_features, PANEL_WIDTH); k += LANES) {
    const VecF values = load_partial(x + k, in_features - k);
    store(input + k, norm.weight ? values * inv_rms * load_partial(norm.weight + k, in_features - k) : values);
  }
}

// Writes RANK_BLOCK elements of a token's low-rank vector.
template <class Dtype>
INLINE void shrink_block(const typename Dtype::Storage* a, const float* input, Size num_panels, float scale,
                         float* low_rank) {
  VecF sums[RANK_BLOCK] = {};
  for (Size panel = 0; panel < num_panels; ++panel) {
    const VecF first = load(input + panel * PANEL_WIDTH);
    const VecF second = load(input + panel * PANEL_WIDTH + LANES);
    prefetch_ahead(a, RANK_BLOCK);
    UNROLL
    for (Size r = 0; r < RANK_BLOCK; ++r) {
      sums[r] = fma(Dtype::load_panel(a, 0), first, sums[r]);
      sums[r] = fma(Dtype::load_panel(a, 1), second, sums[r]);
      a += PANEL_WIDTH;
    }
  }
  UNROLL
  for (Size r = 0; r < RANK_BLOCK; ++r) low_rank[r] = reduce_sum(sums[r]) * scale;
}

// Writes some blocks of a token's [parts][max_rank] low-rank vectors. Ranks that a part lacks get zeros.
template <class Dtype>
void shrink(const LoraWeights& lora, Size index, const float* input, Size in_features, Range blocks, float* low_rank) {
  const Size num_panels = ceil_div(in_features, PANEL_WIDTH);
  const Size blocks_per_part = lora.max_rank / RANK_BLOCK;
  const auto* a = reinterpret_cast<const typename Dtype::Storage*>(lora.a);

  for (Size block = blocks.begin; block < blocks.end; ++block) {
    const Size matrix = index * lora.num_parts + block / blocks_per_part;
    const Size block_in_part = block % blocks_per_part;
    float* out = low_rank + block * RANK_BLOCK;
    if (block_in_part * RANK_BLOCK >= lora.ranks[matrix]) {
      zero_floats(out, RANK_BLOCK);
      continue;
    }
    const Size first_row = (matrix * blocks_per_part + block_in_part) * num_panels * RANK_BLOCK;
    shrink_block<Dtype>(a + first_row * PANEL_WIDTH, input, num_panels, lora.scales[matrix], out);
  }
}

struct PanelDelta {
  VecF first, second;
};

// Multiplies a panel of B. Each of its two vectors has its own low-rank vector, since they may be a gate and an up.
template <class Dtype>
INLINE PanelDelta expand_panel(const typename Dtype::Storage* b, Size rank, const float* first, const float* second) {
  PanelDelta sums[2] = {};  // of the even and the odd ranks
  for (Size block = 0; block < rank; block += RANK_BLOCK) {
    prefetch_ahead(b, RANK_BLOCK);
    UNROLL
    for (Size r = 0; r < RANK_BLOCK; ++r) {
      sums[r % 2].first = fma(Dtype::load_panel(b, 0), splat(first[block + r]), sums[r % 2].first);
      sums[r % 2].second = fma(Dtype::load_panel(b, 1), splat(second[block + r]), sums[r % 2].second);
      b += PANEL_WIDTH;
    }
  }
  return {sums[0].first + sums[1].first, sums[0].second + sums[1].second};
}

// The same for a panel in which a part ends inside a vector.
template <class Dtype>
NOINLINE PanelDelta expand_mixed_panel(const typename Dtype::Storage* b, Size rank, const LoraWeights& lora,
                                       const std::int32_t* column_parts, const float* low_rank) {
  PanelDelta delta{};
  for (std::int32_t part = 0; part < lora.num_parts; ++part) {
    const float* vector = low_rank + part * lora.max_rank;
    const PanelDelta of_part = expand_panel<Dtype>(b, rank, vector, vector);
    delta.first = load<VecI>(column_parts) == part ? of_part.first : delta.first;
    delta.second = load<VecI>(column_parts + LANES) == part ? of_part.second : delta.second;
  }
  return delta;
}

// Adds an adapter's term to some panels of one token's sums.
template <class Dtype>
void expand(const LoraWeights& lora, Size index, Size rank, const float* low_rank, Size num_panels, Range panels,
            float* sums) {
  const auto* all_b = reinterpret_cast<const typename Dtype::Storage*>(lora.b);
  const std::int32_t* part_ranks = lora.ranks + index * lora.num_parts;

  for (Size panel = panels.begin; panel < panels.end; ++panel) {
    const auto* b = all_b + (index * num_panels * lora.max_rank + panel * rank) * PANEL_WIDTH;
    const std::int32_t* parts = lora.column_parts + panel * PANEL_WIDTH;
    const Size first_part = parts[0];
    const Size second_part = parts[LANES];
    const bool is_mixed = parts[LANES - 1] != first_part || parts[PANEL_WIDTH - 1] != second_part;
    if (!is_mixed && part_ranks[first_part] == 0 && part_ranks[second_part] == 0) continue;

    const PanelDelta delta = is_mixed ? expand_mixed_panel<Dtype>(b, rank, lora, parts, low_rank)
                                      : expand_panel<Dtype>(b, rank, low_rank + first_part * lora.max_rank,
                                                            low_rank + second_part * lora.max_rank);
    float* panel_sums = sums + panel * PANEL_WIDTH;
    store(panel_sums, load(panel_sums) + delta.first);
    store(panel_sums + LANES, load(panel_sums + LANES) + delta.second);
  }
}

}  // namespace

// `sums` has whole panels, and is overwritten. Of `weight` only the sizes and what the epilogue needs are read.
void lora_epilogue(Worker& worker, const Tensor& x, const RMSNorm& norm, const Weight& weight, const LoraWeights& lora,
                   const std::int32_t* lora_indices, const Tensor& sums, const RowCount& token_count, bool accumulate,
                   const Tensor& out) {
  const Size num_tokens = checked_count(worker, token_count);
  const Size in_features = weight.in_features;
  const Size num_panels = sums.width / PANEL_WIDTH;
  const Size low_rank_width = lora.num_parts * lora.max_rank;
  const LoraTokens tokens = sort_by_adapter(worker, lora, lora_indices, num_tokens, in_features);

  const auto finish = [&](Size token, Range panels) {
    const Gemm row{.weight = weight,
                   .activations = nullptr,
                   .num_rows = 1,
                   .out = slice_from(out, token),
                   .accumulate = accumulate};
    const PanelGroup group{.first = panels.begin, .stride = 1, .count = panels.end - panels.begin};
    epilogue(row, group, at(sums, token) + panels.begin * PANEL_WIDTH);
  };

  if (tokens.num_adapted > 0) {
    auto* low_rank = static_cast<float*>(worker.shared_scratch(tokens.num_adapted * low_rank_width * sizeof(float)));
    dispatch_dtype(lora.format, [&]<class Dtype>(Dtype) {
      parallel_for_2d(worker, tokens.num_adapted, low_rank_width / RANK_BLOCK, 1, [&](Size i, Range blocks) {
        const Size token = tokens.order[i];
        normalize_lora_input(at(x, token), norm, in_features, tokens.input);
        shrink<Dtype>(lora, lora_indices[token], tokens.input, in_features, blocks, low_rank + i * low_rank_width);
      });
      worker.barrier();

      parallel_for_2d(worker, tokens.num_adapted, num_panels, 1, [&](Size i, Range panels) {
        const Size token = tokens.order[i];
        const Size index = lora_indices[token];
        const float* vectors = low_rank + i * low_rank_width;
        expand<Dtype>(lora, index, tokens.ranks[index], vectors, num_panels, panels, at(sums, token));
        finish(token, panels);
      });
    });
  }

  const std::int32_t* others = tokens.order + tokens.num_adapted;
  parallel_for_2d(worker, num_tokens - tokens.num_adapted, num_panels, 1,
                  [&](Size i, Range panels) { finish(others[i], panels); });
}

}  // namespace longstride::ISA
