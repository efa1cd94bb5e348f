// The vector type and its few primitives: all that differs between instruction sets.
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

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace ISA {

// A tile of kTileRows rows by two vectors of accumulators fills the register file.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 12;
#else
constexpr int kLanes = 4, kTileRows = 4;
#endif

constexpr int kCacheLine = 64, kLineFloats = kCacheLine / 4;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class DType { float32, float16, bfloat16, int8 };

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Copies the bits untouched, since they may be a pair of bfloat16.
INLINE Vec splat(float x) { return (Vec)(read<uint32_t>(&x) + Bits{}); }

// Both give b if either is NaN. Compilers make a compare and a blend of the plain form.
#if defined(__AVX512F__)
INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
#endif

INLINE Ints lane_ids() {
  static constexpr int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(ids);
}

INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Bit i is set where a[i] >= b[i].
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

INLINE Vec load(const float* from) { return read<Vec>(from); }
// Not memcpy, which the compiler must assume overwrites every pointer and size that a loop has loaded.
INLINE void store(float* to, Vec x) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

INLINE Vec load(const BFloat* from) { return (Vec)(__builtin_convertvector(read<Shorts>(from), Bits) << 16); }

INLINE Vec load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = __builtin_convertvector(read<Shorts>(from), Bits);
  const Ints size = (Ints)(half & 0x7fff);
  const Vec normal = (Vec)((size << 13) + (112 << 23));
  const Vec subnormal = __builtin_convertvector(size, Vec) * 0x1p-24f;
  const Vec special = (Vec)((size << 13) | 0x7f800000);
  return (Vec)((Bits)(size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | (half & 0x8000) << 16);
#endif
}

// Rounds to nearest even and saturates; NaN stays NaN.
INLINE void store(Half* to, Vec x) {
  x = smaller(splat(65504.f), larger(splat(-65504.f), x));
#if defined(__AVX512F__)
  const auto half = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const auto half = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const auto half = vcvt_f16_f32(x);
#else
  const Ints size = (Ints)x & 0x7fffffff;
  const Ints normal = ((size >> 13 & 1) + size - (112 << 23) + 0xfff) >> 13;
  // Floats near 0.5 are as far apart as subnormal halves, so the addition does the rounding.
  const Ints subnormal = (Ints)((Vec)size + 0.5f) - (Ints)splat(0.5f);
  const Ints rounded = size < (113 << 23) ? subnormal : size > 0x7f800000 ? Ints{} + 0x7e00 : normal;
  const auto half = __builtin_convertvector((Bits)rounded | ((Bits)x >> 16 & 0x8000), Shorts);
#endif
  std::memcpy(to, &half, sizeof half);
}

// With bfloat16 dot products, a lane holds two neighbouring terms of a sum, and whatever multiplies
// a bfloat16 value is rounded to bfloat16 too.
#if defined(__AVX512BF16__)
constexpr bool kHasBFloatDot = true;
INLINE void store(BFloat* to, Vec x) {
  const auto rounded = _mm512_cvtneps_pbh(x);
  std::memcpy(to, &rounded, sizeof rounded);
}
#else
constexpr bool kHasBFloatDot = false;
#endif

template <class T>
constexpr int kTermsPerLane = kHasBFloatDot && std::is_same_v<T, BFloat> ? 2 : 1;

// The type of the values that multiply a T.
template <class T>
using Factor = std::conditional_t<kTermsPerLane<T> == 2, BFloat, float>;

template <class T>
INLINE Vec load_terms(const T* from) { return kTermsPerLane<T> == 2 ? read<Vec>(from) : load(from); }

template <class T>
INLINE Vec add_products(Vec terms, Vec factors, Vec sum) {
#if defined(__AVX512BF16__)
  if constexpr (kTermsPerLane<T> == 2) return _mm512_dpbf16_ps(sum, (__m512bh)terms, (__m512bh)factors);
#endif
  return mul_add(terms, factors, sum);
}

// A lane holds two neighbouring 16-bit terms, and the sums are exact.
INLINE Ints load_pairs(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from));
#else
  typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));
  return (Ints)__builtin_convertvector(read<Bytes>(from), Pairs);
#endif
}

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
  const auto low = [](Ints x) { return (Ints)((Bits)x << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// Where integer products beat floats' and there are no bfloat16 ones, they multiply bfloat16 weights too.
#if defined(__AVX512F__) ? defined(__AVX512VNNI__) && !defined(__AVX512BF16__) : defined(__AVX2__)
constexpr bool kBFloatAsIntegers = true;
// `rounder` is 1.5 * 2^23 units: adding it leaves a value's whole units in the low 16 bits.
INLINE Ints load_pairs(const BFloat* from, Vec rounder) {
  const Bits pairs = read<Bits>(from);
  const Vec first = (Vec)(pairs << 16) + rounder, second = (Vec)(pairs & 0xffff0000) + rounder;
#if defined(__AVX512F__)
  const __m512i low_to_high = _mm512_set4_epi32(0x0d0c0000, 0x09080000, 0x05040000, 0x01000000);
  return (Ints)_mm512_mask_shuffle_epi8((__m512i)first, 0xcccccccccccccccc, (__m512i)second, low_to_high);
#else
  return (Ints)_mm256_blend_epi16((__m256i)first, (__m256i)((Bits)second << 16), 0xaa);
#endif
}
#else
constexpr bool kBFloatAsIntegers = false;
Ints load_pairs(const BFloat* from, Vec rounder);
#endif

// Rounds to nearest. |x| must be below 2^15.
INLINE void store(int16_t* to, Vec x) {
  const Shorts rounded = __builtin_convertvector((Bits)(x + 0x1.8p23f), Shorts);
  std::memcpy(to, &rounded, sizeof rounded);
}

template <class T>
__attribute__((noinline)) Vec load_partial(const T* from, int count, float fill) {
  T staged[kLanes] = {};
  for (int i = 0; i < count; i++) staged[i] = from[i];
  return lane_ids() < count ? load(staged) : splat(fill);
}

// Loads the first `count` lanes, which may be none or more than all. The rest become `fill`.
template <class T>
INLINE Vec load_first(const T* from, int count, float fill = 0) {
  return __builtin_expect(count >= kLanes, true) ? load(from) : load_partial(from, count, fill);
}

template <class T>
INLINE void store_first(T* to, Vec x, int count) {
  if (count >= kLanes) return store(to, x);
  T staged[kLanes];
  store(staged, x);
  for (int i = 0; i < count; i++) to[i] = staged[i];
}

// Combines the lanes pairwise, always in the same order.
template <class V, class Combine>
INLINE float fold(V x, Combine combine) {
  typedef float Four __attribute__((vector_size(16)));
  typedef float Eight __attribute__((vector_size(32)));
  if constexpr (sizeof(V) == sizeof(Four)) {
    return combine(combine(x[0], x[2]), combine(x[1], x[3]));
  } else if constexpr (sizeof(V) == sizeof(Eight)) {
    return fold(combine(Four{x[0], x[1], x[2], x[3]}, Four{x[4], x[5], x[6], x[7]}), combine);
  } else {
    const Eight low{x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
    return fold(combine(low, Eight{x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15]}), combine);
  }
}

INLINE float sum_lanes(Vec x) { return fold(x, [](auto a, auto b) { return a + b; }); }
INLINE float max_lanes(Vec x) { return fold(x, [](auto a, auto b) { return a > b ? a : b; }); }

// e^x for x <= 0, to about 2e-7. Exactly 1 at 0, exactly 0 below -87, and NaN for NaN.
INLINE Vec exp_negative(Vec x) {
  const Vec rounder = splat(0x1.8p23f);
  const Vec shifted = mul_add(x, splat(1.44269504f), rounder);
  const Vec n = shifted - rounder;
  // ln 2 in two parts, the first short enough that its product with n is exact.
  const Vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = mul_add(series, r, splat(term));
  return x < -87.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

INLINE Vec silu(Vec x) {
  const Vec decay = exp_negative(smaller(x, -x));
  return (x < 0 ? x * decay : x) / (1.f + decay);
}

// Calls body(integral_constant<count>), so that a tile's height is known at compile time.
template <int Max = kTileRows, class Body>
INLINE void with_rows(int count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_rows<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

// Calls body with a value of the floating-point type that `dtype` names.
template <class Body>
INLINE void with_dtype(DType dtype, Body body) {
  if (dtype == DType::float32) body(float{});
  else if (dtype == DType::float16) body(Half{});
  else body(BFloat{});
}

}  // namespace ISA
