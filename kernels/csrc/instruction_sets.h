// Finds out which builds of the kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

namespace ISA {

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
#if defined(HAS_AVX512_BF16)
  if (vnni && __builtin_cpu_supports("avx512bf16")) {
    names.push_back("avx512_bf16");
  }
#endif
  if (vnni) {
    names.push_back("avx512_vnni");
  }
  if (avx512) {
    names.push_back("avx512");
  }
  if (avx2) {
    names.push_back("avx2");
  }
#endif
  names.push_back("portable");
  return names;
}

}  // namespace ISA
