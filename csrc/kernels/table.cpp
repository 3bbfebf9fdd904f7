// This instruction set's table of kernels.
#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace longstride::ISA {

#define X(name) name,
extern const Ops ops{PANEL, weight_bytes, LONGSTRIDE_OPS(X)};
#undef X

}  // namespace longstride::ISA
