// The vector types, and how to load, store and compare them on each instruction set.
// The build compiles every header once for each instruction set, in a namespace that ISA names.
// Each function gives a lane the same bits on all of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "dtype.h"

namespace ISA {

// A vector has kLanes floats. A tile of kTileRows rows by two vectors of accumulators fills the
// register file.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kTileRows = 12;
#else
constexpr int kLanes = 4;
constexpr int kTileRows = 4;
#endif

// Each of these has kLanes lanes. A cast between two of the same size keeps the bits.
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

// Facts of the float32 format.
constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;
constexpr int kMagnitudeMask = 0x7fffffff;
constexpr int kInfinityBits = 0x7f800000;

// Facts of the float16 format.
constexpr float kLargestHalf = 65504.f;
constexpr int kHalfSignMask = 0x8000;
constexpr int kHalfMagnitudeMask = 0x7fff;
constexpr int kHalfLeastNormalBits = 0x400;
constexpr int kHalfInfinityBits = 0x7c00;
constexpr int kHalfNaNBits = 0x7e00;
constexpr int kHalfMissingBits = 13;                       // of a float32's mantissa
constexpr int kHalfExponentOffset = 112 << kMantissaBits;  // the difference of the two biases

// Floats near this value are 1 apart, so adding it rounds a number to the nearest integer and
// leaves that integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Returns a vector with `x` in every lane. It copies the bits untouched, since they may be a pair
// of integers.
INLINE Vec splat(float x) {
  return (Vec)(read<uint32_t>(&x) + Bits{});
}

// Returns the larger value of each lane, or that of `b` if either is NaN. x86 uses intrinsics,
// because compilers make a compare and a blend of the plain form.
INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Returns the smaller value of each lane, or that of `b` if either is NaN.
INLINE Vec smaller(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Returns a vector in which each lane holds its own index.
INLINE Ints lane_ids() {
  static constexpr int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(ids);
}

// Returns a * b + c through the C library, for a CPU that has no such instruction. IEEE 754 allows
// only one result.
NOINLINE inline Vec mul_add_by_lane(Vec a, Vec b, Vec c) {
  for (int lane = 0; lane < kLanes; lane++) {
    c[lane] = std::fma(a[lane], b[lane], c[lane]);
  }
  return c;
}

#if defined(__x86_64__) && !defined(__AVX2__)
// Returns a * b + c for two lanes, in double precision, where the product is exact.
INLINE __m128d wide_mul_add(Vec a, Vec b, Vec c) {
  return _mm_cvtps_pd(a) * _mm_cvtps_pd(b) + _mm_cvtps_pd(c);
}
#endif

// Returns a * b + c, with a single rounding.
INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#elif defined(__x86_64__)
  // Rounding twice errs only if the first result lies halfway between two floats.
  const __m128d low = wide_mul_add(a, b, c);
  const __m128d high = wide_mul_add(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c));
  const Bits dropped = (Bits)_mm_shuffle_ps((Vec)low, (Vec)high, _MM_SHUFFLE(2, 0, 2, 0)) << 3;
  if (__builtin_expect(_mm_movemask_ps((Vec)(dropped == 0x80000000)), false)) {
    return mul_add_by_lane(a, b, c);
  }
  return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
#else
  return mul_add_by_lane(a, b, c);
#endif
}

// Returns each lane as a float.
INLINE Vec to_floats(Ints x) {
  return __builtin_convertvector(x, Vec);
}

// Returns each lane without its sign.
INLINE Vec magnitude(Vec x) {
  return (Vec)((Bits)x & kMagnitudeMask);
}

// Returns a mask in which bit i is set where a[i] >= b[i].
INLINE uint32_t lanes_at_least(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(a >= b));
#else
  const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Calls visit(lane) for each bit that is set in a mask of lanes, lowest first.
template <class Visit>
INLINE void for_each_lane(uint32_t lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) {
    visit(__builtin_ctz(lanes));
  }
}

// Loads kLanes floats from an address of any alignment.
INLINE Vec load(const float* from) {
  return read<Vec>(from);
}

// Loads kLanes bfloat16 values as floats.
INLINE Vec load(const BFloat* from) {
  return (Vec)(__builtin_convertvector(read<Shorts>(from), Bits) << 16);
}

// Loads kLanes float16 values as floats.
INLINE Vec load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = __builtin_convertvector(read<Shorts>(from), Bits);
  const Ints magnitude = (Ints)(half & kHalfMagnitudeMask);
  const Vec normal = (Vec)((magnitude << kHalfMissingBits) + kHalfExponentOffset);
  const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-24f;
  const Vec special = (Vec)((magnitude << kHalfMissingBits) | kInfinityBits);

  const Vec large = magnitude < kHalfInfinityBits ? normal : special;
  const Vec absolute = magnitude < kHalfLeastNormalBits ? subnormal : large;
  const Bits sign = (half & kHalfSignMask) << 16;
  return (Vec)((Bits)absolute | sign);
#endif
}

// Stores a vector at an address of any alignment. It avoids memcpy, which the compiler must assume
// overwrites every pointer and size that a loop has loaded.
INLINE void store(float* to, Vec x) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

// Stores a vector as float16. It rounds to nearest even and saturates, and NaN stays NaN.
INLINE void store(Half* to, Vec x) {
  x = smaller(splat(kLargestHalf), larger(splat(-kLargestHalf), x));
#if defined(__AVX512F__)
  const auto half = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const auto half = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const auto half = vcvt_f16_f32(x);
#else
  constexpr int kLeastNormal = kHalfExponentOffset + (1 << kMantissaBits);
  constexpr int kUnderHalfAStep = (1 << (kHalfMissingBits - 1)) - 1;
  const Ints magnitude = (Ints)x & kMagnitudeMask;
  const Ints odd = (magnitude >> kHalfMissingBits) & 1;
  const Ints normal = (odd + magnitude - kHalfExponentOffset + kUnderHalfAStep) >> kHalfMissingBits;
  // Floats near 0.5 are as far apart as subnormal halves, so the addition does the rounding.
  const Ints subnormal = (Ints)((Vec)magnitude + 0.5f) - (Ints)splat(0.5f);

  const Ints large = magnitude > kInfinityBits ? Ints{} + kHalfNaNBits : normal;
  const Ints rounded = magnitude < kLeastNormal ? subnormal : large;
  const Bits sign = ((Bits)x >> 16) & kHalfSignMask;
  const auto half = __builtin_convertvector((Bits)rounded | sign, Shorts);
#endif
  std::memcpy(to, &half, sizeof half);
}

// Stores a vector as int16, rounded to nearest even. Each |x| must be below 2^15.
INLINE void store(int16_t* to, Vec x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i whole = _mm256_cvtps_epi32(x);
  const auto rounded =
      _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
#else
  const Shorts rounded = __builtin_convertvector((Bits)(x + kRounder), Shorts);
#endif
  std::memcpy(to, &rounded, sizeof rounded);
}

// Loads fewer than kLanes values. This is the rare path of `load_first`.
template <class T>
NOINLINE Vec load_partial(const T* from, int count, float fill) {
  T staged[kLanes] = {};
  for (int i = 0; i < count; i++) {
    staged[i] = from[i];
  }
  return lane_ids() < count ? load(staged) : splat(fill);
}

// Loads the first `count` lanes, which may be none or more than all. The rest become `fill`.
template <class T>
INLINE Vec load_first(const T* from, int count, float fill = 0) {
  return __builtin_expect(count >= kLanes, true) ? load(from) : load_partial(from, count, fill);
}

// Stores the first `count` lanes, which may be none or more than all.
template <class T>
INLINE void store_first(T* to, Vec x, int count) {
  if (count >= kLanes) {
    store(to, x);
    return;
  }
  T staged[kLanes];
  store(staged, x);
  for (int i = 0; i < count; i++) {
    to[i] = staged[i];
  }
}

// Calls body(integral_constant<count>), so that a tile's height is known at compile time.
template <int Max = kTileRows, class Body>
INLINE void with_height(int count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) {
      with_height<Max - 1>(count, body);
      return;
    }
  }
  body(std::integral_constant<int, Max>{});
}

}  // namespace ISA
