// The multiply-and-add steps that dot products are made of: in floats, in pairs of 16-bit integers,
// and in quads of bytes. Integer sums are exact, so each instruction set takes them its own way.
#pragma once

#include "simd.h"

namespace ISA {

// These are vectors with a pair of integers in each lane, or a quad of bytes.
typedef int16_t Pairs __attribute__((vector_size(sizeof(Ints))));
typedef uint8_t Bytes __attribute__((vector_size(sizeof(Ints))));

// Returns the first of the two bfloat16 values in each lane, as a float.
INLINE Vec first_of_pairs(Bits pairs) {
  return (Vec)(pairs << 16);
}

// Returns the second of the two bfloat16 values in each lane, as a float.
INLINE Vec second_of_pairs(Bits pairs) {
  return (Vec)(pairs & 0xffff0000);
}

// Returns a vector with the same 16 bytes in each of its parts of that size.
INLINE Bits repeated(const uint8_t* bytes) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(bytes));
#elif defined(__AVX2__)
  return (Bits)_mm256_broadcastsi128_si256(read<__m128i>(bytes));
#else
  return read<Bits>(bytes);
#endif
}

// Replaces each index, which is below 16, with that byte of the same 16 bytes of `from`.
INLINE Bits shuffle_bytes(Bits from, Bits indices) {
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8((__m512i)from, (__m512i)indices);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8((__m256i)from, (__m256i)indices);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8((uint8x16_t)from, (uint8x16_t)indices);
#else
  Bytes bytes = (Bytes)indices;
  for (size_t i = 0; i < sizeof bytes; i++) {
    bytes[i] = ((Bytes)from)[bytes[i]];
  }
  return (Bits)bytes;
#endif
}

// Returns the first or the second integer of each pair, twice.
INLINE Ints twice(Ints pairs, int which) {
  static constexpr uint8_t kIndices[2][16] = {
      {0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13},
      {2, 3, 2, 3, 6, 7, 6, 7, 10, 11, 10, 11, 14, 15, 14, 15},
  };
  return (Ints)shuffle_bytes((Bits)pairs, repeated(kIndices[which]));
}

// Returns the first and third bytes of each lane, or else its second and fourth, as a pair.
INLINE Ints alternate_bytes(Ints quads, int which) {
  typedef uint16_t Halves __attribute__((vector_size(sizeof(Ints))));
  return (Ints)(which ? (Halves)quads >> 8 : (Halves)quads & 255);
}

// Loads 2 * kLanes int8 values as 16-bit integers, two neighbours to a lane.
INLINE Ints load_pairs(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from));
#else
  typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
  return (Ints) __builtin_convertvector(read<Narrow>(from), Pairs);
#endif
}

// Keeps the compiler from regrouping a chain of sums, for which it would run out of registers.
INLINE Ints in_order(Ints sum) {
#if defined(__x86_64__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// Adds both products of each lane's two 16-bit integers to that lane of `sum`.
INLINE Ints add_pair_products(Ints a, Ints b, Ints sum) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
  return in_order(sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(__AVX2__)
  return in_order(sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#elif defined(__x86_64__)
  return in_order(sum + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b));
#elif defined(__aarch64__)
  const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return sum + (Ints)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#else
  const Ints a_low = (Ints)((Bits)a << 16) >> 16;
  const Ints b_low = (Ints)((Bits)b << 16) >> 16;
  return sum + a_low * b_low + (a >> 16) * (b >> 16);
#endif
}

// A lane holds one float, or this many neighbouring integer terms of a sum.
template <class T>
constexpr int kTermsPerLane = std::is_integral_v<T> ? 2 : 1;

// This is the type of a vector of sums of such terms.
template <class T>
using Sums = std::conditional_t<std::is_integral_v<T>, Ints, Vec>;

// Loads a vector of terms, in the form that `add_products` takes.
template <class T>
INLINE Sums<T> load_terms(const T* from) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return load_pairs(from);
  } else if constexpr (std::is_same_v<T, int16_t>) {
    return read<Ints>(from);
  } else {
    return load(from);
  }
}

// Adds each lane's products with the float at `factor` to that lane of `sum`.
INLINE Vec add_products(Vec terms, const void* factor, Vec sum) {
  return mul_add(terms, splat(read<float>(factor)), sum);
}

// Does the same with a pair of 16-bit integers.
INLINE Ints add_products(Ints terms, const void* factor, Ints sum) {
  return add_pair_products(terms, Ints{} + read<int32_t>(factor), sum);
}

// Adds one factor of each row, times two vectors of terms, to the rows' sums. The rows' factors are
// `Stride` bytes apart.
template <int Stride, int Height, class V>
INLINE void add_to_rows(V (&sums)[Height][2], const void* factors, V left, V right) {
  UNROLL
  for (int row = 0; row < Height; row++) {
    const char* factor = static_cast<const char*>(factors) + row * Stride;
    sums[row][0] = add_products(left, factor, sums[row][0]);
    sums[row][1] = add_products(right, factor, sums[row][1]);
  }
}

// Bytes are multiplied twice as fast as pairs, or more, where the CPU can do it.
enum class ByteProducts {
  none,
  split,           // codes are unsigned, and a lane holds two 16-bit sums
  unsigned_codes,  // VNNI
  signed_codes     // Arm's dot product
};

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
constexpr ByteProducts kByteProducts = ByteProducts::unsigned_codes;
#elif defined(__AVX2__)
constexpr ByteProducts kByteProducts = ByteProducts::split;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr ByteProducts kByteProducts = ByteProducts::signed_codes;
#else
constexpr ByteProducts kByteProducts = ByteProducts::none;
#endif

// Adds the four products of each lane's codes and the four `inputs` to that lane of `sum`.
INLINE Ints add_quad_products([[maybe_unused]] Ints codes, const int8_t* inputs, Ints sum) {
  [[maybe_unused]] const Ints x = Ints{} + read<int32_t>(inputs);
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
#elif defined(__AVX512F__)
  return in_order((Ints)((Pairs)sum + (Pairs)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x)));
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)x);
#elif defined(__AVX2__)
  return in_order((Ints)((Pairs)sum + (Pairs)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
#else
  __builtin_trap();
#endif
}

// Does the same for any unsigned codes, on any CPU. The inputs come in the order 0, 2, 1, 3.
INLINE Ints add_quad_products(Ints codes, const int16_t* inputs, Ints sum) {
  sum = add_products(alternate_bytes(codes, 0), inputs, sum);
  return add_products(alternate_bytes(codes, 1), inputs + 2, sum);
}

// Adds a sum of quad products with inputs of type T, times a scale that is given twice, to `total`.
template <class T>
INLINE Ints add_scaled_quads(Ints sum, Ints scales, Ints total) {
  if constexpr (kByteProducts == ByteProducts::split && sizeof(T) == 1) {
    return add_pair_products(sum, scales, total);
  } else {
    return (Ints)((Bits)total + (Bits)sum * (Bits)(scales >> 16));
  }
}

}  // namespace ISA
