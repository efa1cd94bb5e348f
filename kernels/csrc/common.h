// The compiler hints, constants and integer helpers that every kernel uses.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace ISA {

constexpr int kCacheLine = 64;  // bytes
constexpr int kLineFloats = kCacheLine / sizeof(float);
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowestFloat = std::numeric_limits<float>::lowest();

// Returns a / b, rounded up.
constexpr int ceil_div(int a, int b) {
  return (a + b - 1) / b;
}

// Returns the least multiple of b that is at least a.
constexpr int round_up(int a, int b) {
  return ceil_div(a, b) * b;
}

// Reads the bytes at an address of any alignment as a T.
template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Calls body with a flag as a constant.
template <class Body>
INLINE void with_flag(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// Starts to bring a cache line into L2, to be read soon. The address need not be valid.
INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, /*rw=*/0, /*locality=*/2);
}

}  // namespace ISA
