// Reads DeepSeek-V4's two caches: the window cache of recent tokens, and the compressed KV, which has one *entry* for
// each group of `ratio` tokens.
#pragma once

#include "kernels/common/dtypes.h"
#include "kernels/common/kernel.h"

namespace longstride::ISA {

// Returns what a token's request had at a position: from `x` if that lies in the token's row, and otherwise from the
// window cache.
INLINE const float* read_window(const Tensor& x, const Tensor& window_cache, const Layout& layout, Size token,
                                Size position) {
  const Size row = layout.token_row[token];
  const Size index_in_row = position - layout.rows.position[row];
  if (index_in_row >= 0) return at(x, layout.query_start_loc[row] + index_in_row);
  const Size capacity = window_cache.num_heads;
  return at(window_cache, layout.rows.slot[row], position % capacity);
}

// How the ranks of decode context parallelism (DCP) share a list of items: in turn, `interleave` items at a time. A
// rank numbers its own items from 0.
struct Shard {
  Size rank, num_ranks, interleave;

  INLINE bool holds(Size item) const { return item / interleave % num_ranks == rank; }
  INLINE Size to_item(Size index) const {
    return (index / interleave * num_ranks + rank) * interleave + index % interleave;
  }
  INLINE Size to_index(Size item) const { return item / (interleave * num_ranks) * interleave + item % interleave; }

  // Returns how many of the items before `end` this rank holds.
  INLINE Size count_before(Size end) const {
    const Size turn = interleave * num_ranks;
    return end / turn * interleave + max(min(end % turn - rank * interleave, interleave), 0);
  }
};

// Returns this rank's part of a cache's entries.
INLINE Shard shard_of(const CompressedKV& cache, const Sequences& sequences) {
  if (cache.num_replicas > 1) return {.rank = 0, .num_ranks = 1, .interleave = 1};
  return {sequences.dcp_rank, sequences.dcp_size, cache.interleave};
}

// The entries of the compressed KV that one token sees and this rank holds.
struct VisibleEntries {
  static constexpr int RECIPROCAL_BITS = 16;

  Worker& worker;
  const CompressedKV& cache;
  const Layout& layout;
  const Size token;

  const Shard shard = shard_of(cache, layout.sequences);
  const Size count_on_all_ranks = cache.data ? (layout.positions[token] + 1) / cache.ratio : 0;
  const Size count = shard.count_before(count_on_all_ranks);
  const Size entry_bytes = cache.head_dim * (cache.format == Format::FLOAT32 ? 4 : cache.format == Format::FP8 ? 1 : 2);
  const Size entries_per_page = ceil_div(KV_PAGE_SIZE * cache.num_replicas, cache.ratio);
  // Multiplying by this divides by the ratio, exactly for an offset in a page.
  const Size ratio_reciprocal = ceil_div(1 << RECIPROCAL_BITS, cache.ratio);
  const std::int32_t* pages = slot_pages(layout.sequences, slot_of_token(layout, token));

  INLINE bool has_newest() const { return count > 0 && shard.holds(count_on_all_ranks - 1); }

  // After a failure, the cache's first entry stands in.
  INLINE std::byte* operator[](Size index) const {
    if (index >= 0 && index < count) {
      const Place place = layout.sequences.dcp_size == 1 ? locate(index) : locate_in_shard(index);
      if (place.page >= 0 && place.page < cache.num_pages) {
        return cache.data + (place.page * entries_per_page + place.index) * entry_bytes;
      }
    }
    worker.fail("a compressed KV entry is outside those that its token sees, or its page is outside the cache");
    return cache.data;
  }

  // An entry lies in the page of its group's last token.
  struct Place {
    Size page, index;
  };

  // What `locate_in_shard` gives for one rank, without its divisions.
  INLINE Place locate(Size entry) const {
    const std::uint64_t last_position = (entry + 1) * cache.ratio - 1;
    return {pages[last_position / KV_PAGE_SIZE],
            Size(last_position % KV_PAGE_SIZE * ratio_reciprocal >> RECIPROCAL_BITS)};
  }

  INLINE Place locate_in_shard(Size index) const {
    const Size page_span = KV_PAGE_SIZE * layout.sequences.dcp_size;
    const Size last_position = (shard.to_item(index) + 1) * cache.ratio - 1;
    return {pages[last_position / page_span], shard.to_index(last_position % page_span / cache.ratio)};
  }
};

// Returns how many indices in a row come before the -1s that pad it.
INLINE Size count_valid_indices(const IndexMatrix& indices, Size row) {
  Size low = 0;
  Size high = indices.width;
  while (low < high) {
    const Size middle = (low + high) / 2;
    if (at(indices, row)[middle] < 0) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

INLINE void dispatch_entry_dtype(const CompressedKV& cache, auto body) {
  if (cache.format == Format::FP8) return body(Float8{});
  dispatch_dtype(cache.format, body);
}

INLINE void widen_entry(const CompressedKV& cache, const void* entry, float* to) {
  const Size head_dim = cache.head_dim;
  const float scale = cache.scale;
  dispatch_entry_dtype(cache, [&]<class Dtype>(Dtype) INLINE_LAMBDA {
    const auto* elements = static_cast<const typename Dtype::Storage*>(entry);
    UNROLL_BY(4)
    for (Size d = 0; d < head_dim; d += LANES) {
      const VecF values = Dtype::widen(elements + d);
      store(to + d, std::is_same_v<Dtype, Float8> ? values * (WIDEN_SCALE<Dtype> * scale) : values);
    }
  });
}

}  // namespace longstride::ISA
