// Cuts a step's attention into blocks of queries, and their keys into partitions.
#pragma once

#include "kernels/attention/kv_cache.h"
#include "kernels/attention/kv_gemm.h"
#include "kernels/common/kernel.h"

namespace longstride::ISA {

// Keys are cut at multiples of this, whatever the batch. A partition has a page for each prefetch stream.
constexpr Size PARTITION_SIZE = NUM_PREFETCH_STREAMS * KV_PAGE_SIZE;

// At most this many queries share a pass over the keys.
constexpr Size MAX_BLOCK_QUERIES = 48;

// Up to this many queries for a KV head, attention is bound by memory bandwidth.
constexpr Size MAX_MEMORY_BOUND_QUERIES = 4;

// Consecutive queries of one row, for each of some KV heads. With G query heads for a KV head, that head's query i is
// the row's token i / G, and head i % G of its group.
//
// A memory-bound block has several KV heads. Those lie side by side in a page, so a core that read only one would also
// fetch the start of its neighbour, in vain.
struct QueryBlock {
  Size row;
  Size first_kv_head, num_kv_heads;
  Size first_query, queries_per_head;
  Size first_partition, num_partitions;
  Size kv_begin;  // the start of the first page that any of the queries sees; earlier ones may have been recycled
  Size kv_end;    // the end of the keys that any of the queries sees

  Size num_queries() const { return num_kv_heads * queries_per_head; }
  bool operator==(const QueryBlock&) const = default;

  // Estimates the cost, for one KV head, of the first `count` partitions. Each one's fixed work counts as a strip.
  Size cost_of_first(Size count) const {
    const Size num_keys = min(count * PARTITION_SIZE, kv_end - first_partition * PARTITION_SIZE);
    return queries_per_head * (num_keys + count * STRIP_WIDTH);
  }
};

struct QueryBlocks {
  const Layout& layout;
  const KVCache& cache;
  const AttentionMask mask;
  const Size num_kv_heads;
  const Size queries_per_kv;

  const std::int32_t* pages_of(Size row) const { return cache_pages(cache, layout.sequences, layout.rows.slot[row]); }

  // Returns the keys that a query of a row sees, as this rank's local tokens. There may be none.
  Range visible_keys(Size row, Size query) const {
    const Size position = layout.rows.position[row] + query / queries_per_kv;
    Range visible{0, mask.causal ? position + 1 : end_position(layout, row)};
    if (mask.sliding_window) {
      visible.begin = max(position + 1 - mask.sliding_window, 0);
      visible.end = min(visible.end, position + mask.sliding_window);
    }
    return {num_local_positions(layout.sequences, visible.begin), num_local_positions(layout.sequences, visible.end)};
  }

  // Here and below, `i` counts a block's queries, KV head by KV head.
  Range visible_keys(const QueryBlock& block, Size i) const {
    return visible_keys(block.row, block.first_query + i % block.queries_per_head);
  }

  Size query_head(const QueryBlock& block, Size i) const {
    const Size query = block.first_query + i % block.queries_per_head;
    const Size kv_head = block.first_kv_head + i / block.queries_per_head;
    return kv_head * queries_per_kv + query % queries_per_kv;
  }

  // Points to the query's place in a tensor that is shaped like q.
  float* locate_query(const Tensor& tensor, const QueryBlock& block, Size i) const {
    const Size query = block.first_query + i % block.queries_per_head;
    const Size token = layout.query_start_loc[block.row] + query / queries_per_kv;
    return at(tensor, token, query_head(block, i));
  }

  bool pages_are_valid() const {
    bool valid = true;
    for (Size row = 0; row < *layout.num_rows; ++row) {
      const std::int32_t* pages = pages_of(row);
      const Size num_pages = ceil_div(num_local_positions(layout.sequences, end_position(layout, row)), KV_PAGE_SIZE);
      const Size first_page = visible_keys(row, 0).begin / KV_PAGE_SIZE;
      for (Size i = first_page; i < num_pages; ++i) valid &= pages[i] >= 0 && pages[i] < cache.num_pages;
    }
    return valid;
  }

  // Calls body(block) for each. A row's last blocks see the most keys and come first, so that threads end together.
  void for_each(auto body) const {
    for (Size row = 0; row < *layout.num_rows; ++row) {
      const Size num_queries = layout.rows.length[row] * queries_per_kv;
      const Size last_block_start = (num_queries - 1) / MAX_BLOCK_QUERIES * MAX_BLOCK_QUERIES;
      for (Size first_query = last_block_start; first_query >= 0; first_query -= MAX_BLOCK_QUERIES) {
        const Size count = min(MAX_BLOCK_QUERIES, num_queries - first_query);
        const Size kv_begin = visible_keys(row, first_query).begin / KV_PAGE_SIZE * KV_PAGE_SIZE;
        const Size first_partition = kv_begin / PARTITION_SIZE;
        const Size kv_end = visible_keys(row, first_query + count - 1).end;
        const Size num_partitions = kv_begin < kv_end ? ceil_div(kv_end, PARTITION_SIZE) - first_partition : 0;
        const Size heads_per_block = count > MAX_MEMORY_BOUND_QUERIES ? 1 : MAX_BLOCK_QUERIES / count;
        for (Size head = 0; head < num_kv_heads; head += heads_per_block) {
          body(QueryBlock{.row = row,
                          .first_kv_head = head,
                          .num_kv_heads = min(heads_per_block, num_kv_heads - head),
                          .first_query = first_query,
                          .queries_per_head = count,
                          .first_partition = first_partition,
                          .num_partitions = num_partitions,
                          .kv_begin = kv_begin,
                          .kv_end = kv_end});
        }
      }
    }
  }
};

}  // namespace longstride::ISA
