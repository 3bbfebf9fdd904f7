// What a weight format is.
//
// A matrix is a run of panels of PANEL outputs, and a panel a run of blocks of GROUP inputs. Blocks that share scales
// follow a header, which holds those and any zeros. In a gated matrix a panel's first vector is the gate and its second
// the up projection. Padding is zero. Experts lie one after another. A format gives:
//
//   Value, Scale      what `pack` takes
//   BYTES, HEADER     the sizes of a block and of a header
//   write, read       one output's part of a block; `write_header` its part of a header
//   Input, encode     one row's group of activations, in the form that `tile` multiplies
//   Packed, Expanded  views of a block: as it is, and decoded once for many rows
//   ROWS, tile        adds the product of a block and up to ROWS rows to their sums, which are [rows][PANEL];
//                     meanwhile it advances a prefetcher, if it has one, by `pace`
#pragma once

#include "kernels/tile.h"

namespace longstride::ISA {

struct Stored {
  const std::byte *values, *header;
};

// The offsets in a panel of each block in turn, and of its header.
template <class Packing>
struct Walk {
  const Size sharing;  // blocks for each header
  Size values = Packing::HEADER, header = 0, left = sharing;

  INLINE explicit Walk(const Weight& weight) : sharing(weight.group / GROUP) {}
  INLINE Stored in(const std::byte* panel) const { return {panel + values, panel + header}; }
  INLINE void advance() {
    values += Packing::BYTES;
    if (Packing::HEADER && --left == 0) header = values, values += Packing::HEADER, left = sharing;
  }
};

}  // namespace longstride::ISA
