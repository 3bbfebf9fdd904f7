// The panels that one pass of the GEMM reads side by side, one from each prefetch stream.
#pragma once

#include "kernels/gemm/gemm.h"

namespace longstride::ISA {

constexpr Size PANELS_PER_GROUP = SINGLE_STREAM ? 1 : NUM_PREFETCH_STREAMS;

// The panels first, first + stride, ..., of which there are at most PANELS_PER_GROUP.
struct PanelGroup {
  Size first, stride, count;

  // Cuts a range of panels into long streams, and takes panel i of each.
  static PanelGroup from_streams(Range panels, Size i) {
    const Size num_panels = panels.end - panels.begin;
    const Size stride = ceil_div(num_panels, PANELS_PER_GROUP);
    return {.first = panels.begin + i, .stride = stride, .count = ceil_div(num_panels - i, stride)};
  }

  INLINE Size operator[](Size i) const { return first + i * stride; }
};

// Returns a prefetcher with a stream for each panel. The last panel stands in for any that the group lacks.
INLINE Prefetcher make_prefetcher(const Weight& weight, const PanelGroup& group, Size panel_bytes) {
  Prefetcher prefetcher;
  for (Size s = 0; s < NUM_PREFETCH_STREAMS; ++s)
    prefetcher.streams[s] = weight.data + group[min(s, group.count - 1)] * panel_bytes;
  return prefetcher;
}

}  // namespace longstride::ISA
