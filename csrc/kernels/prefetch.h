// Reads memory ahead of a kernel.
#pragma once

#include "simd/vector.h"

namespace longstride::ISA {

constexpr Size STREAMS = 4;

// Zen 3 reads several streams, a line from each in turn, about half as fast again as it reads one, or several in
// bursts. Zen 4 does best with one stream, fetched into its second cache. Tiles reuse their inputs across streams.
#ifdef ISA_TILES
constexpr bool ONE_STREAM = false;
#else
constexpr bool ONE_STREAM = LANES == 16;
#endif

INLINE void fetch(const void* data, Size offset) {
  __builtin_prefetch(static_cast<const std::byte*>(data) + offset, 0, ONE_STREAM ? 2 : 3);
}

// Fetches streams a little at a time, whatever the order of the arithmetic: in turn, or with ONE_STREAM one by one.
struct Prefetcher {
  const void* streams[STREAMS];
  Size length = 0;  // of each, with ONE_STREAM
  Size due = 0, fetched = 0;

  static INLINE Prefetcher over(const void* data, Size bytes) {
    Prefetcher prefetcher{{}, bytes / STREAMS};
    for (Size s = 0; s < STREAMS; ++s)
      prefetcher.streams[s] = static_cast<const std::byte*>(data) + s * bytes / STREAMS;
    return prefetcher;
  }

  INLINE void advance(Size bytes_of_each) {
    for (due += bytes_of_each; fetched < due; fetched += LINE) {
      if (ONE_STREAM && fetched * STREAMS >= length) {
        UNROLL for (Size s = 1; s < STREAMS; ++s) streams[s - 1] = streams[s];
        due -= fetched, fetched = 0;
      }
      UNROLL for (Size s = 0; s < STREAMS; ++s) ONE_STREAM ? fetch(streams[0], fetched * STREAMS + s * LINE)
                                                           : fetch(streams[s], fetched);
    }
  }
};

// Fetches one stream. It is made anew for each block of weights, so that its offsets are constants and nothing
// branches.
struct Lookahead {
  const void* data;
  Size due = 0;

  INLINE void advance(Size bytes) {
    const Size first = round_up(due, LINE);
    due += bytes;
    UNROLL for (Size offset = first; offset < due; offset += LINE) fetch(data, offset);
  }
};

}  // namespace longstride::ISA
