// Emulates the AVX-512 and VNNI instructions that the kernels use, on a CPU with AVX2. An AVX-512
// instruction is its AVX2 form on each half of a vector.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emulated {

// Returns one half of a value's bytes.
template <class Half, class Whole>
Half half_of(const Whole& whole, int index) {
  Half half{};
  std::memcpy(&half, reinterpret_cast<const char*>(&whole) + index * sizeof whole / 2,
              sizeof whole / 2);
  return half;
}

// Applies an op to each half of its arguments, and joins the results.
template <class Result, class Half, class Op, class... Whole>
Result by_halves(Op op, const Whole&... given) {
  const decltype(op(half_of<Half>(given, 0)...)) halves[] = {op(half_of<Half>(given, 0)...),
                                                             op(half_of<Half>(given, 1)...)};
  Result joined;
  std::memcpy(&joined, halves, sizeof joined);
  return joined;
}

// Adds the products of each 32-bit lane's terms to that lane, with no saturation.
template <class A, class B, class V>
V dot(V sums, V a, V b) {
  constexpr int kTerms = 4 / sizeof(A);
  uint32_t* lanes = reinterpret_cast<uint32_t*>(&sums);
  for (size_t i = 0; i < sizeof(V) / sizeof(A); i++) {
    lanes[i / kTerms] += reinterpret_cast<A*>(&a)[i] * reinterpret_cast<B*>(&b)[i];
  }
  return sums;
}

}  // namespace emulated

#define BY_HALVES(Result, Half, op, ...) \
  emulated::by_halves<Result, Half>(     \
      [](auto... halves) {               \
        return op(halves...);            \
      },                                 \
      __VA_ARGS__)

#if defined(EMULATE_AVX512)
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <thread>

namespace emulated {

inline __m128i to_halves(__m256 x) {
  return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

inline uint8_t at_least(__m256 a, __m256 b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}

inline __m512i repeated(__m128i x) {
  return __m512i{x[0], x[1], x[0], x[1], x[0], x[1], x[0], x[1]};
}

}  // namespace emulated

#define __AVX512F__
#define asm(...)  // there is no register for such a vector
#define _mm512_maskz_max_ps(all, ...) BY_HALVES(__m512, __m256, _mm256_max_ps, __VA_ARGS__)
#define _mm512_maskz_min_ps(all, ...) BY_HALVES(__m512, __m256, _mm256_min_ps, __VA_ARGS__)
#define _mm512_fmadd_ps(...) BY_HALVES(__m512, __m256, _mm256_fmadd_ps, __VA_ARGS__)
#define _mm512_cmp_ps_mask(a, b, how) BY_HALVES(uint16_t, __m256, emulated::at_least, a, b)
#define _mm512_maskz_cvtph_ps(all, x) BY_HALVES(__m512, __m128i, _mm256_cvtph_ps, x)
#define _mm512_maskz_cvtps_ph(all, x, how) BY_HALVES(__m256i, __m256, emulated::to_halves, x)
#define _mm512_cvtepi8_epi16(x) BY_HALVES(__m512i, __m128i, _mm256_cvtepi8_epi16, x)
#define _mm512_maskz_cvtepi8_epi32(all, x) BY_HALVES(__m512i, __m128i, _mm256_cvtepi8_epi32, x)
#define _mm512_madd_epi16(...) BY_HALVES(__m512i, __m256i, _mm256_madd_epi16, __VA_ARGS__)
#define _mm512_maddubs_epi16(...) BY_HALVES(__m512i, __m256i, _mm256_maddubs_epi16, __VA_ARGS__)
#define _mm512_shuffle_epi8(...) BY_HALVES(__m512i, __m256i, _mm256_shuffle_epi8, __VA_ARGS__)
#define _mm512_maskz_broadcast_i32x4(all, x) emulated::repeated(x)
#endif

#if defined(EMULATE_VNNI) && defined(EMULATE_AVX512)
#define __AVX512VNNI__
#define _mm512_dpwssd_epi32 emulated::dot<int16_t, int16_t>
#define _mm512_dpbusd_epi32 emulated::dot<uint8_t, int8_t>
#elif defined(EMULATE_VNNI)
#define __AVXVNNI__
#define _mm256_dpwssd_avx_epi32 emulated::dot<int16_t, int16_t>
#define _mm256_dpbusd_avx_epi32 emulated::dot<uint8_t, int8_t>
#endif
