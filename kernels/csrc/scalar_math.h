// Elementary functions of one double, to about 1e-14. They use only arithmetic that IEEE 754 fixes,
// because the last bits of the C library's own differ from machine to machine.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "common.h"

namespace ISA::scalar {

constexpr double kLn2 = 0.6931471805599453;

// Returns the nearest whole number to one that is below 2^51 in size.
INLINE double nearest(double x) {
  return (x + 0x1.8p52) - 0x1.8p52;
}

// Returns log((1 + s) / (1 - s)), for |s| < 0.18.
INLINE double log_of_ratio(double s) {
  double series = 0;
  UNROLL
  for (int power = 19; power > 0; power -= 2) {
    series = series * (s * s) + 2.0 / power;
  }
  return series * s;
}

// Returns the natural logarithm of a number that is above 0.
inline double log(double x) {
  int exponent;
  std::frexp(x * 0.7071067811865476, &exponent);
  const double near_one = std::ldexp(x, -exponent);
  return exponent * kLn2 + log_of_ratio((near_one - 1) / (near_one + 1));
}

// Returns log(1 + x), which stays precise near 0.
inline double log1p(double x) {
  return std::abs(x) < 0.25 ? log_of_ratio(x / (2 + x)) : log(1 + x);
}

// Returns e^x. It is 0 or infinite as a float long before x is clamped.
inline double exp(double x) {
  if (std::isnan(x)) {
    return x;
  }
  x = std::clamp(x, -700.0, 700.0);
  const double n = nearest(x / kLn2);
  const double r = x - n * kLn2;
  double series = 1;
  UNROLL
  for (int term = 12; term > 0; term--) {
    series = 1 + series * (r * (1.0 / term));
  }
  return std::ldexp(series, int(n));
}

// This is a point on the unit circle.
struct Turn {
  double cos;
  double sin;
};

// Returns the cosine and the sine of an angle.
inline Turn turn(double angle) {
  // A quarter turn is in two parts, the first short enough that its product with n is exact.
  const double n = nearest(angle * 0.6366197723675814);
  const double r = angle - n * 0x1.921fb54p0 - n * 0x1.10b4611a62633p-30;
  double cos = 1;
  double sin = 1;
  UNROLL
  for (int term = 14; term > 0; term -= 2) {
    cos = 1 - cos * (r * r * (1.0 / (term * (term - 1))));
    sin = 1 - sin * (r * r * (1.0 / (term * (term + 1))));
  }
  sin *= r;
  const Turn by_quarter[] = {{cos, sin}, {-sin, cos}, {-cos, -sin}, {sin, -cos}};
  return by_quarter[int64_t(n) & 3];
}

}  // namespace ISA::scalar
