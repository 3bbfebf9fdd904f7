// SIMD vectors for the instruction set being compiled. Operators come from the compiler's vector extension, and the
// instruction set's own header adds:
//
//   LANES                        the 32-bit lanes in a register
//   VecF, VecI, VecU             vectors of float, int32 and uint32
//   TILE_ROWS                    how many rows of two accumulators fit in registers, with room for the operands
//   INT_TILE_ROWS                the same for integers, where a product may need a register of its own
//   ADD_IS_FASTER_THAN_MULTIPLY  whether more execution units add integers than multiply them
//   fma, sqrt, any
//   min, max                     these return their second argument if either is NaN
//   keep_in_register             holds a value in a register here, so the compiler cannot reorder a tile and spill it
//   half_to_float, float_to_half
//   load_u8_as_i32, load_i8_as_i16, widen_u16
//   narrow_to_bytes              the low byte of each lane
//   lookup_bytes                 replaces each byte, which is below 16, by that element of a table of 16 bytes
//   permute_halves<N>            with ISA_PERMUTES_HALVES: replaces each 16-bit half by that element of a table of N
//   madd_u8_i8                   multiplies unsigned by signed bytes and adds pairs, in 16 bits; the sums must fit
//   madd_i16                     multiplies signed 16-bit integers and adds pairs, in 32 bits
//   dot_int8                     with ISA_INT8_DOT: adds four products of unsigned and signed bytes to each lane
//   dot_bf16                     with ISA_BF16_DOT: adds two bfloat16 products to each lane
//
// With ISA_BY_LANE, as on Arm, an instruction can multiply by one lane of a register. An overload of `fma` does so, and
// so does `dot_int8`, whose bytes are then signed on both sides. ISA_AMX adds amx.h.
//
// Kernels call no inline function from outside their instruction set's namespace, the standard library's included: the
// linker would keep one copy of it for all instruction sets.
#pragma once

#include <type_traits>
#include <utility>

#include "types.h"

#ifdef LONGSTRIDE_EMULATE  // emulated vectors would take many minutes to inline and unroll
#define INLINE inline
#define INLINE_LAMBDA
#define UNROLL
#else
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define NOINLINE __attribute__((noinline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(GCC unroll count)

namespace longstride::ISA {
template <class T, Size N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, Size N>
using Vector = typename VectorOf<T, N>::type;
using ByteTable = Vector<std::uint8_t, 16>;
}  // namespace longstride::ISA

#include ISA_HEADER

namespace longstride::ISA {

#ifdef ISA_BY_LANE
constexpr bool MULTIPLIES_BY_LANE = true;
#else
constexpr bool MULTIPLIES_BY_LANE = false;
#endif

constexpr Size CACHE_LINE = 64;  // in bytes
constexpr Size FLOATS_PER_CACHE_LINE = CACHE_LINE / sizeof(float);
constexpr float INF = __builtin_inff();

constexpr Size min(Size a, Size b) { return a < b ? a : b; }
constexpr Size max(Size a, Size b) { return a > b ? a : b; }
constexpr Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

template <class V = VecF>
INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// Keeps the compiler from carrying loaded values past this point, out of a loop say, when it would only spill them.
INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

INLINE VecF splat(float x) { return x - VecF{}; }
INLINE VecI splat(std::int32_t x) { return x - VecI{}; }
INLINE VecF abs(VecF x) { return VecF(VecU(x) & 0x7fffffff); }
INLINE VecF to_float(VecI x) { return __builtin_convertvector(x, VecF); }

__attribute__((noinline, cold)) inline VecF load_tail(const float* from, Size count, float fill) {
  VecF v = splat(fill);
  for (Size i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

__attribute__((noinline, cold)) inline void store_tail(float* to, Size count, VecF v) {
  for (Size i = 0; i < count; ++i) to[i] = v[i];
}

// Loads the first `count` lanes, and sets the rest to `fill`. `count` may exceed LANES.
INLINE VecF load_partial(const float* from, Size count, float fill = 0) {
  return count >= LANES ? load(from) : load_tail(from, count, fill);
}

INLINE void store_partial(float* to, Size count, VecF v) {
  if (count >= LANES) {
    store(to, v);
  } else {
    store_tail(to, count, v);
  }
}

INLINE VecI lane_indices() {
  static constexpr std::int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<VecI>(indices);
}

// Exchanges the lanes that are `Distance` apart: one stage of a butterfly.
template <std::size_t Distance, class V, std::size_t... Lane>
INLINE V swap_lanes(V v, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(v, Vector<std::int32_t, sizeof...(Lane)>{Lane ^ Distance...});
#endif
}

// Alternates the lanes of a and b, starting from lane `First` of each.
template <std::size_t First, class V, std::size_t... Lane>
INLINE V interleave(V a, V b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, VecI{(First + Lane / 2 + Lane % 2 * LANES)...});
#endif
}

// Transposes a square of LANES by LANES in registers.
INLINE void transpose(VecF (&rows)[LANES]) {
  constexpr auto ALL_LANES = std::make_index_sequence<LANES>{};
  UNROLL
  for (Size stage = 1; stage < LANES; stage *= 2) {
    VecF interleaved[LANES];
    UNROLL
    for (Size i = 0; i < LANES / 2; ++i) {
      interleaved[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2], ALL_LANES);
      interleaved[2 * i + 1] = interleave<LANES / 2>(rows[i], rows[i + LANES / 2], ALL_LANES);
    }
    UNROLL
    for (Size i = 0; i < LANES; ++i) rows[i] = interleaved[i];
  }
}

// Combines all lanes in a fixed order, and leaves the result in each.
template <class V, std::size_t Distance = sizeof(V) / 8>
INLINE V reduce(V v, auto combine) {
  v = combine(v, swap_lanes<Distance>(v, std::make_index_sequence<sizeof(V) / 4>{}));
  if constexpr (Distance > 1) v = reduce<V, Distance / 2>(v, combine);
  return v;
}

template <class V>
INLINE auto reduce_sum(V v) {
  return reduce(v, [](V a, V b) INLINE_LAMBDA { return a + b; })[0];
}

INLINE float reduce_max(VecF v) {
  return reduce(v, [](VecF a, VecF b) INLINE_LAMBDA { return max(a, b); })[0];
}

}  // namespace longstride::ISA
