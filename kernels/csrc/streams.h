// What one row undergoes in a model with several residual streams, which lie side by side.
#pragma once

#include "pointwise.h"

namespace ISA {

// Each of these is the op of the same name in microengine_kernels/interface.py. `width` is that of
// one stream.

// `gates` may be null.
inline void to_streams(float* to, const float* x, const float* gates, int count, int width,
                       bool add) {
  for (int stream = 0; stream < count; stream++) {
    const float factor = gates ? 2 * sigmoid(splat(gates[stream]))[0] : 1;
    write_scaled(to + stream * width, x, width, factor, add);
  }
}

inline void mix_streams(float* to, const float* x, const float* gates, int count, int width) {
  for (int i = 0; i < width; i += kLanes) {
    Vec sum{};
    for (int column = i; column < count * width; column += width) {
      sum = mul_add(load(x + column), sigmoid(load(gates + column)), sum);
    }
    store_first(to + i, sum, width - i);
  }
}

inline void stream_scores(float* to, const float* keys, const float* queries, int count,
                          int width) {
  constexpr float kLeastScore = 1e-6f;
  for (int stream = 0; stream < count; stream++, keys += width, queries += width) {
    WideSum sum;
    for_each_part(0, width, [&](int i, int part) ALWAYS_INLINE {
      const Vec key = load_first(keys + i, width - i);
      sum.parts[part] = mul_add(key, load_first(queries + i, width - i), sum.parts[part]);
    });
    const float score = sum.total() / std::sqrt(float(width));
    const float size = std::sqrt(std::max(std::abs(score), kLeastScore));
    to[stream] = score == 0 ? 0 : std::copysign(size, score);
  }
}

}  // namespace ISA
