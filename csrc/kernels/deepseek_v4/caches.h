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

// The entries of the compressed KV that one token sees.
struct VisibleEntries {
  static constexpr int RECIPROCAL_BITS = 16;

  Worker& worker;
  const CompressedKV& cache;
  const Layout& layout;
  const Size token;

  const Size count = cache.data ? (layout.positions[token] + 1) / cache.ratio : 0;
  const Size entry_bytes = cache.head_dim * (cache.format == Format::FLOAT32 ? 4 : 2);
  const Size entries_per_page = ceil_div(KV_PAGE_SIZE, cache.ratio);
  // Multiplying by this divides by the ratio, exactly for an offset in a page.
  const Size ratio_reciprocal = ceil_div(1 << RECIPROCAL_BITS, cache.ratio);
  const std::int32_t* pages = slot_pages(layout.sequences, slot_of_token(layout, token));

  // An entry lies in the page of its group's last token. After a failure, the cache's first entry stands in.
  INLINE std::byte* operator[](Size entry) const {
    const std::uint64_t last_position = (entry + 1) * cache.ratio - 1;
    const Size page = entry >= 0 && entry < count ? pages[last_position / KV_PAGE_SIZE] : -1;
    if (page >= 0 && page < cache.num_pages) {
      const Size index_in_page = last_position % KV_PAGE_SIZE * ratio_reciprocal >> RECIPROCAL_BITS;
      return cache.data + (page * entries_per_page + index_in_page) * entry_bytes;
    }
    worker.fail("a compressed KV entry is outside those that its token sees, or its page is outside the cache");
    return cache.data;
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

INLINE void widen_row(Format format, const void* from, Size size, float* to) {
  dispatch_dtype(format, [&]<class Dtype>(Dtype) INLINE_LAMBDA {
    const auto* elements = static_cast<const typename Dtype::Storage*>(from);
    UNROLL_BY(4)
    for (Size d = 0; d < size; d += LANES) store(to + d, Dtype::widen(elements + d));
  });
}

}  // namespace longstride::ISA
