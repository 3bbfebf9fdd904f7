// A bump allocator over a kernel's scratch memory.
#pragma once

#include "simd/vector.h"

namespace longstride::ISA {

// Cuts arrays from a buffer, each on a cache line of its own. Without a buffer it only adds up their sizes, so a kernel
// runs its allocations twice: once to size the buffer, and once for real.
struct BumpAllocator {
  void* buffer = nullptr;
  Size num_bytes = 0;

  template <class T>
  T* allocate(Size count) {
    const Size offset = num_bytes;
    num_bytes += round_up(count * sizeof(T), CACHE_LINE);
    return buffer ? reinterpret_cast<T*>(static_cast<std::byte*>(buffer) + offset) : nullptr;
  }
};

}  // namespace longstride::ISA
