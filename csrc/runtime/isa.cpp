#include "runtime/isa.h"

#ifdef LONGSTRIDE_X86
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace longstride {

// clang-format off
namespace portable { extern const OpTable ops; }
namespace neon { extern const OpTable ops; }
namespace avx2 { extern const OpTable ops; }
namespace avx2_vnni { extern const OpTable ops; }
namespace avx512 { extern const OpTable ops; }
namespace avx512_vnni { extern const OpTable ops; }
namespace avx512_vnni_bf16 { extern const OpTable ops; }
namespace amx { extern const OpTable ops; }
// clang-format on

namespace {

#ifdef LONGSTRIDE_X86
#ifdef LONGSTRIDE_EMULATE
constexpr bool EMULATED = true;
#else
constexpr bool EMULATED = false;
#endif

// Leaf 7 of CPUID. Some compilers' __builtin_cpu_supports does not know the features that we read from it.
struct ExtendedFeatures {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit ExtendedFeatures(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

[[maybe_unused]] bool has_avx_vnni() {
  constexpr unsigned AVX_VNNI = 1 << 4;
  return ExtendedFeatures(1).eax & AVX_VNNI;
}

// Linux kills a process that uses AMX without asking. It refuses before 5.16, and if a signal stack is too small.
[[maybe_unused]] bool request_amx() {
#ifdef __linux__
  constexpr unsigned AMX_BF16 = 1 << 22;
  constexpr unsigned AMX_TILE = 1 << 24;
  constexpr unsigned AMX_INT8 = 1 << 25;
  constexpr unsigned REQUIRED = AMX_BF16 | AMX_TILE | AMX_INT8;
  if ((ExtendedFeatures(0).edx & REQUIRED) != REQUIRED) return false;

  constexpr long REQUEST_PERMISSION = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr long TILE_DATA = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
  return false;
#endif
}
#elif defined(LONGSTRIDE_ARM)
// The NEON kernels are compiled for all of Armv8.1's and 8.2's instructions, which every core with dotprod has.
bool has_dotprod() {
#ifdef __linux__
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  int supported = 0;
  std::size_t size = sizeof supported;
  const int status = sysctlbyname("hw.optional.arm.FEAT_DotProd", &supported, &size, nullptr, 0);
  return status == 0 && supported;
#else
  return false;
#endif
}
#endif

}  // namespace

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
#ifdef LONGSTRIDE_X86
  // The compiler's test also asks whether the operating system saves the registers. AVX2 and FMA imply F16C.
#define HAS(feature) (EMULATED || __builtin_cpu_supports(feature))
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  const bool has_vnni = has_avx512 && HAS("avx512vnni");
  const bool has_bf16 = has_vnni && HAS("avx512bf16");
#undef HAS

#ifdef LONGSTRIDE_RECENT_X86
  const bool may_use_amx = has_bf16 && (EMULATED || request_amx());
  if (may_use_amx) isas.push_back({"amx", &amx::ops});
#endif
  if (has_bf16) isas.push_back({"avx512_vnni_bf16", &avx512_vnni_bf16::ops});
  if (has_vnni) isas.push_back({"avx512_vnni", &avx512_vnni::ops});
  if (has_avx512) isas.push_back({"avx512", &avx512::ops});
#ifdef LONGSTRIDE_RECENT_X86
  if (has_avx2 && (EMULATED || has_avx_vnni())) isas.push_back({"avx2_vnni", &avx2_vnni::ops});
#endif
  if (has_avx2) isas.push_back({"avx2", &avx2::ops});
#elif defined(LONGSTRIDE_ARM)
  if (has_dotprod()) isas.push_back({"neon", &neon::ops});
#endif
  isas.push_back({"portable", &portable::ops});
  return isas;
}

}  // namespace longstride
