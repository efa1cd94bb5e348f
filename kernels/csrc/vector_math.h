// Reductions and elementary functions, written once for every instruction set.
#pragma once

#include "simd.h"

namespace ISA {

// Combines the lanes pairwise, always in the same order.
template <class V, class Combine>
INLINE float fold(V x, Combine combine) {
  typedef float Four __attribute__((vector_size(16)));
  typedef float Eight __attribute__((vector_size(32)));
  if constexpr (sizeof(V) == sizeof(Four)) {
    return combine(combine(x[0], x[2]), combine(x[1], x[3]));
  } else if constexpr (sizeof(V) == sizeof(Eight)) {
    const Four low{x[0], x[1], x[2], x[3]};
    const Four high{x[4], x[5], x[6], x[7]};
    return fold(combine(low, high), combine);
  } else {
    const Eight low{x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
    const Eight high{x[8], x[9], x[10], x[11], x[12], x[13], x[14], x[15]};
    return fold(combine(low, high), combine);
  }
}

// Returns the sum of a vector's lanes.
INLINE float sum_lanes(Vec x) {
  return fold(x, [](auto a, auto b) {
    return a + b;
  });
}

// Returns the largest of a vector's lanes.
INLINE float max_lanes(Vec x) {
  return fold(x, [](auto a, auto b) {
    return a > b ? a : b;
  });
}

// Returns e^x for x <= 0, to about 2e-7. It is exactly 1 at 0, exactly 0 below -87, and NaN for
// NaN.
INLINE Vec exp_negative(Vec x) {
  constexpr float kUnderflow = -87.f;
  constexpr float kLog2E = 1.44269504f;
  // -ln 2 is in two parts, the first short enough that its product with n is exact.
  constexpr float kMinusLn2High = -0.693359375f;
  constexpr float kMinusLn2Low = 2.12194440e-4f;

  // With x = n * ln 2 + r for a whole n, the result is 2^n times the Taylor series of e^r.
  const Vec rounder = splat(kRounder);
  const Vec shifted = mul_add(x, splat(kLog2E), rounder);
  const Vec n = shifted - rounder;
  const Vec r = mul_add(n, splat(kMinusLn2Low), mul_add(n, splat(kMinusLn2High), x));

  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = mul_add(series, r, splat(term));
  }
  const Vec power_of_two = (Vec)(((Bits)shifted + kExponentBias) << kMantissaBits);
  return x < kUnderflow ? Vec{} : series * power_of_two;
}

// Returns x * sigmoid(x).
INLINE Vec silu(Vec x) {
  const Vec decay = exp_negative(smaller(x, -x));
  return (x < 0 ? x * decay : x) / (1.f + decay);
}

// Returns 1 / (1 + e^-x).
INLINE Vec sigmoid(Vec x) {
  const Vec decay = exp_negative(smaller(x, -x));
  return (x < 0 ? decay : splat(1)) / (1.f + decay);
}

// Returns cap * tanh(x / cap).
INLINE Vec soft_cap(Vec x, float cap) {
  const Vec decay = exp_negative(smaller(x, -x) * (2 / cap));
  const Vec size = (1.f - decay) / (1.f + decay) * cap;
  return x < 0 ? -size : size;
}

// This says how a gated matrix joins its halves. microengine_kernels/settings.py has the formula.
struct Gate {
  float slope = 1;
  float cubic = 0;
  float limit = kInfinity;
  float offset = 0;

  INLINE Vec operator()(Vec gate, Vec up) const {
    if (slope == 1 && cubic == 0 && limit == kInfinity && offset == 0) {
      return silu(gate) * up;
    }
    gate = smaller(splat(limit), gate);
    up = larger(splat(-limit), smaller(splat(limit), up)) + offset;
    return gate * sigmoid(gate * (gate * gate * cubic + slope)) * up;
  }
};

// Returns the sum of the squares of `width` values.
template <class T>
INLINE float sum_of_squares(const T* x, int width) {
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec value = load_first(x + i, width - i);
    squares = mul_add(value, value, squares);
  }
  return sum_lanes(squares);
}

// Returns the factor by which an RMS norm scales `width` values.
INLINE float inverse_rms(const float* x, int width, float eps) {
  return 1 / std::sqrt(sum_of_squares(x, width) / width + eps);
}

}  // namespace ISA
