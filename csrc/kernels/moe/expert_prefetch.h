// Expert prefetching, for a GPU that offloads the experts of a few tokens to the CPU.
//
// Each thread has a fixed slice of every matrix, so it can fetch that into its own caches ahead of time. It fetches the
// predicted experts while the GPU works, and the selected ones at a barrier and during the arithmetic on others.
#pragma once

#include "kernels/moe/routing.h"

namespace longstride::ISA {

// The experts of more tokens would not fit in the caches.
constexpr Size MAX_PREFETCHED_TOKENS = 4;

// One thread's panels of one matrix, and how far their prefetching has come.
struct WeightSlice {
  const std::byte* matrix;
  Range panels;
  Size num_blocks;
  Size total_bytes, unfetched_bytes;  // both per stream of the prefetcher
  Prefetcher prefetcher;

  // Thread i takes part i + rotation.
  static WeightSlice of(const Worker& worker, const Weight& weight, Size rotation) {
    const Size part = (worker.index + rotation) % worker.num_threads;
    const Range panels = even_part(panels_per_matrix(weight), part, worker.num_threads);
    const Size num_panels = panels.end - panels.begin;
    const Size panel_bytes = bytes_per_panel(weight);
    const Size bytes_per_stream = num_panels * panel_bytes / NUM_PREFETCH_STREAMS;
    return {.matrix = weight.data,
            .panels = panels,
            .num_blocks = num_panels * blocks_per_panel(weight),
            .total_bytes = bytes_per_stream,
            .unfetched_bytes = bytes_per_stream,
            .prefetcher = Prefetcher::over(weight.data + panels.begin * panel_bytes, num_panels * panel_bytes)};
  }

  bool is_empty() const { return panels.begin == panels.end; }
  bool is_fetched() const { return unfetched_bytes <= 0; }

  // Prefetches until the slice is in the caches, or until `should_stop()`.
  INLINE void prefetch_until(auto should_stop) {
    while (!is_fetched() && !should_stop()) {
      prefetcher.advance(CACHE_LINE);
      unfetched_bytes -= CACHE_LINE;
    }
  }

  // Runs this slice's part of a GEMM, and leaves the slice empty. If it is in the caches, memory is kept busy
  // meanwhile: the GEMM prefetches half as many bytes as it reads, from the first of `others` that is not yet fetched.
  void run_gemm(const Gemm& args, WeightSlice* others, const WeightSlice* others_end) {
    if (is_fetched() && args.num_rows == 1) {
      while (others != others_end && others->is_fetched()) ++others;
      SidePrefetch side;
      if (others != others_end) {
        side.prefetcher = &others->prefetcher;
        side.bytes_per_block = ceil_div(min(others->unfetched_bytes, total_bytes / 2), num_blocks);
        others->unfetched_bytes -= side.bytes_per_block * num_blocks;
      }
      gemv_cached(args, panels, side);
    } else {
      gemm(args, panels);
    }
    unfetched_bytes = 0;
    panels.end = panels.begin;
  }
};

// The parts of a matrix may differ by a panel, so they rotate with the expert to even out the threads' work.
INLINE WeightSlice gate_up_slice(const Worker& worker, const Weight& gate_up, Size expert) {
  return WeightSlice::of(worker, gate_up, /*rotation=*/expert);
}

// These parts do not rotate: a thread adds every expert to its own columns of the output.
INLINE WeightSlice down_slice(const Worker& worker, const Weight& down) {
  return WeightSlice::of(worker, down, /*rotation=*/0);
}

// The slices that this thread has begun to prefetch on a prediction.
struct PredictedSlices {
  static constexpr Size CAPACITY = 64;
  WeightSlice slices[CAPACITY];
  Size count = 0;

  // Returns the slice with the progress that its prefetching has made.
  WeightSlice with_progress(const WeightSlice& slice) const {
    for (Size i = 0; i < count; ++i) {
      if (slices[i].matrix == slice.matrix) return slices[i];
    }
    return slice;
  }

  // Prefetches the experts that `logits` would select, until `should_stop()`. The GPU may be writing the logits and the
  // number of tokens meanwhile. Whatever those hold, the selected experts belong to this layer.
  void prefetch(Worker& worker, const Tensor& logits, const std::int32_t* token_ids, const MoEWeights& moe,
                const RowCount& token_count, auto should_stop) {
    const Size max_tokens = logits.data ? min(token_count.capacity, MAX_PREFETCHED_TOKENS) : 0;
    const Size num_tokens = max(0, min(__atomic_load_n(token_count.value, __ATOMIC_RELAXED), max_tokens));
    const Size stride = moe.router.top_k + 1;  // with room for a shared expert
    auto* selected = static_cast<SelectedExpert*>(worker.thread_scratch(num_tokens * stride * sizeof(SelectedExpert)));
    for (Size token = 0; token < num_tokens; ++token) {
      select_experts(at(logits, token), logits.width, token_ids ? token_ids[token] : 0, moe, selected + token * stride);
    }

    // Every token's likeliest expert comes first.
    for (Size k = 0; k < moe.router.top_k; ++k) {
      for (Size token = 0; token < num_tokens; ++token) {
        const Size expert = selected[token * stride + k].expert;
        if (!selected[token * stride + k].is_held()) continue;
        if (!prefetch_slice(gate_up_slice(worker, select_expert(moe.gate_up, expert), expert), should_stop)) return;
        if (!prefetch_slice(down_slice(worker, select_expert(moe.down, expert)), should_stop)) return;
      }
    }
  }

 private:
  // Returns whether to go on to another.
  bool prefetch_slice(const WeightSlice& slice, auto should_stop) {
    if (count == CAPACITY) return false;
    if (with_progress(slice).is_fetched()) return true;

    WeightSlice& added = slices[count++];
    added = slice;
    added.prefetch_until(should_stop);
    return added.is_fetched();
  }
};

}  // namespace longstride::ISA
