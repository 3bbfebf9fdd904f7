// How a weight matrix is packed, and what a weight format must provide.
//
// A matrix is a run of *panels* of PANEL_WIDTH output features, and a panel is a run of *blocks* of BLOCK_K input
// features. The blocks of one quantization group follow a *header*, which holds their scales and any zero points. In a
// gated matrix, a panel's first vector is the gate and its second is the up projection. Padding is zero. Experts lie
// one after another.
//
// A format is a struct, called a *packing*, with these members:
//
//   Value, Scale                 the types that `pack` takes
//   VALUES_PER_BLOCK             how many of those values one column of a block takes
//   BLOCK_BYTES, HEADER_BYTES    the first is an upper bound
//   Reader                       gives a weight's exact `block_bytes`, and makes a BlockPointer for each block
//   write_block, write_header    these store one column's part of a block and of a header
//   read_block                   dequantizes one column of a block
//   Activations                  BLOCK_K activations of one row, in the form that the microkernel multiplies
//   Activations::BITS            the precision of each
//   PackedBlock, DecodedBlock    the microkernel's views of a block: as it is stored, and decoded once for many rows
//   MAX_TILE_ROWS, microkernel   adds a block times that many rows at most to their sums, of [rows][PANEL_WIDTH];
//                                meanwhile it advances a prefetcher, if it has one, by `prefetch_bytes`
#pragma once

#include "kernels/common/microkernel.h"

namespace longstride::ISA {

constexpr Size BLOCK_K = GROUP_SIZE;

// A weight's codebook, in the form that the microkernel multiplies: an entry less the encoding's OFFSET, times `unit`.
struct Codebook {
  ByteTable entries;
  float unit;
};

struct BlockPointer {
  const std::byte* values;
  const std::byte* header;
  const std::byte* sub_scales = nullptr;
  const Codebook* codebook = nullptr;
};

// The Reader of a format whose blocks all have one size, and need nothing but their header.
template <Size BlockBytes>
struct PlainReader {
  static INLINE Size block_bytes(const Weight&) { return BlockBytes; }
  INLINE explicit PlainReader(const Weight&) {}
  INLINE BlockPointer read(const std::byte* values, const std::byte* header) const { return {values, header}; }
};

// Steps through the offsets in a panel of each block and of its header.
template <class Packing>
struct BlockCursor {
  const Size blocks_per_group;
  const Size block_bytes;
  Size values_offset = Packing::HEADER_BYTES;
  Size header_offset = 0;
  Size blocks_left_in_group = blocks_per_group;

  INLINE explicit BlockCursor(const Weight& weight)
      : blocks_per_group(weight.group_size / BLOCK_K), block_bytes(Packing::Reader::block_bytes(weight)) {}

  INLINE BlockPointer block_in(const std::byte* panel, typename Packing::Reader& reader) const {
    return reader.read(panel + values_offset, panel + header_offset);
  }

  INLINE void advance() {
    values_offset += block_bytes;
    if constexpr (Packing::HEADER_BYTES > 0) {
      --blocks_left_in_group;
      if (blocks_left_in_group == 0) {
        header_offset = values_offset;
        values_offset += Packing::HEADER_BYTES;
        blocks_left_in_group = blocks_per_group;
      }
    }
  }
};

}  // namespace longstride::ISA
