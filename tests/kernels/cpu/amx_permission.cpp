// Prints the instruction sets that are chosen on a processor with every feature, for test_amx.py. The argument is the
// kernel's reply to the request for AMX: an error number, 0, or "real" to ask this machine's kernel.
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

const char* kernel_reply;

long fake_syscall(long number, long request, long feature) {
  std::printf("syscall %ld %#lx %ld\n", number, request, feature);
  if (std::strcmp(kernel_reply, "real") == 0) return syscall(number, request, feature);
  errno = std::atoi(kernel_reply);
  return errno ? -1 : 0;
}

#define LONGSTRIDE_X86
#define LONGSTRIDE_RECENT_X86
#define __builtin_cpu_supports(feature) true
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
#define syscall fake_syscall
#include "runtime/isa.cpp"

namespace longstride {
const OpTable portable::ops{};
const OpTable avx2::ops{};
const OpTable avx2_vnni::ops{};
const OpTable avx512::ops{};
const OpTable avx512_vnni::ops{};
const OpTable avx512_vnni_bf16::ops{};
const OpTable amx::ops{};
}  // namespace longstride

int main(int, char** argv) {
  kernel_reply = argv[1];
  for (const auto& isa : longstride::supported_isas()) std::puts(isa.name.c_str());
}
