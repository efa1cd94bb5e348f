// The multiply-and-add steps that dot products are made of: in floats, in pairs of bfloat16, and in
// pairs of 16-bit integers.
#pragma once

#include "simd.h"

namespace ISA {

// With bfloat16 dot products, a lane holds two neighbouring terms of a sum, and whatever multiplies
// a bfloat16 value is rounded to bfloat16 too.
#if defined(__AVX512BF16__)
constexpr bool kHasBFloatDot = true;
#else
constexpr bool kHasBFloatDot = false;
#endif

// This many terms of type T share a lane.
template <class T>
constexpr int kTermsPerLane = kHasBFloatDot && std::is_same_v<T, BFloat> ? 2 : 1;

// This is the type of the values that multiply a T.
template <class T>
using Factor = std::conditional_t<kTermsPerLane<T> == 2, BFloat, float>;

// Loads a vector of terms, in the form that `add_products` takes.
template <class T>
INLINE Vec load_terms(const T* from) {
  if constexpr (kTermsPerLane<T> == 2) {
    return read<Vec>(from);
  } else {
    return load(from);
  }
}

// Adds the products of each lane's terms and factors to that lane of `sum`.
template <class T>
INLINE Vec add_products(Vec terms, Vec factors, Vec sum) {
#if defined(__AVX512BF16__)
  if constexpr (kTermsPerLane<T> == 2) {
    return _mm512_dpbf16_ps(sum, (__m512bh)terms, (__m512bh)factors);
  }
#endif
  return mul_add(terms, factors, sum);
}

// Returns the first of the two bfloat16 values in each lane, as a float.
INLINE Vec first_of_pairs(Bits pairs) {
  return (Vec)(pairs << 16);
}

// Returns the second of the two bfloat16 values in each lane, as a float.
INLINE Vec second_of_pairs(Bits pairs) {
  return (Vec)(pairs & 0xffff0000);
}

// Loads 2 * kLanes int8 values as 16-bit integers, two neighbours to a lane.
INLINE Ints load_pairs(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from));
#else
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));
  return (Ints) __builtin_convertvector(read<Bytes>(from), Pairs);
#endif
}

// Adds both products of each lane's two 16-bit integers to that lane of `sum`. The sums are exact.
INLINE Ints add_pair_products(Ints a, Ints b, Ints sum) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
  return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  return sum + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const Ints a_low = (Ints)((Bits)a << 16) >> 16;
  const Ints b_low = (Ints)((Bits)b << 16) >> 16;
  return sum + a_low * b_low + (a >> 16) * (b >> 16);
#endif
}

// Bytes are multiplied twice as fast as 16-bit integers, where the CPU can do it. Without VNNI a
// lane then holds two 16-bit sums, which may wrap around as long as each ends within its range.
#if defined(__AVX2__)
constexpr bool kHasByteProducts = true;
#else
constexpr bool kHasByteProducts = false;
#endif
#if defined(__AVX512VNNI__)
constexpr bool kByteSumsAreSplit = false;
#else
constexpr bool kByteSumsAreSplit = true;
#endif

#if defined(__AVX2__)
// Keeps the compiler from regrouping a chain of sums, for which it would run out of registers.
INLINE Ints in_order(Ints sum) {
  asm("" : "+v"(sum));
  return sum;
}
#endif

// Adds the four products of each lane's unsigned bytes, which are below 128, and its signed ones.
INLINE Ints add_quad_products(Ints unsigned_bytes, [[maybe_unused]] Ints signed_bytes, Ints sum) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
#elif defined(__AVX512F__)
  const __m512i products = _mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
  return in_order((Ints)_mm512_add_epi16((__m512i)sum, products));
#elif defined(__AVX2__)
  const __m256i products = _mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
  return in_order((Ints)_mm256_add_epi16((__m256i)sum, products));
#else
  __builtin_trap();
#endif
}

// Returns a sum of such products as floats.
INLINE Vec finish_quad_products(Ints sum) {
  constexpr int kPairOfOnes = 0x00010001;
  const Ints whole = kByteSumsAreSplit ? add_pair_products(sum, Ints{} + kPairOfOnes, Ints{}) : sum;
  return __builtin_convertvector(whole, Vec);
}

// Where integer products are faster than float ones and the CPU has no bfloat16 ones, they multiply
// bfloat16 weights too.
#if defined(__AVX512F__) ? defined(__AVX512VNNI__) && !defined(__AVX512BF16__) : defined(__AVX2__)
constexpr bool kBFloatAsIntegers = true;

// Loads 2 * kLanes bfloat16 values as 16-bit counts of some unit, two neighbours to a lane.
// `rounder` is kRounder units: adding it leaves a value's whole units in the low 16 bits.
INLINE Ints load_pairs(const BFloat* from, Vec rounder) {
  const Bits pairs = read<Bits>(from);
  const Vec first = first_of_pairs(pairs) + rounder;
  const Vec second = second_of_pairs(pairs) + rounder;
#if defined(__AVX512F__)
  constexpr uint64_t kHighBytes = 0xcccccccccccccccc;
  const __m512i low_to_high = _mm512_set4_epi32(0x0d0c0000, 0x09080000, 0x05040000, 0x01000000);
  return (Ints)_mm512_mask_shuffle_epi8((__m512i)first, kHighBytes, (__m512i)second, low_to_high);
#else
  constexpr int kHighHalves = 0xaa;
  return (Ints)_mm256_blend_epi16((__m256i)first, (__m256i)((Bits)second << 16), kHighHalves);
#endif
}
#else
constexpr bool kBFloatAsIntegers = false;

// This is never called. It is declared so that the templates which name it compile.
Ints load_pairs(const BFloat* from, Vec rounder);
#endif

}  // namespace ISA
