// What a thread multiplies when a device has asked for a few tokens' experts, and how it keeps its memory busy.
//
// Each thread has a fixed slice of every matrix, so it can fetch that into its own caches ahead of time: from the
// guessed experts while the device works, and from the chosen ones at a barrier and beside the arithmetic on others.
#pragma once

#include "kernels/routing.h"

namespace longstride::ISA {

constexpr Size GUESSED_ROWS = 4;  // the experts of more would not fit in the caches

INLINE Range part_of(Size total, Size part, Size parts) { return {total * part / parts, total * (part + 1) / parts}; }

struct Slice {
  const std::byte* matrix;
  Range panels;
  Size blocks, length, left;  // the last two in bytes of each of the prefetcher's streams
  Prefetcher prefetcher;

  static Slice of(const Worker& worker, const Weight& weight, Size turn) {
    const Range panels = part_of(panels_of(weight), (worker.index + turn) % worker.count, worker.count);
    const Size count = panels.end - panels.begin, each = panel_bytes(weight), length = count * each / STREAMS;
    const Prefetcher prefetcher = Prefetcher::over(weight.data + panels.begin * each, count * each);
    return {weight.data, panels, count * blocks_of(weight), length, length, prefetcher};
  }

  bool empty() const { return panels.begin == panels.end; }
  bool fetched() const { return left <= 0; }

  // False if it had to stop.
  INLINE bool fetch(auto stop) {
    for (; !fetched() && !stop(); left -= LINE) prefetcher.advance(LINE);
    return fetched();
  }

  // If this slice is in the caches, its product fetches a part of the first of `others` that is not: half as many bytes
  // as it reads itself, which keeps memory busy meanwhile. Afterwards it is empty.
  void multiply(const Product& product, Slice* others, const Slice* end) {
    if (fetched() && product.rows == 1) {
      while (others != end && others->fetched()) ++others;
      const Size pace = others == end ? 0 : ceil_div(min(others->left, length / 2), blocks);
      multiply_fetched(product, panels, {pace ? &others->prefetcher : nullptr, pace});
      if (pace) others->left -= pace * blocks;
    } else {
      ISA::multiply(product, panels);
    }
    left = 0, panels.end = panels.begin;
  }
};

// Threads take turns at the larger parts of the first matrix. Their parts of the second are columns of the result.
INLINE Slice up_slice(const Worker& worker, const Weight& up, Size expert) { return Slice::of(worker, up, expert); }
INLINE Slice down_slice(const Worker& worker, const Weight& down) { return Slice::of(worker, down, 0); }

// The slices that this thread has begun to fetch on a guess.
struct Guessed {
  static constexpr Size MOST = 64;
  Slice slices[MOST];
  Size count = 0;

  // That slice, as far as it has come.
  Slice resumed(const Slice& slice) const {
    for (Size i = 0; i < count; ++i) {
      if (slices[i].matrix == slice.matrix) return slices[i];
    }
    return slice;
  }

  // The device may be writing the count and the scores. Whatever they hold, the choices are experts of this layer.
  void fetch(Worker& worker, const Tensor& scores, const std::int32_t* ids, const Mixture& mixture, const Live& live,
             auto stop) {
    const Size most = scores.data ? min(live.capacity, GUESSED_ROWS) : 0, each = mixture.top + 1;
    const Size rows = max(0, min(__atomic_load_n(live.count, __ATOMIC_RELAXED), most));
    auto* choices = static_cast<Choice*>(worker.scratch(rows * each * sizeof(Choice)));
    for (Size row = 0; row < rows; ++row)
      choose_experts(at(scores, row), scores.size, ids ? ids[row] : 0, mixture, choices + row * each);
    const auto take = [&](const Slice& slice) {
      return count < MOST && (resumed(slice).fetched() || (slices[count++] = slice).fetch(stop));
    };
    for (Size i = 0; i < rows * mixture.top; ++i) {  // the surest first
      const Size expert = choices[i % rows * each + i / rows].expert;
      if (!take(up_slice(worker, expert_of(mixture.up, expert), expert))) return;
      if (!take(down_slice(worker, expert_of(mixture.down, expert)))) return;
    }
  }
};

}  // namespace longstride::ISA
