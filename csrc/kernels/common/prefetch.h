// Software prefetching. A kernel advances a prefetcher between its instructions, so that memory is never idle.
#pragma once

#include "simd/vector.h"

namespace longstride::ISA {

// A *stream* here is a run of memory that is read in order.
constexpr Size NUM_PREFETCH_STREAMS = 4;

// Zen 3 reads several streams, a line from each in turn, about 1.5 times as fast as it reads one, or several in bursts.
// Zen 4 does best with a single stream, fetched into L2. AMX reuses its activations across several streams.
#ifdef ISA_AMX
constexpr bool SINGLE_STREAM = false;
#else
constexpr bool SINGLE_STREAM = LANES == 16;
#endif

INLINE void prefetch_line(const void* data, Size offset) {
  constexpr int INTO_L1 = 3;
  constexpr int INTO_L2 = 2;
  __builtin_prefetch(static_cast<const std::byte*>(data) + offset, 0, SINGLE_STREAM ? INTO_L2 : INTO_L1);
}

// Prefetches NUM_PREFETCH_STREAMS streams a little at a time, whatever the order of the arithmetic. It takes a line
// from each in turn, or with SINGLE_STREAM it finishes one before it starts the next.
struct Prefetcher {
  const void* streams[NUM_PREFETCH_STREAMS];
  Size stream_bytes = 0;  // needed only with SINGLE_STREAM
  Size requested = 0;     // this and `fetched` count bytes per stream
  Size fetched = 0;

  // Cuts one array into equal streams.
  static INLINE Prefetcher over(const void* data, Size num_bytes) {
    Prefetcher prefetcher{.streams = {}, .stream_bytes = num_bytes / NUM_PREFETCH_STREAMS};
    for (Size s = 0; s < NUM_PREFETCH_STREAMS; ++s) {
      prefetcher.streams[s] = static_cast<const std::byte*>(data) + s * num_bytes / NUM_PREFETCH_STREAMS;
    }
    return prefetcher;
  }

  INLINE void advance(Size bytes_per_stream) {
    requested += bytes_per_stream;
    for (; fetched < requested; fetched += CACHE_LINE) {
      if constexpr (SINGLE_STREAM) {
        if (fetched * NUM_PREFETCH_STREAMS >= stream_bytes) drop_first_stream();
        UNROLL
        for (Size i = 0; i < NUM_PREFETCH_STREAMS; ++i)
          prefetch_line(streams[0], fetched * NUM_PREFETCH_STREAMS + i * CACHE_LINE);
      } else {
        UNROLL
        for (Size s = 0; s < NUM_PREFETCH_STREAMS; ++s) prefetch_line(streams[s], fetched);
      }
    }
  }

  // Starts this many bytes into each stream.
  INLINE void start_at(Size offset) {
    requested = offset;
    fetched = offset;
  }

  INLINE void drop_first_stream() {
    UNROLL
    for (Size s = 1; s < NUM_PREFETCH_STREAMS; ++s) streams[s - 1] = streams[s];
    requested -= fetched;
    fetched = 0;
  }
};

// Prefetches one stream. The GEMM makes one for each block of weights, so that its offsets are constants and nothing
// branches.
struct SequentialPrefetcher {
  const void* data;
  Size requested = 0;

  INLINE void advance(Size num_bytes) {
    const Size first = round_up(requested, CACHE_LINE);
    requested += num_bytes;
    UNROLL
    for (Size offset = first; offset < requested; offset += CACHE_LINE) prefetch_line(data, offset);
  }
};

}  // namespace longstride::ISA
