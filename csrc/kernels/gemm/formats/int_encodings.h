// What the codes and the header of each integer format mean.
//
// `pack` stores value + STORAGE_BIAS as a code of BITS bits. `decode` turns each byte of codes into weight / scale +
// OFFSET, which is unsigned, as x86's dot products need. Where dot products take signed bytes, a full byte has no
// OFFSET.
#pragma once

#include "kernels/gemm/formats/packing.h"

namespace longstride::ISA {

// A signed byte is stored with this added, so that it can be loaded as unsigned.
constexpr int SIGNED_BYTE_BIAS = 128;

INLINE VecF load_biased_bytes(const std::byte* bytes) { return to_float(load_u8_as_i32(bytes) - SIGNED_BYTE_BIAS); }

// The defaults, which an encoding may override.
struct EncodingDefaults {
  static constexpr bool HAS_ZERO_POINTS = false;
  static constexpr bool HAS_CODEBOOK = false;         // whether a code is an index into the weight's codebook
  static constexpr int NUM_SUB_SCALES = 0;            // a block's bytes for each column, which multiply its scales
  static constexpr bool MAY_LACK_SUB_SCALES = false;  // whether it also serves formats in which they are all 1
  static constexpr bool HAS_MINS = false;   // whether a second scale, times a sub-min, is the weight of code 0
  static constexpr int NUM_SUB_BLOCKS = 1;  // each has a sub-scale of its own

  static INLINE VecU decode(VecU codes, const Codebook*) { return codes; }

  // `bytes` points to a vector of the block's first sub-scales.
  static INLINE VecF load_sub_scales(const std::byte* bytes, int sub_block) {
    return load_biased_bytes(bytes + sub_block * PANEL_WIDTH);
  }
  static INLINE VecF load_sub_mins(const std::byte* bytes, int /*sub_block*/) { return load_sub_scales(bytes, 1); }
  static constexpr int SUB_SCALE_BIAS = SIGNED_BYTE_BIAS;
};

// Signed integers. A header is a float16 scale for each column, and then any zero points, a byte each.
template <int Bits, bool HasZeroPoints = false>
struct IntEncoding : EncodingDefaults {
  using Scale = std::uint16_t;
  static constexpr int BITS = Bits;
  static constexpr int DECODED_BITS = Bits;
  static constexpr int OFFSET = MULTIPLIES_BY_LANE && Bits == 8 ? 0 : 1 << (Bits - 1);
  static constexpr std::uint8_t STORAGE_BIAS = OFFSET;
  static constexpr bool HAS_ZERO_POINTS = HasZeroPoints;
  static constexpr Size SCALE_BYTES = PANEL_WIDTH * sizeof(Scale);
  static constexpr Size HEADER_BYTES = SCALE_BYTES + (HasZeroPoints ? PANEL_WIDTH : 0);

  static INLINE void write_header(std::byte* header, Size column, Scale scale, int zero_point) {
    store(header + column * sizeof(Scale), scale);
    if (HasZeroPoints) store(header + SCALE_BYTES + column, std::uint8_t(zero_point + SIGNED_BYTE_BIAS));
  }

  static INLINE VecF load_scales(const std::byte* header, int vector) {
    return Float16::load_panel(reinterpret_cast<const Scale*>(header), vector);
  }

  static INLINE VecF load_zero_points(const std::byte* header, int vector) {
    return load_biased_bytes(header + SCALE_BYTES + vector * LANES);
  }
};

template <int Bits>
using ZeroPointEncoding = IntEncoding<Bits, true>;

// INT4_AFFINE. A header is a word for each column: a float16 scale, whose low bits give way to the zero point.
struct AffineEncoding : IntEncoding<4> {
  static constexpr bool HAS_ZERO_POINTS = true;
  static constexpr std::uint16_t ZERO_POINT_MASK = 31;
  static constexpr float ZERO_POINT_STEP = 0.25f;
  static constexpr float LOWEST_ZERO_POINT = -0.5f;

  static INLINE auto load_words(const std::byte* header, int vector) {
    return load<Vector<Scale, LANES>>(header + vector * LANES * sizeof(Scale));
  }

  static INLINE VecF load_scales(const std::byte* header, int vector) {
    return half_to_float(load_words(header, vector) & Scale(~ZERO_POINT_MASK));
  }

  static INLINE VecF load_zero_points(const std::byte* header, int vector) {
    const VecF steps = to_float(VecI(widen_u16(load_words(header, vector) & ZERO_POINT_MASK)));
    return fma(steps, splat(ZERO_POINT_STEP), splat(LOWEST_ZERO_POINT));
  }
};

// GGUF's Q6_K: each half of a block has a sub-scale.
struct Q6KEncoding : IntEncoding<6> {
  static constexpr int NUM_SUB_SCALES = 2;
  static constexpr int NUM_SUB_BLOCKS = 2;
};

// GGUF's Q3_K, whose indices are its values plus OFFSET.
struct Q3KEncoding : IntEncoding<3> {
  static constexpr std::uint8_t STORAGE_BIAS = 0;
  static constexpr int NUM_SUB_SCALES = 2;
  static constexpr int NUM_SUB_BLOCKS = 2;
};

// GGUF's Q4_K and Q5_K, and without sub-scales Q4_1 and Q5_1. Values are unsigned. A header is a float16 scale for each
// column, and then a float16 min.
template <int Bits>
struct KQuantMinEncoding : IntEncoding<Bits> {
  using Base = IntEncoding<Bits>;
  struct Scale {
    std::uint16_t scale, min;
  };
  static constexpr std::uint8_t STORAGE_BIAS = 0;
  static constexpr int NUM_SUB_SCALES = 2;
  static constexpr bool MAY_LACK_SUB_SCALES = Bits > 2;
  static constexpr bool HAS_MINS = true;
  static constexpr Size HEADER_BYTES = 2 * Base::SCALE_BYTES;

  static INLINE void write_header(std::byte* header, Size column, Scale scale, int /*zero_point*/) {
    Base::write_header(header, column, scale.scale, 0);
    Base::write_header(header + Base::SCALE_BYTES, column, scale.min, 0);
  }

  static INLINE VecF load_mins(const std::byte* header, int vector) {
    return Base::load_scales(header + Base::SCALE_BYTES, vector);
  }
};

// GGUF's Q2_K: each half of a block has a byte, with its sub-scale in the low nibble and its sub-min in the high one.
struct Q2KEncoding : KQuantMinEncoding<2> {
  static constexpr int OFFSET = 0;
  static constexpr int NUM_SUB_BLOCKS = 2;
  static constexpr int SUB_SCALE_BIAS = 0;

  static INLINE VecF load_sub_scales(const std::byte* bytes, int sub_block) {
    return to_float(load_u8_as_i32(bytes + sub_block * PANEL_WIDTH) & 15);
  }
  static INLINE VecF load_sub_mins(const std::byte* bytes, int sub_block) {
    return to_float(load_u8_as_i32(bytes + sub_block * PANEL_WIDTH) >> 4);
  }
};

// Indices of 4 bits into a codebook of signed integers of `DecodedBits`. One byte shuffle looks up a whole vector. The
// codebook is an argument of the kernel, so formats that differ only in theirs share their code.
template <int DecodedBits, int NumSubBlocks>
struct CodebookEncoding : IntEncoding<4> {
  static constexpr int DECODED_BITS = DecodedBits;
  static constexpr int OFFSET = IntEncoding<DecodedBits>::OFFSET;
  static constexpr std::uint8_t STORAGE_BIAS = 0;
  static constexpr bool HAS_CODEBOOK = true;
  static constexpr int NUM_SUB_SCALES = NumSubBlocks;
  static constexpr int NUM_SUB_BLOCKS = NumSubBlocks;

  static INLINE VecU decode(VecU codes, const Codebook* codebook) { return lookup_bytes(codebook->entries, codes); }
};

// GGUF's IQ4_XS, and without sub-scales IQ4_NL.
struct IQ4Encoding : CodebookEncoding<8, 1> {
  static constexpr bool MAY_LACK_SUB_SCALES = true;
};

// NVFP4. A header is a float32 scale for each column, and a sub-scale is an e4m3 number that is not negative.
struct Nvfp4Encoding : CodebookEncoding<5, 2> {
  using Scale = float;
  static constexpr int SUB_SCALE_BIAS = 0;
  static constexpr Size HEADER_BYTES = PANEL_WIDTH * sizeof(Scale);

  static INLINE void write_header(std::byte* header, Size column, Scale scale, int /*zero_point*/) {
    store(header + column * sizeof(Scale), scale * WIDEN_SCALE<Float8>);
  }

  static INLINE VecF load_scales(const std::byte* header, int vector) { return load(header + vector * sizeof(VecF)); }

  static INLINE VecF load_sub_scales(const std::byte* bytes, int sub_block) {
    return Float8::widen(reinterpret_cast<const Float8::Storage*>(bytes + sub_block * PANEL_WIDTH));
  }
};

// MXFP4, whose e2m1 values are integers when doubled. A header is an e8m0 exponent for each column.
struct Mxfp4Encoding : EncodingDefaults {
  using Scale = std::uint8_t;
  static constexpr int BITS = 4;
  static constexpr int DECODED_BITS =
      4;  // nearly 5, but its largest byte of 24 still fits 16-bit sums of a whole block
  static constexpr int OFFSET = 12;
  static constexpr std::uint8_t STORAGE_BIAS = 0;
  static constexpr Size HEADER_BYTES = PANEL_WIDTH;

  // The table holds 2 * value + OFFSET.
  static INLINE VecU decode(VecU codes, const Codebook*) {
    return lookup_bytes(ByteTable{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}, codes);
  }

  static INLINE void write_header(std::byte* header, Size column, Scale scale, int /*zero_point*/) {
    store(header + column, scale);
  }

  static INLINE VecF load_scales(const std::byte* header, int vector) {
    return VecF(load_u8_as_i32(header + vector * LANES) << 23) * 0.5f;
  }
};

}  // namespace longstride::ISA
