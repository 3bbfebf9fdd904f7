// What every kernel includes: its declaration, vectors, and access to its arguments.
#pragma once

#include "simd/functions.h"

namespace longstride::ISA {

#define X(name) op::name name;
LONGSTRIDE_OPS(X)
#undef X

Size weight_bytes(const Weight&);

INLINE float* at(const Tensor& tensor, Size token, Size head = 0) {
  return tensor.data + token * tensor.token_stride + head * tensor.head_stride;
}

INLINE std::int32_t* at(const Indices& indices, Size row) { return indices.data + row * indices.stride; }

// A tensor's tokens from `first` on.
INLINE Tensor from_token(Tensor tensor, Size first) {
  tensor.data = at(tensor, first);
  return tensor;
}

INLINE Size slot_of(const Layout& layout, Size token) { return layout.row_slot[layout.token_row[token]]; }

// Writes value(column, how many are left) for each vector of a row.
INLINE void fill_row(float* to, Size size, auto value) {
  for (Size c = 0; c < size; c += LANES) store_some(to + c, size - c, value(c, size - c));
}

// Calls `visit` with this thread's even part of [0, total).
INLINE void for_share(Worker& worker, Size total, auto visit) {
  for (auto [i, end] = worker.share(total); i < end; ++i) visit(i);
}

// Calls visit(row, columns) with a range of a matrix's pieces, which are `unit` columns wide.
INLINE void for_rows(Range pieces, Size width, Size unit, auto visit) {
  const Size each = ceil_div(width, unit);
  for (auto [i, end] = pieces; i < end;) {
    const Size row = i / each, first = i % each, count = min(each - first, end - i);
    visit(row, Range{first * unit, min((first + count) * unit, width)});
    i += count;
  }
}

// The same with this thread's even part of the matrix.
INLINE void for_share(Worker& worker, Size rows, Size width, Size unit, auto visit) {
  for_rows(worker.share(rows * ceil_div(width, unit)), width, unit, visit);
}

INLINE Size rows_of(Worker& worker, const Live& live) {
  if (*live.count >= 0 && *live.count <= live.capacity) return *live.count;
  worker.fail("a matrix has fewer rows than are live");
  return 0;
}

INLINE void for_live(Worker& worker, const Live& live, auto visit) { for_share(worker, rows_of(worker, live), visit); }

// Whether no row holds or takes in more drafts than a state has room for.
INLINE bool drafts_fit(Worker& worker, const Layout& layout, Size room) {
  for (Size row = 0; row < *layout.live_rows; ++row) {
    if (max(Size(layout.row_drafts[row]), Size(layout.row_accepted[row])) <= room) continue;
    worker.fail("a row has more drafts than its state holds");
    return false;
  }
  return true;
}

// Cuts arrays from a buffer. Without one, it only adds up their sizes.
struct Carver {
  void* buffer = nullptr;
  Size used = 0;

  template <class T>
  T* take(Size count) {
    const Size start = used;
    used += round_up(count * sizeof(T), LINE);
    return buffer ? reinterpret_cast<T*>(static_cast<std::byte*>(buffer) + start) : nullptr;
  }
};

// Calls `visit` with those of [0, total) that this thread reaches first. For items of uneven or large cost.
INLINE void for_claimed(Worker& worker, Size total, auto visit) {
  for (Size i = worker.claim(); i < total; i = worker.claim()) visit(i);
}

// Calls `visit` with ranges of [0, total): half of this thread's share, half of the rest, and so on; and then with
// what its neighbour has not yet reached. So ranges are long, and however many threads there are, two share a counter.
INLINE void for_balanced(Worker& worker, Size total, auto visit) {
  for (Size turn = 0; turn < min(2, worker.count); ++turn) {
    const Worker owner{worker.team, (worker.index + turn) % worker.count, worker.count};
    const auto [begin, end] = owner.share(total);
    const auto claim = [&] { return (end - begin) >> (1 + worker.claim(owner.index)); };
    for (Size left = turn ? claim() : end - begin; left; left = left > 1 ? claim() : 0)
      visit(Range{end - left, end - left / 2});
  }
}

}  // namespace longstride::ISA
