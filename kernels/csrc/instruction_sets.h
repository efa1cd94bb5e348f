// Finds out which builds of the kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ISA {

#if defined(__x86_64__)
// Not every compiler that builds these instructions has a name for them in __builtin_cpu_supports.
inline bool has_avx_vnni() {
  unsigned features, unused;
  return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
}
#elif defined(HAS_NEON_DOT)
inline bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;  // every Mac with an Arm CPU has it
#else
  return false;
#endif
}
#endif

// Returns the names of the instruction sets that this CPU runs, best first. Only the portable
// module is safe to ask.
inline std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni) {
    names.push_back("avx512_vnni");
  }
  if (avx512) {
    names.push_back("avx512");
  }
#if defined(HAS_AVX_VNNI)
  if (avx2 && has_avx_vnni()) {
    names.push_back("avx_vnni");
  }
#endif
  if (avx2) {
    names.push_back("avx2");
  }
#elif defined(HAS_NEON_DOT)
  if (has_dot_product()) {
    names.push_back("neon_dot");
  }
#endif
  names.push_back("portable");
  return names;
}

}  // namespace ISA
