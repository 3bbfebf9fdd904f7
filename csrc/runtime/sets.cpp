#include "runtime/sets.h"

namespace longstride {

// clang-format off
namespace portable { extern const Ops ops; }
namespace avx2 { extern const Ops ops; }
namespace avx512 { extern const Ops ops; }
namespace avx512_vnni_bf16 { extern const Ops ops; }
// clang-format on

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef LONGSTRIDE_X86
  // The compiler's test also asks whether the operating system saves the registers. All with AVX2 and FMA have F16C.
#define HAS __builtin_cpu_supports
  const bool has_avx2 = HAS("avx2") && HAS("fma");
#ifdef LONGSTRIDE_EMULATE
  const bool has_avx512 = has_avx2, has_dots = has_avx2;
#else
  const bool has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  const bool has_dots = has_avx512 && HAS("avx512vnni") && HAS("avx512bf16");
#endif
  if (has_dots) sets.push_back({"avx512_vnni_bf16", &avx512_vnni_bf16::ops});
  if (has_avx512) sets.push_back({"avx512", &avx512::ops});
  if (has_avx2) sets.push_back({"avx2", &avx2::ops});
#endif
  sets.push_back({"portable", &portable::ops});
  return sets;
}

}  // namespace longstride
