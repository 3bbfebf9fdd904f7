// Reads memory ahead of a kernel.
#pragma once

#include "simd/vector.h"

namespace longstride::ISA {

constexpr Size STREAMS = 4;

// A core reads several streams, a line from each in turn, about half as fast again as it reads one, or several in
// bursts. So kernels fetch in this order whatever the order of their arithmetic, a little at a time.
struct Prefetcher {
  const void* streams[STREAMS];
  Size due = 0, fetched = 0;

  static INLINE Prefetcher over(const void* data, Size bytes) {
    Prefetcher prefetcher;
    for (Size s = 0; s < STREAMS; ++s)
      prefetcher.streams[s] = static_cast<const std::byte*>(data) + s * bytes / STREAMS;
    return prefetcher;
  }

  INLINE void advance(Size bytes_of_each) {
    for (due += bytes_of_each; fetched < due; fetched += LINE) {
      UNROLL for (const void* stream : streams) __builtin_prefetch(static_cast<const std::byte*>(stream) + fetched);
    }
  }
};

}  // namespace longstride::ISA
