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
//   BLOCK_BYTES, HEADER_BYTES
//   write_block, write_header    these store one column's part of a block and of a header
//   read_block                   dequantizes one column of a block
//   Activations                  BLOCK_K activations of one row, in the form that the microkernel multiplies
//   Activations::BITS            the precision of each
//   PackedBlock, DecodedBlock    the microkernel's views of a block: as it is stored, and decoded once for many rows
//   MAX_TILE_ROWS, microkernel   adds a block times that many rows at most to their sums, which are
//   [rows][PANEL_WIDTH];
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
  const Codebook* codebook;
};

// Steps through the offsets in a panel of each block and of its header.
template <class Packing>
struct BlockCursor {
  const Size blocks_per_group;
  Size values_offset = Packing::HEADER_BYTES;
  Size header_offset = 0;
  Size blocks_left_in_group = blocks_per_group;
  Codebook codebook;

  INLINE explicit BlockCursor(const Weight& weight) : blocks_per_group(weight.group_size / BLOCK_K) {
    if constexpr (requires { requires Packing::HAS_CODEBOOK; }) {
      codebook = {load<ByteTable>(weight.codebook) + std::uint8_t(Packing::OFFSET), weight.codebook_unit};
    }
  }

  INLINE BlockPointer block_in(const std::byte* panel) const {
    return {panel + values_offset, panel + header_offset, &codebook};
  }

  INLINE void advance() {
    values_offset += Packing::BLOCK_BYTES;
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
