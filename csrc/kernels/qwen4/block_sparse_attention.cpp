// Grouped-query attention over chosen blocks of the paged KV cache, as in Qwen Sparse Attention (QSA).
//
// A task is one KV head of one token. It lists the token's keys, and takes them a tile of PANEL_WIDTH at a time:
//
// 1. Each tile's keys are gathered into a float32 panel, which all the query heads of the group multiply.
// 2. Each head's scores become probabilities.
// 3. Each tile's values are added to the heads' outputs.
//
// With decode context parallelism (DCP) it takes this rank's keys, and also writes their log-sum-exp (LSE).
#include "kernels/attention/kv_cache.h"
#include "kernels/common/bump_allocator.h"
#include "kernels/deepseek_v4/caches.h"

namespace longstride::ISA {
namespace {

constexpr Size HEADS_PER_TILE = 4;  // whose sums stay in registers

struct BlockSparseScratch {
  std::int32_t* cache_indices;  // [keys]: page * KV_PAGE_SIZE + offset
  float* key_panel;             // [head_dim][PANEL_WIDTH]
  float* scores;                // [padded heads][score_stride]
  float* sums;                  // [padded heads][sum_stride]
  Size score_stride, sum_stride, num_bytes;

  BlockSparseScratch(void* buffer, Size max_keys, Size group_size, Size head_dim) {
    const Size padded_heads = round_up(group_size, HEADS_PER_TILE);
    score_stride = round_up(max_keys, PANEL_WIDTH);
    sum_stride = round_up(head_dim, PANEL_WIDTH);

    BumpAllocator allocator{buffer};
    cache_indices = allocator.allocate<std::int32_t>(max_keys);
    key_panel = allocator.allocate<float>(head_dim * PANEL_WIDTH);
    scores = allocator.allocate<float>(padded_heads * score_stride);
    sums = allocator.allocate<float>(padded_heads * sum_stride);
    num_bytes = allocator.num_bytes;
  }
};

// Loads vector 0 or 1 of a row of a panel. FP8 is still to be multiplied by WIDEN_SCALE.
template <class Dtype>
INLINE VecF load_panel_row(const typename Dtype::Storage* row, int vector) {
  if constexpr (std::is_same_v<Dtype, Float8>) {
    return Dtype::widen(row + vector * LANES);
  } else {
    return Dtype::load_panel(row, vector);
  }
}

// Lists this rank's tokens of the chosen blocks, and then those after the last whole block. Returns their number.
Size list_keys(Worker& worker, const KVCache& cache, const IndexMatrix& blocks, Size block_size, const Layout& layout,
               Size token, std::int32_t* cache_indices) {
  const Sequences& sequences = layout.sequences;
  const std::int32_t* pages = slot_pages(sequences, slot_of_token(layout, token));
  const Size end = layout.positions[token] + 1;
  Size num_keys = 0;
  const auto add_keys = [&](Size first, Size last) {
    const bool is_seen = first >= 0 && last <= end;
    const Size local_end = num_local_positions(sequences, last);
    for (Size position = num_local_positions(sequences, first); position < local_end; ++position) {
      const Size page = is_seen ? pages[position / KV_PAGE_SIZE] : -1;
      if (page < 0 || page >= cache.num_pages) return worker.fail("a block is outside those that its token sees");
      cache_indices[num_keys++] = page * KV_PAGE_SIZE + position % KV_PAGE_SIZE;
    }
  };

  const Size num_blocks = count_valid_indices(blocks, token);
  for (Size i = 0; i < num_blocks; ++i) {
    const Size first = at(blocks, token)[i] * block_size;
    add_keys(first, first + block_size);
  }
  add_keys(end - end % block_size, end);
  return num_keys;
}

template <class Dtype>
struct BlockSparseTask {
  using Storage = typename Dtype::Storage;

  const KVCache& cache;
  const BlockSparseScratch& scratch;
  const Size kv_head, group_size, head_dim, num_keys;

  // Returns the panel in the cache that holds a key.
  INLINE const Storage* key_panel_of(Size cache_index) const {
    const Size panel_start = cache_index % KV_PAGE_SIZE / PANEL_WIDTH * PANEL_WIDTH;
    return page_keys<Dtype>(cache, cache_index / KV_PAGE_SIZE, kv_head, head_dim) + panel_start * head_dim;
  }

  // The last key fills the columns that are left.
  void gather_keys(Size first_key) const {
    const Storage* columns[PANEL_WIDTH];
    bool is_one_panel = true;
    for (Size i = 0; i < PANEL_WIDTH; ++i) {
      const Size cache_index = scratch.cache_indices[min(first_key + i, num_keys - 1)];
      columns[i] = key_panel_of(cache_index) + Dtype::panel_index(cache_index % PANEL_WIDTH);
      is_one_panel &= cache_index % PANEL_WIDTH == i && cache_index == scratch.cache_indices[first_key] + i;
    }

    for (Size d = 0; d < head_dim; ++d) {
      Storage gathered[PANEL_WIDTH];
      const Storage* row = columns[0] + d * PANEL_WIDTH;
      if (!is_one_panel) {
        for (Size i = 0; i < PANEL_WIDTH; ++i) gathered[Dtype::panel_index(i)] = columns[i][d * PANEL_WIDTH];
        row = gathered;
      }
      for (int v = 0; v < 2; ++v) store(scratch.key_panel + d * PANEL_WIDTH + v * LANES, load_panel_row<Dtype>(row, v));
    }
  }

  // The last head stands in for those that pad the group.
  void score_keys(const Tensor& q, Size token, Size first_key, float scale) const {
    for (Size first_head = 0; first_head < group_size; first_head += HEADS_PER_TILE) {
      const float* queries[HEADS_PER_TILE];
      for (Size h = 0; h < HEADS_PER_TILE; ++h) {
        queries[h] = at(q, token, kv_head * group_size + min(first_head + h, group_size - 1));
      }

      VecF sums[HEADS_PER_TILE][2] = {};
      for (Size d = 0; d < head_dim; ++d) {
        UNROLL
        for (Size h = 0; h < HEADS_PER_TILE; ++h) {
          const VecF query = splat(queries[h][d]);
          sums[h][0] = fma(query, load(scratch.key_panel + d * PANEL_WIDTH), sums[h][0]);
          sums[h][1] = fma(query, load(scratch.key_panel + d * PANEL_WIDTH + LANES), sums[h][1]);
        }
      }

      UNROLL
      for (Size h = 0; h < HEADS_PER_TILE; ++h) {
        float* scores = scratch.scores + (first_head + h) * scratch.score_stride + first_key;
        store(scores, sums[h][0] * scale);
        store(scores + LANES, sums[h][1] * scale);
      }
    }
  }

  // Returns the LSE.
  float softmax(float* scores) const {
    const Size width = round_up(num_keys, LANES);
    for (Size i = num_keys; i < width; ++i) scores[i] = -INF;
    VecF maxima = splat(-INF);
    for (Size i = 0; i < width; i += LANES) maxima = max(load(scores + i), maxima);
    const float max_score = reduce_max(maxima);

    VecF totals{};
    for (Size i = 0; i < width; i += LANES) {
      const VecF weights = exp(load(scores + i) - max_score);
      store(scores + i, weights);
      totals += weights;
    }
    const float total = reduce_sum(totals);
    for (Size i = 0; i < width; i += LANES) store(scores + i, load(scores + i) / total);
    return max_score + __builtin_logf(total);
  }

  void add_values(Size first_key) const {
    const Size count = min(PANEL_WIDTH, num_keys - first_key);
    const Storage* rows[PANEL_WIDTH];  // in the first panel of their pages
    for (Size i = 0; i < count; ++i) {
      const Size cache_index = scratch.cache_indices[first_key + i];
      const Storage* page = page_values<Dtype>(cache, cache_index / KV_PAGE_SIZE, kv_head, head_dim);
      rows[i] = page + cache_index % KV_PAGE_SIZE * PANEL_WIDTH;
    }

    for (Size d = 0; d < head_dim; d += PANEL_WIDTH) {
      for (Size first_head = 0; first_head < group_size; first_head += HEADS_PER_TILE) {
        const float* probs = scratch.scores + first_head * scratch.score_stride + first_key;
        VecF sums[HEADS_PER_TILE][2] = {};
        for (Size i = 0; i < count; ++i) {
          const VecF low = load_panel_row<Dtype>(rows[i] + d * KV_PAGE_SIZE, 0);
          const VecF high = load_panel_row<Dtype>(rows[i] + d * KV_PAGE_SIZE, 1);
          UNROLL
          for (Size h = 0; h < HEADS_PER_TILE; ++h) {
            const VecF prob = splat(probs[h * scratch.score_stride + i]);
            sums[h][0] = fma(prob, low, sums[h][0]);
            sums[h][1] = fma(prob, high, sums[h][1]);
          }
        }

        UNROLL
        for (Size h = 0; h < HEADS_PER_TILE; ++h) {
          float* to = scratch.sums + (first_head + h) * scratch.sum_stride + d;
          store(to, load(to) + sums[h][0]);
          store(to + LANES, load(to + LANES) + sums[h][1]);
        }
      }
    }
  }

  void attend(const Tensor& q, const Tensor& gate, float scale, Size token, const Tensor& out,
              const Tensor& lse) const {
    for (Size first_key = 0; first_key < num_keys; first_key += PANEL_WIDTH) {
      gather_keys(first_key);
      score_keys(q, token, first_key, scale * cache.k_scale * WIDEN_SCALE<Dtype>);
    }
    for (Size h = 0; h < group_size; ++h) {
      const float head_lse = num_keys > 0 ? softmax(scratch.scores + h * scratch.score_stride) : -INF;
      if (lse.data) at(lse, token)[kv_head * group_size + h] = head_lse;
    }

    zero_floats(scratch.sums, round_up(group_size, HEADS_PER_TILE) * scratch.sum_stride);
    for (Size first_key = 0; first_key < num_keys; first_key += PANEL_WIDTH) add_values(first_key);

    for (Size h = 0; h < group_size; ++h) {
      const Size head = kv_head * group_size + h;
      for (Size d = 0; d < head_dim; d += LANES) {
        const VecF sum = load(scratch.sums + h * scratch.sum_stride + d) * (cache.v_scale * WIDEN_SCALE<Dtype>);
        store(at(out, token, head) + d, gate.data ? sum * sigmoid(load(at(gate, token, head) + d)) : sum);
      }
    }
  }
};

}  // namespace

void block_sparse_attention(Worker& worker, const Tensor& q, const Tensor& gate, const KVCache& cache, float scale,
                            const IndexMatrix& blocks, Size block_size, const Layout& layout, const Tensor& out,
                            const Tensor& lse) {
  const Size group_size = q.num_heads / cache.num_kv_heads;
  const Size max_keys = (blocks.width + 1) * block_size;
  const Size num_bytes = BlockSparseScratch(nullptr, max_keys, group_size, q.width).num_bytes;
  const BlockSparseScratch scratch(worker.thread_scratch(num_bytes), max_keys, group_size, q.width);

  parallel_for_dynamic(worker, *layout.num_tokens * cache.num_kv_heads, [&](Size task) {
    const Size token = task / cache.num_kv_heads;
    const Size kv_head = task % cache.num_kv_heads;
    const Size num_keys = list_keys(worker, cache, blocks, block_size, layout, token, scratch.cache_indices);
    dispatch_cache_dtype(cache, [&]<class Dtype>(Dtype) {
      const BlockSparseTask<Dtype> attention{cache, scratch, kv_head, group_size, q.width, num_keys};
      attention.attend(q, gate, scale, token, out, lse);
    });
  });
}

}  // namespace longstride::ISA
