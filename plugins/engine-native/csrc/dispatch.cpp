// Finds out which kernels this CPU can run.
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include "isa/isa.h"

namespace native {
namespace {

#ifdef __x86_64__

bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

std::vector<Kernels> vector_kernels() {
  std::vector<Kernels> found;
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    // The bfloat16 product has been measured, at twice the rate of float32, only on AMD's cores.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
      found.push_back(avx512_kernels());
      found.back().name = "avx512_bf16";
      found.back().multiplies_bfloat16 = true;
    }
    found.push_back(avx512_kernels());
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    found.push_back(avx2_kernels());
  }
  return found;
}

#elif defined(__aarch64__)

std::vector<Kernels> vector_kernels() {
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return {};
  return {neon_kernels()};
}

#else

std::vector<Kernels> vector_kernels() { return {}; }

#endif

}  // namespace

const std::vector<Kernels>& supported_kernels() {
  // Never freed, since a step may still be running as the process exits.
  static const auto* const supported = [] {
    auto* found = new std::vector<Kernels>(vector_kernels());
    found->push_back(portable_kernels());
    return found;
  }();
  return *supported;
}

}  // namespace native
