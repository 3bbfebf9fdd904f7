// What the weights and the activations of an integer GEMM agree on: the order of their bytes, and how they multiply.
//
// A *quad* is a 32-bit word that holds four of a block's inputs, one in each byte. Quad i has inputs i, i + 8, i + 16
// and i + 24, so that neither operand needs a shuffle. One dot-product instruction multiplies one quad.
#pragma once

#include "kernels/gemm/formats/packing.h"

namespace longstride::ISA {

constexpr int NUM_QUADS = BLOCK_K / 4;

// Vectors with a lane for each quad, or for as many as fit in a register.
constexpr Size QUAD_LANES = min(LANES, NUM_QUADS);
using QuadVecF = Vector<float, QUAD_LANES>;
using QuadVecI = Vector<std::int32_t, QUAD_LANES>;
using QuadVecU = Vector<std::uint32_t, QUAD_LANES>;

using FourQuads = Vector<std::uint32_t, 4>;
using VecU16 = Vector<std::uint16_t, 2 * LANES>;

// For a block of two sub-blocks: trades bytes so that the first four quads hold the first 16 inputs, and the last four
// hold the others. A second call trades them back.
INLINE void regroup_by_sub_block(void* quads) {
  auto* halves = static_cast<FourQuads*>(quads);
  const FourQuads low = load<FourQuads>(halves);
  const FourQuads high = load<FourQuads>(halves + 1);
  store(halves, (low & 0xffff) | high << 16);
  store(halves + 1, low >> 16 | (high & 0xffff0000));
}

// How this instruction set multiplies an encoding.
template <class Encoding>
struct IntArithmetic {
#ifdef ISA_INT8_DOT
  static constexpr bool INT16_ACTIVATIONS = false;
  static constexpr bool INT16_SUMS = false;
#else
  // Two products of full bytes overflow 16 bits, so weights of 8 bits take 16-bit activations, which cost no more than
  // a work-around would.
  static constexpr bool INT16_ACTIVATIONS = Encoding::DECODED_BITS == 8;
  // Sixteen products with weights of up to 5 bits fit in 16 bits, and so do eight with weights of 6.
  static constexpr bool INT16_SUMS = Encoding::DECODED_BITS <= 4 + Encoding::NUM_SUB_BLOCKS;
#endif

  // The multiplications that a block takes. With 16-bit activations, the even bytes of all quads come first.
  static constexpr int NUM_STEPS = INT16_ACTIVATIONS ? 2 * NUM_QUADS : NUM_QUADS;

  // Winograd's trick ("A New Algorithm for Inner Product", 1968) halves the multiplications. With weights a and b,
  //   a x + b y = (a + y) (b + x) - a b - x y,
  // where a b is found once for a block, and x y once for a row. In integers it is exact.
  static constexpr bool USE_WINOGRAD = INT16_ACTIVATIONS && ADD_IS_FASTER_THAN_MULTIPLY;

  // Whether a result needs a term of the activations' sum.
  static constexpr bool NEEDS_ACTIVATION_SUM = Encoding::HAS_ZERO_POINTS || Encoding::HAS_MINS;
};

}  // namespace longstride::ISA
