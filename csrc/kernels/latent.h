// Where latent attention finds its vectors, and how it turns them.
#pragma once

#include "kernels/elements.h"
#include "kernels/kernels.h"

namespace longstride::ISA {

// What a token's request had at a position: in the step if that lies in the token's row, and otherwise in the ring.
INLINE const float* recall(const Tensor& x, const Tensor& ring, const Layout& layout, Size token, Size position) {
  const Size row = layout.token_row[token], offset = position - layout.row_position[row];
  return offset >= 0 ? at(x, layout.query_start_loc[row] + offset)
                     : at(ring, layout.row_slot[row], position % ring.heads);
}

// The entries that one token sees.
struct SeenEntries {
  Worker& worker;
  const Entries& entries;
  const Layout& layout;
  const Size token;
  const Size count = entries.data ? (layout.positions[token] + 1) / entries.ratio : 0;
  const Size bytes = entries.size * (entries.format == Format::FLOAT32 ? 4 : 2);  // of one
  const Size room = ceil_div(PAGE, entries.ratio);                                // in a page
  const Size reciprocal = ceil_div(1 << 16, entries.ratio);                       // exact for places in a page
  const std::int32_t* pages = layout.sequences.pages + slot_of(layout, token) * layout.sequences.pages_per_slot;

  // After a failure, the first of all stands in.
  INLINE std::byte* operator[](Size entry) const {
    const std::uint64_t last = (entry + 1) * entries.ratio - 1;
    const Size page = entry >= 0 && entry < count ? pages[last / PAGE] : -1;
    if (page >= 0 && page < entries.pages)
      return entries.data + (page * room + (last % PAGE * reciprocal >> 16)) * bytes;
    worker.fail("an entry is outside those that its token sees, or its page outside the cache");
    return entries.data;
  }
};

// How many numbers of a row come before the -1s.
INLINE Size count_listed(const Indices& list, Size row) {
  Size low = 0, high = list.size;
  while (low < high) {
    const Size middle = (low + high) / 2;
    at(list, row)[middle] < 0 ? high = middle : low = middle + 1;
  }
  return low;
}

INLINE void widen_row(Format format, const void* from, Size size, float* to) {
  with_element(format, [&]<class Element>(Element) INLINED {
    _Pragma("GCC unroll 4") for (Size d = 0; d < size; d += LANES)
        store(to + d, Element::widen(static_cast<const typename Element::Bits*>(from) + d));
  });
}

// Rotates the last `count` pairs before `end`, forwards if `sign` is 1. A number may be a vector, of several heads.
template <class Number>
INLINE void turn_pairs(Number* end, const float* cos, const float* sin, Size count, float sign = 1, Size stride = 1) {
  for (Size i = 0; i < count; ++i) {
    Number &first = end[2 * (i - count) * stride], &second = (&first)[stride];
    const Number even = first, odd = second;
    first = even * cos[i] - odd * (sign * sin[i]);
    second = odd * cos[i] + even * (sign * sin[i]);
  }
}

}  // namespace longstride::ISA
