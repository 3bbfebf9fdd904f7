// The product of a batch of rows and some panels of a matrix, under dense layers and experts alike.
#pragma once

#include "kernels/formats.h"
#include "kernels/kernels.h"

namespace longstride::ISA {

constexpr Size BATCH = 64;          // rows that pass over the weights together, their sums staying in the first cache
constexpr Size FEW_ROWS = 2;        // up to here, encoding on every thread is cheaper than a barrier
constexpr Size STREAMED_ROWS = 24;  // up to here, memory sets the pace

// A token that takes an expert, and that expert's weight in its sum.
struct Pick {
  std::int32_t token;
  float factor;
};

struct Product {
  Weight weight;
  const std::byte* x;  // encoded, [block][row]
  Size rows;           // at most BATCH
  Tensor out;
  bool add;
  const Pick* picks = nullptr;  // if not null, each row's place in `out` and its factor
};

// The size of one row's encoded block.
Size input_bytes(const Weight&);

// Normalises and encodes `x` as one row of a batch of `rows`.
void encode_row(const Weight&, const float* x, const Norm&, std::byte* batch, Size row, Size rows);

// Starts to fetch what `multiply` reads first.
void prefetch_panels(const Weight&, Range panels);

// Writes the columns of these panels, with bias, gate and gain.
void multiply(const Product&, Range panels);

// Other memory for a product to fetch, by `pace` with each block of its own.
struct Aside {
  Prefetcher* prefetcher = nullptr;
  Size pace = 0;
};

// The same bits for one row, with panels that are already in the caches.
void multiply_fetched(const Product&, Range panels, Aside);

// Calls `visit` with ranges of [0, total) panels to stream. Several streams must be long, so there the shares are
// fixed.
INLINE void for_streamed(Worker& worker, Size total, auto visit) {
  ONE_STREAM ? for_balanced(worker, total, visit) : visit(worker.share(total));
}

// Calls `visit` with each of [0, total) so that all threads may then read what it wrote: on every thread if `alone`.
INLINE void for_all_to_read(Worker& worker, bool alone, Size total, auto visit) {
  for (auto [i, end] = alone ? Range{0, total} : worker.share(total); i < end; ++i) visit(i);
  if (!alone) worker.barrier();
}

}  // namespace longstride::ISA
