// This instruction set's table of kernels.
#include "kernels/common/kernel.h"
#include "kernels/gemm/packed_weight.h"

// An instruction set that only adds dot products has its own kernels for weights, and takes the rest from ISA_BASE.
namespace longstride::ISA_BASE {
#define DECLARE_OP(name) signature::name name;
LONGSTRIDE_OTHER_OPS(DECLARE_OP)
#undef DECLARE_OP
}  // namespace longstride::ISA_BASE

namespace longstride::ISA {

#define OWN_OP(name) name,
#define BASE_OP(name) ISA_BASE::name,
extern constinit const OpTable ops{PANEL_WIDTH, packed_weight_bytes, activation_bits,
                                   LONGSTRIDE_WEIGHT_OPS(OWN_OP) LONGSTRIDE_OTHER_OPS(BASE_OP)};
#undef BASE_OP
#undef OWN_OP

}  // namespace longstride::ISA
