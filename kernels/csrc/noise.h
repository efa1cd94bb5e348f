// The sampler's random numbers. They have no state: each is a hash of the request's key, the output
// position and the token id.
#pragma once

#include <algorithm>
#include <cmath>

#include "common.h"
#include "sampling_rows.h"
#include "scalar_math.h"

namespace ISA {

// Scrambles the bits of a 32-bit integer, or of each lane of a vector of them.
template <class U>
INLINE U mix(U x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

// This gives each token of one row its Gumbel noise.
struct Noise {
  static constexpr float kMostGumbel = 23;  // -log of the least uniform, 2^-33

  uint32_t low;
  uint32_t high;

  // Without the inner mix, the id that equals key_high would hash to 0, and win, at every position.
  explicit Noise(const RowSettings& row)
      : low(mix(row.key_low + row.position)), high(mix(row.key_high + mix(low))) {}

  // Returns 32 random bits for a token id, or for each lane of a vector of them.
  template <class U>
  INLINE U hash(U id) const {
    return mix(mix(id + low) ^ high);
  }

  // Returns a token's noise. It is finest near a hash of 0, which is where an unlikely token wins.
  float gumbel(uint32_t id) const {
    constexpr float kJustBelowOne = 1 - 0x1p-24f;
    const float uniform = std::min((hash(id) + 0.5f) * 0x1p-32f, kJustBelowOne);
    return -scalar::log(-scalar::log1p(-uniform));
  }
};

}  // namespace ISA
