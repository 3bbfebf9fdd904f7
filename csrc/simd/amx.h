// Intel AMX (Advanced Matrix Extensions). A tile is a matrix of up to 16 rows of 64 bytes, in one of 8 registers.
#pragma once

#include "simd/vector.h"

namespace longstride::ISA {

constexpr Size AMX_TILE_ROWS = 16;

struct alignas(CACHE_LINE) TileConfig {
  std::uint8_t palette;  // 0 means that the tiles are not in use
  std::uint8_t start_row;
  std::uint8_t reserved[14];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};

}  // namespace longstride::ISA

#ifdef LONGSTRIDE_EMULATE
#include "simd/amx_emulated.h"
#else
// These are in assembly because GCC's intrinsics take no template argument, and do not say what memory they read.
namespace longstride::ISA {

INLINE void load_tile_config(const TileConfig& config) { asm volatile("ldtilecfg %0" ::"m"(config)); }
INLINE void store_tile_config(TileConfig& config) { asm volatile("sttilecfg %0" : "=m"(config)); }
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
}

template <int Tile>
INLINE void load_tile(const void* from, Size stride) {
  asm volatile("tileloadd (%1,%2), %%tmm%c0" ::"n"(Tile), "r"(from), "r"(stride) : "memory");
}

template <int Tile>
INLINE void store_tile(void* to, Size stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2)" ::"n"(Tile), "r"(to), "r"(stride) : "memory");
}

// C += A @ B, where each 32 bits of A and B are four signed bytes along K.
template <int C, int A, int B>
INLINE void dot_int8_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(C), "n"(A), "n"(B));
}

// C += A @ B, where each 32 bits of A and B are two bfloat16 numbers along K.
template <int C, int A, int B>
INLINE void dot_bf16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(C), "n"(A), "n"(B));
}

}  // namespace longstride::ISA
#endif

namespace longstride::ISA {

// Borrows this thread's tiles. Other libraries configure and release them too, and some expect to find their own
// configuration again, so it assumes nothing about them and puts back what it found.
class AmxScope {
 public:
  AmxScope() { store_tile_config(previous_config_); }
  AmxScope(const AmxScope&) = delete;
  ~AmxScope() {
    if (previous_config_.palette) {
      load_tile_config(previous_config_);
    } else {
      release_tiles();
    }
  }

  struct TileShape {
    Size rows, row_bytes;
  };

  // Takes some 200 cycles, and zeroes every tile. A tile without rows must not be used.
  void configure(const TileShape (&shapes)[8]) {
    TileConfig config{};
    config.palette = 1;
    for (int i = 0; i < 8; ++i) {
      config.rows[i] = shapes[i].rows;
      config.row_bytes[i] = shapes[i].rows ? shapes[i].row_bytes : 0;
    }
    load_tile_config(config);
  }

 private:
  TileConfig previous_config_;
};

}  // namespace longstride::ISA
