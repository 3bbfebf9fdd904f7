// The AMX set's products over portable vectors and the model of the tiles, for test_amx.py.
#define LONGSTRIDE_EMULATE
#define ISA modelled
#define ISA_HEADER "simd/portable.h"
#define ISA_LANES 16
#define ISA_BYTE_DOT
#define ISA_BFLOAT_DOT
#define ISA_TILES

#include "simd/vector.h"

// Inlining and unrolling vectors that the machine lacks would take minutes to compile.
#undef INLINE
#undef INLINED
#undef UNROLL
#define INLINE inline
#define INLINED
#define UNROLL

namespace longstride::ISA {

I dot_bytes(I sum, I a, I b) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xff) * (I(U(b) << (24 - shift)) >> 24);
  return sum;
}

F dot_bfloats(F sum, I a, I b);  // never called: bfloat16 always takes the tiles

}  // namespace longstride::ISA

#include "kernels/experts.cpp"
#include "kernels/linear.cpp"
#include "kernels/pack.cpp"
#include "kernels/product.cpp"
#include "runtime/team.cpp"

using namespace longstride;
using namespace longstride::ISA;

extern "C" {

const Ops* table() {
  static Ops ops{PANEL, weight_bytes};
  ops.pack = pack, ops.unpack = unpack, ops.linear = linear, ops.fused_moe = fused_moe;
  return &ops;
}

void configure(const void* bytes) { load_tile_config(load<TileConfig>(bytes)); }
void configuration(void* bytes) { store_tile_config(*static_cast<TileConfig*>(bytes)); }
void multiply_first_tiles() { dot_byte_tiles<0, 1, 2>(); }
}
