// The AMX kernels, compiled over portable vectors and the emulation of the tile instructions, for test_amx.py.
#define LONGSTRIDE_EMULATE
#define ISA emulated_amx
#define ISA_BASE emulated_amx
#define ISA_HEADER "simd/portable.h"
#define ISA_LANES 16
#define ISA_INT8_DOT
#define ISA_BF16_DOT
#define ISA_AMX

#include "simd/vector.h"

namespace longstride::ISA {

VecI dot_int8(VecI sum, VecI a, VecI b) {
  for (int shift = 0; shift < 32; shift += 8) {
    const VecI unsigned_bytes = a >> shift & 0xff;
    const VecI signed_bytes = VecI(VecU(b) << (24 - shift)) >> 24;
    sum += unsigned_bytes * signed_bytes;
  }
  return sum;
}

VecF dot_bf16(VecF sum, VecI a, VecI b);  // never called: bfloat16 always takes the tiles

}  // namespace longstride::ISA

#include "kernels/gemm/gemm.cpp"
#include "kernels/gemm/gemm_in_halves.cpp"
#include "kernels/gemm/linear.cpp"
#include "kernels/gemm/pack.cpp"
#include "kernels/gemm/pack_activations.cpp"
#include "kernels/lora/lora.cpp"
#include "kernels/moe/fused_experts.cpp"
#include "runtime/thread_pool.cpp"

using namespace longstride;
using namespace longstride::ISA;

extern "C" {

const OpTable* op_table() {
  static const OpTable ops{.panel_width = PANEL_WIDTH,
                           .packed_weight_bytes = packed_weight_bytes,
                           .pack = pack,
                           .unpack = unpack,
                           .linear = linear,
                           .fused_experts = fused_experts};
  return &ops;
}

void set_tile_config(const void* bytes) { load_tile_config(load<TileConfig>(bytes)); }
void get_tile_config(void* bytes) { store_tile_config(*static_cast<TileConfig*>(bytes)); }
void multiply_first_tiles() { dot_int8_tiles<0, 1, 2>(); }
}
