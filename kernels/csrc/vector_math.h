// Reductions and elementary functions, written once for every instruction set.
#pragma once

#include "simd.h"

namespace ISA {

constexpr float kLeastScale = 1e-30f;  // of integers; its inverse is still finite
constexpr float kMostInt16 = 32760;    // with room for the rounding of a scale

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

// Returns the sum of a vector's lanes. Its bits depend on the vector's width; see `WideSum`.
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

// A float sum across lanes has this many lanes on every instruction set.
constexpr int kSumLanes = 16;

// This is such a sum. Term i goes to lane i % kSumLanes, and the lanes are then added pairwise.
struct WideSum {
  static constexpr int kParts = kSumLanes / kLanes;
  Vec parts[kParts] = {};

  // Returns the sum of all lanes.
  INLINE float total() const {
    if constexpr (kParts == 4) {
      return sum_lanes((parts[0] + parts[2]) + (parts[1] + parts[3]));
    } else {
      return sum_lanes(kParts == 2 ? parts[0] + parts[kParts - 1] : parts[0]);
    }
  }
};

// Calls visit(i, part) for each vector that starts below `end`, with its part of a `WideSum`.
// `first` is a multiple of kSumLanes.
template <class Visit>
INLINE void for_each_part(int first, int end, Visit visit) {
  for (int i = first; i < end; i += kSumLanes) {
    UNROLL
    for (int part = 0; part < WideSum::kParts; part++) {
      if (i + part * kLanes < end) {
        visit(i + part * kLanes, part);
      }
    }
  }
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
  WideSum squares;
  for_each_part(0, width, [&](int i, int part) ALWAYS_INLINE {
    const Vec value = load_first(x + i, width - i);
    squares.parts[part] = mul_add(value, value, squares.parts[part]);
  });
  return squares.total();
}

// Writes `width` values as 16-bit integers, and returns what 1 stands for: NaN if any is not
// finite. They are as fine as they can be with none above `most_peak`, and their length below
// `most_length`.
INLINE float round_to_int16(int16_t* to, const float* x, int width, float most_peak,
                            float most_length = kInfinity) {
  Vec peaks{};
  for (int i = 0; i < width; i += kLanes) {
    peaks = larger(magnitude(load_first(x + i, width - i)), peaks);
  }
  const float for_length = std::sqrt(sum_of_squares(x, width)) / most_length;
  const float scale = std::max(for_length, std::max(max_lanes(peaks) / most_peak, kLeastScale));
  const float inverse = 1 / scale;
  for (int i = 0; i < width; i += kLanes) {
    store_first(to + i, load_first(x + i, width - i) * inverse, width - i);
  }
  return scale;
}

// Returns the factor by which an RMS norm scales `width` values.
INLINE float inverse_rms(const float* x, int width, float eps) {
  return 1 / std::sqrt(sum_of_squares(x, width) / width + eps);
}

}  // namespace ISA
