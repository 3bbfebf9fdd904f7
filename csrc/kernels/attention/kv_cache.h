// The layout of the paged KV cache. Keys and values are both stored as the panels that the microkernel multiplies by:
//
//   keys     [page][head][KV_PAGE_SIZE / PANEL_WIDTH][head_dim][PANEL_WIDTH tokens]
//   values   [page][head][head_dim / PANEL_WIDTH, rounded up][KV_PAGE_SIZE][PANEL_WIDTH dimensions]
//
// Under decode context parallelism (DCP), the token at position p is on rank p % dcp_size, at index p / dcp_size.
#pragma once

#include "kernels/common/dtypes.h"
#include "kernels/common/kernel.h"

namespace longstride::ISA {

static_assert(KV_PAGE_SIZE % PANEL_WIDTH == 0);

INLINE bool is_local_position(const Sequences& sequences, Size position) {
  return position % sequences.dcp_size == sequences.dcp_rank;
}

// Returns how many of the positions before `end` this rank holds.
INLINE Size num_local_positions(const Sequences& sequences, Size end) {
  return ceil_div(end - sequences.dcp_rank, sequences.dcp_size);
}

// Returns a slot's row of the page table that numbers this cache's pages.
INLINE const std::int32_t* cache_pages(const KVCache& cache, const Sequences& sequences, Size slot) {
  return cache.page_table ? cache.page_table + slot * sequences.pages_per_slot : slot_pages(sequences, slot);
}

INLINE void dispatch_cache_dtype(const KVCache& cache, auto body) {
  if (cache.format == Format::FP8) return body(Float8{});
  dispatch_dtype(cache.format, body);
}

template <class Dtype>
inline auto* page_keys(const KVCache& cache, Size page, Size head, Size head_dim) {
  auto* keys = reinterpret_cast<typename Dtype::Storage*>(cache.keys);
  return keys + (page * cache.num_kv_heads + head) * KV_PAGE_SIZE * head_dim;
}

template <class Dtype>
inline auto* page_values(const KVCache& cache, Size page, Size head, Size head_dim) {
  auto* values = reinterpret_cast<typename Dtype::Storage*>(cache.values);
  return values + (page * cache.num_kv_heads + head) * KV_PAGE_SIZE * round_up(head_dim, PANEL_WIDTH);
}

}  // namespace longstride::ISA
