// Looks up the 16-bit points of a grid format, whose indices have a low byte and up to two high bits.
//
// `lookup` takes a vector of words in memory, and returns two points for each. The low half's index is byte
// `first_byte` of the word, and the high half's is two bytes on. Each half of `high_bits` has the rest of that half's
// index, from bit `first_bit` on.
#pragma once

#include "kernels/gemm/formats/int_layout.h"

namespace longstride::ISA {

#ifdef ISA_PERMUTES_HALVES
class GridTable {
 public:
  INLINE GridTable(const std::uint16_t* points, Size /*num_high_bits*/) : points_(points) {}

  template <int NumHighBits>
  INLINE VecU lookup(const std::byte* words, int first_byte, VecU high_bits, int first_bit) const {
    constexpr std::uint32_t HIGH_MASK = ((1 << NumHighBits) - 1) * 0x01000100;
    const VecU low_bytes = load<VecU>(words) >> 8 * first_byte & 0x00ff00ff;
    return permute_halves<256 << NumHighBits>(points_, low_bytes | (high_bits << (8 - first_bit) & HIGH_MASK));
  }

 private:
  const std::uint16_t* const points_;
};
#else
// Scalar loads beat AVX2's gather, and are much faster still if their indices do not come from a vector register. So
// the stored byte alone selects every point that it may stand for, and the high bits then choose among those.
class GridTable {
 public:
  NOINLINE GridTable(const std::uint16_t* points, Size num_high_bits) {
    using Points = Vector<std::uint16_t, LANES>;
    for (Size table = 0; table < max(1, num_high_bits); ++table) {
      for (Size i = 0; i < 256; i += LANES) {
        const std::uint16_t* first = points + table * 512 + i;
        const VecU high_points = num_high_bits > 0 ? widen_u16(load<Points>(first + 256)) : VecU{};
        store(pairs_[table] + i, widen_u16(load<Points>(first)) | high_points << 16);
      }
    }
  }

  template <int NumHighBits>
  INLINE VecU lookup(const std::byte* words, int first_byte, VecU high_bits, int first_bit) const {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(words) + first_byte;
    const auto lookup_in = [&](const std::uint32_t* pairs) INLINE_LAMBDA {
      const VecU first = gather(pairs, bytes, std::make_index_sequence<LANES>{});
      const VecU second = gather(pairs, bytes + 2, std::make_index_sequence<LANES>{});
      if constexpr (NumHighBits == 0) return first | second << 16;
      return select(high_bits, first_bit, join_halves(first, second << 16), join_halves(first >> 16, second));
    };
    if constexpr (NumHighBits < 2) return lookup_in(pairs_[0]);
    return select(high_bits, first_bit + 1, lookup_in(pairs_[0]), lookup_in(pairs_[1]));
  }

 private:
  using VecI16 = Vector<std::int16_t, 2 * LANES>;

  template <std::size_t... Lane>
  static INLINE VecU gather(const std::uint32_t* table, const std::uint8_t* bytes, std::index_sequence<Lane...>) {
    return VecU{table[bytes[4 * Lane]]...};
  }

  // Takes the low halves of `low`, and the high halves of `high`.
  static INLINE VecU join_halves(VecU low, VecU high) { return (low & 0xffff) | (high & 0xffff0000); }

  // Chooses each half by a bit of that half of `bits`.
  static INLINE VecU select(VecU bits, int bit, VecU if_clear, VecU if_set) {
    return VecU(VecI16(bits << (15 - bit)) < 0 ? VecI16(if_set) : VecI16(if_clear));
  }

  std::uint32_t pairs_[2][256];  // [t][i] has points 512 t + i and 512 t + 256 + i
};
#endif

}  // namespace longstride::ISA
