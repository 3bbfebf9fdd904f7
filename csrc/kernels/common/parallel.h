// Parallel loops. Every thread of the pool calls one, and runs its own part of the iterations. No barrier follows.
#pragma once

#include "simd/vector.h"
#include "worker.h"

namespace longstride::ISA {

// Returns part `index` of [0, total), cut into `num_parts` even parts.
INLINE Range even_part(Size total, Size index, Size num_parts) {
  return {total * index / num_parts, total * (index + 1) / num_parts};
}

// Calls body(i) for i in [0, total), with an even, fixed part for each thread.
INLINE void parallel_for(Worker& worker, Size total, auto body) {
  const Range range = worker.static_range(total);
  for (Size i = range.begin; i < range.end; ++i) body(i);
}

// Calls body(i) for i in [0, total), on the thread that is free first. It suits iterations of uneven or large cost.
INLINE void parallel_for_dynamic(Worker& worker, Size total, auto body) {
  for (Size i = worker.claim_task(); i < total; i = worker.claim_task()) body(i);
}

// Calls body(range) for ranges that cover [0, total), with work stealing. A thread takes half of its even part, then
// half of the rest, and so on. Then it takes in the same way what its neighbour has not yet reached. So the ranges are
// long, and however many threads there are, only two contend for a counter.
INLINE void parallel_for_stealing(Worker& worker, Size total, auto body) {
  for (Size distance = 0; distance < min(2, worker.num_threads); ++distance) {
    const Size owner = (worker.index + distance) % worker.num_threads;
    const Range part = even_part(total, owner, worker.num_threads);
    const Size part_size = part.end - part.begin;
    const auto claim_remainder = [&] { return part_size >> (1 + worker.claim_task(owner)); };

    // The first half is always its owner's, and needs no claim.
    Size remainder = distance == 0 ? part_size : claim_remainder();
    while (remainder != 0) {
      body(Range{part.end - remainder, part.end - remainder / 2});
      remainder = remainder > 1 ? claim_remainder() : 0;
    }
  }
}

// Takes a range of a matrix's pieces, which are `piece_width` columns wide and numbered row by row. Calls
// body(row, columns) for each row that the range touches.
INLINE void for_each_row_span(Range pieces, Size width, Size piece_width, auto body) {
  const Size pieces_per_row = ceil_div(width, piece_width);
  for (Size piece = pieces.begin; piece < pieces.end;) {
    const Size row = piece / pieces_per_row;
    const Size first = piece % pieces_per_row;
    const Size count = min(pieces_per_row - first, pieces.end - piece);
    body(row, Range{first * piece_width, min((first + count) * piece_width, width)});
    piece += count;
  }
}

// Calls body(row, columns) over a matrix, with an even, fixed part of its pieces for each thread.
INLINE void parallel_for_2d(Worker& worker, Size num_rows, Size width, Size piece_width, auto body) {
  const Range pieces = worker.static_range(num_rows * ceil_div(width, piece_width));
  for_each_row_span(pieces, width, piece_width, body);
}

}  // namespace longstride::ISA
