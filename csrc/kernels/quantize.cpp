// Mirrors `weights.quantize`.
#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace longstride::ISA {

void quantize(Worker& worker, const std::byte* values, Format from, Size groups, Format to, std::int8_t* codes,
              std::uint16_t* scales) {
  const float limit = to == Format::INT8 ? 128 : to == Format::INT6 ? 32 : 8;
  with_element(from, [&]<class Element>(Element) {
    for_share(worker, groups, [&](Size g) {
      float x[GROUP], peak = 0;
      for (Size i = 0; i < GROUP; i += LANES)
        store(x + i, Element::widen(reinterpret_cast<const typename Element::Bits*>(values) + g * GROUP + i));
      for (float v : x) peak = __builtin_fabsf(v) > __builtin_fabsf(peak) ? v : peak;
      const auto half = to_halves(splat(to == Format::INT8 ? __builtin_fabsf(peak) / 127 : peak / -limit));
      const F scale = from_halves(half);
      scales[g] = half[0];
      for (Size i = 0; i < GROUP; i += LANES) {
        const F v =
            -max(-max(scale != 0 ? load(x + i) / scale : F{}, splat(limit == 128 ? -127 : -limit)), splat(1 - limit));
        store(codes + g * GROUP + i, __builtin_convertvector(I(v + ROUNDER), Vector<std::int8_t, LANES>));
      }
    });
  });
}

}  // namespace longstride::ISA
