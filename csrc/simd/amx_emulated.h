// AMX in software, after Intel's Software Developer's Manual. It raises the signal that Linux sends
// for each of their faults. Its floats rely on the thread pool's mode, which like AMX rounds to even and has no
// subnormals.
#pragma once

#include <csignal>

namespace longstride::ISA {
namespace emulation {

union Row {
  std::int8_t bytes[64];
  std::uint16_t bfloats[32];
  std::uint32_t words[16];
  float floats[16];
};

struct State {
  TileConfig config;
  Row tiles[8][AMX_TILE_ROWS];
};
inline thread_local State state;

struct Tile {
  Row* data;
  int rows, words;
};

// Raises `signal` where the processor would fault.
inline void require(bool condition, int signal) {
  if (!condition) std::raise(signal);
}

inline Tile tile(int i) {
  const TileConfig& config = state.config;
  require(config.palette && i < 8 && config.rows[i] && config.row_bytes[i] % 4 == 0, SIGILL);
  return {state.tiles[i], config.rows[i], config.row_bytes[i] / 4};
}

// Calls visit(row of C, the same row of A, B).
inline void for_each_row(int c_index, int a_index, int b_index, auto visit) {
  const Tile c = tile(c_index);
  const Tile a = tile(a_index);
  const Tile b = tile(b_index);
  require(c_index != a_index && c_index != b_index && a_index != b_index, SIGILL);
  require(c.rows == a.rows && c.words == b.words && a.words == b.rows, SIGILL);
  for (int m = 0; m < c.rows; ++m) visit(c.data[m], a.data[m], b);
}

inline float widen(std::uint16_t bfloat) { return __builtin_bit_cast(float, std::uint32_t(bfloat) << 16); }

inline void dot_int8(Row& c, const Row& a, const Tile& b) {
  for (int k = 0; k < b.rows; ++k) {
    for (int i = 0; i < 4 * b.words; ++i) c.words[i / 4] += a.bytes[4 * k + i % 4] * b.data[k].bytes[i];
  }
}

// The first and the second numbers of the pairs are summed apart, then added to each other, then to C.
inline void dot_bf16(Row& c, const Row& a, const Tile& b) {
  float sums[32] = {};
  for (int k = 0; k < b.rows; ++k) {
    for (int i = 0; i < 2 * b.words; ++i) {
      sums[i] = __builtin_fmaf(widen(a.bfloats[2 * k + i % 2]), widen(b.data[k].bfloats[i]), sums[i]);
    }
  }
  for (int n = 0; n < b.words; ++n) c.floats[n] += sums[2 * n] + sums[2 * n + 1];
}

}  // namespace emulation

inline void release_tiles() { emulation::state = {}; }
inline void store_tile_config(TileConfig& config) { config = emulation::state.config; }

inline void load_tile_config(const TileConfig& config) {
  if (config.palette == 0) return release_tiles();
  emulation::require(config.palette == 1, SIGSEGV);
  for (const std::uint8_t byte : config.reserved) emulation::require(byte == 0, SIGSEGV);
  for (int i = 0; i < 16; ++i) {
    emulation::require(config.rows[i] <= (i < 8 ? AMX_TILE_ROWS : 0) && config.row_bytes[i] <= 64, SIGSEGV);
    emulation::require(!config.rows[i] == !config.row_bytes[i], SIGSEGV);
  }
  emulation::state = {config, {}};
}

template <int Tile>
void zero_tile() {
  __builtin_memset(emulation::tile(Tile).data, 0, AMX_TILE_ROWS * sizeof(emulation::Row));
}

template <int Tile>
void load_tile(const void* from, Size stride) {
  zero_tile<Tile>();
  const auto [data, rows, words] = emulation::tile(Tile);
  for (int r = 0; r < rows; ++r) {
    __builtin_memcpy(data + r, static_cast<const std::byte*>(from) + r * stride, 4 * words);
  }
}

template <int Tile>
void store_tile(void* to, Size stride) {
  const auto [data, rows, words] = emulation::tile(Tile);
  for (int r = 0; r < rows; ++r) __builtin_memcpy(static_cast<std::byte*>(to) + r * stride, data + r, 4 * words);
}

template <int C, int A, int B>
void dot_int8_tiles() {
  emulation::for_each_row(C, A, B, emulation::dot_int8);
}

template <int C, int A, int B>
void dot_bf16_tiles() {
  emulation::for_each_row(C, A, B, emulation::dot_bf16);
}

}  // namespace longstride::ISA
