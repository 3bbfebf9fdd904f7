// The GEMM under dense layers and experts alike: a few rows of activations times some panels of a packed weight.
//
// A caller first packs each row with `pack_activations`, which also applies RMSNorm. Threads then call `gemm` on
// different panels. gemm.cpp describes the algorithm.
#pragma once

#include "kernels/common/kernel.h"
#include "kernels/gemm/packed_weight.h"
#include "kernels/lora/lora.h"

// These are outside the instruction set's namespace, so that one can hand a GEMM to another.
namespace longstride {

// A token that is routed to an expert, and that expert's weight in the token's sum.
struct RoutedToken {
  std::int32_t token;
  float weight;
};

struct Gemm {
  Weight weight;
  const std::byte* activations;  // packed, as [block][row]
  Size num_rows;                 // at most BLOCK_M
  Tensor out;
  bool accumulate;
  const RoutedToken* routed_tokens = nullptr;  // if not null, each row's place in `out` and the weight of its result
  const LoraSchedule* lora = nullptr;          // if not null, the adapters to add to the sums
  Size row_block = 0;                          // which of that schedule's blocks these rows are
};

}  // namespace longstride

namespace longstride::ISA {

// The rows that pass over the weights together. Their sums stay in the L1 cache.
constexpr Size BLOCK_M = 64;

// Up to this many rows, it is cheaper for every thread to pack all of them than to meet at a barrier.
constexpr Size MAX_REPLICATED_ROWS = 2;

// Up to this many rows, a GEMM is bound by memory bandwidth.
constexpr Size MAX_MEMORY_BOUND_ROWS = 24;

// Returns the size of one block of one row's packed activations.
Size activation_block_bytes(const Weight&);

INLINE Size packed_row_bytes(const Weight& weight) {
  return weight.data ? blocks_per_panel(weight) * activation_block_bytes(weight) : 0;
}

// Whether a row's blocks are the same for every expert and lie a whole block of all rows apart, so they may be copied.
INLINE bool has_plain_activations(const Weight& weight) { return !weight.input_permutation && !has_halves(weight); }

// Normalizes `x`, and packs it as row `row` of `num_rows` in `packed`. With halves, all the gate's blocks come first.
void pack_activations(const Weight&, const float* x, const RMSNorm&, std::byte* packed, Size row, Size num_rows);

// Starts to prefetch what `gemm` reads first.
void prefetch_panels(const Weight&, Range panels);

// Writes the output columns of these panels, after bias, SwiGLU and scale.
void gemm(const Gemm&, Range panels);

// The part of `gemm` for a weight with halves.
void gemm_in_halves(const Gemm&, Range panels);

// Other memory for a GEMM to prefetch while its own weights come from the caches.
struct SidePrefetch {
  Prefetcher* prefetcher = nullptr;
  Size bytes_per_block = 0;
};

// Gives the bits of `gemm` for a single row, with panels that are already in the caches.
void gemv_cached(const Gemm&, Range panels, SidePrefetch);

// Calls body(range) for ranges that cover [0, num_panels) in a memory-bound GEMM. Several streams pay only if they are
// long, so then each thread has one fixed range.
INLINE void parallel_for_memory_bound(Worker& worker, Size num_panels, auto body) {
  if constexpr (SINGLE_STREAM) {
    parallel_for_stealing(worker, num_panels, body);
  } else {
    body(worker.static_range(num_panels));
  }
}

// Calls body(i) for i in [0, total), so that every thread may then read what all the calls wrote. If `replicate`, each
// thread makes every call, on scratch of its own. Otherwise the threads share the calls and meet at a barrier.
INLINE void compute_for_all_threads(Worker& worker, bool replicate, Size total, auto body) {
  const Range range = replicate ? Range{0, total} : worker.static_range(total);
  for (Size i = range.begin; i < range.end; ++i) body(i);
  if (!replicate) worker.barrier();
}

}  // namespace longstride::ISA
