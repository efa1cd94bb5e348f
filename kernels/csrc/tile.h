// The sums of one tile of rows against one panel of weights.
#pragma once

#include "matrix.h"

namespace ISA {

struct Panel {
  const char* weights;
  const char* ahead;  // where to prefetch from, in the first stream
  const float* scales;
  int64_t stream_bytes;
  int rounds, pace;  // a round takes a step from each stream, and moves `ahead` on by `pace` bytes
};

// Calls step(x, w) along the panel. A tile is [line][row][16 words], and a step takes Words of each row.
template <class W, int Height, int Words, class Step>
INLINE void for_each_step(const float* x, const Panel& panel, Step step) {
  constexpr int kBytes = 2 * kPanel * (std::is_same_v<W, Ints> ? 1 : sizeof(W)), kRoundsPerLine = kLineFloats / Words / kStreams;
  const int64_t stream = panel.stream_bytes;
  for (int round = 0; round < panel.rounds; round++) {
    const char *w = panel.weights + round * kBytes, *ahead = panel.ahead + round * panel.pace;
    _Pragma("GCC unroll 1") for (int s = 0; s < kStreams; s++, x += Words, w += stream, ahead += stream) {
      UNROLL for (int i = 0; i < kBytes; i += kCacheLine) __builtin_prefetch(ahead + i, 0, 2);
      step(x, reinterpret_cast<const W*>(w));
    }
    if (round % kRoundsPerLine == kRoundsPerLine - 1) x += (Height - 1) * kLineFloats;
  }
}

template <class W, int Height>
__attribute__((noinline)) void float_tile(const float* tile, const Panel& panel, Vec (*sums)[2]) {
  Vec acc[Height][2] = {};
  const auto accumulate = [&](const float* column, Vec left, Vec right) __attribute__((always_inline)) {
    UNROLL for (int row = 0; row < Height; row++) {
      const Vec value = splat(column[row * kLineFloats]);
      acc[row][0] = add_products<W>(left, value, acc[row][0]);
      acc[row][1] = add_products<W>(right, value, acc[row][1]);
    }
  };
  for_each_step<W, Height, 2 / kTermsPerLane<W>>(tile, panel, [&](const float* x, const W* w) __attribute__((always_inline)) {
    if constexpr (!std::is_same_v<W, BFloat>) {
      accumulate(x, load(w), load(w + kLanes));
      accumulate(x + 1, load(w + kPanel), load(w + kPanel + kLanes));
    } else if constexpr (kHasBFloatDot) {
      accumulate(x, load_terms(w), load_terms(w + kPanel));
    } else {
      accumulate(x, (Vec)(read<Bits>(w) << 16), (Vec)(read<Bits>(w + kPanel) << 16));
      accumulate(x + 1, (Vec)(read<Bits>(w) & 0xffff0000), (Vec)(read<Bits>(w + kPanel) & 0xffff0000));
    }
  });
  UNROLL for (int row = 0; row < Height; row++) sums[row][0] = acc[row][0], sums[row][1] = acc[row][1];
}

// A panel's first tile may Keep the weights that it has made 16-bit integers. Later ones read them, with W = Ints.
template <class W, int Height, bool Keep>
__attribute__((noinline)) void integer_tile(const float* tile, const Panel& panel, Ints* kept, Vec (*sums)[2]) {
  Ints acc[Height][2] = {};
  const Vec rounders[] = {load(panel.scales) * 0x1.8p23f, load(panel.scales + kLanes) * 0x1.8p23f};
  for_each_step<W, Height, 1>(tile, panel, [&](const float* x, const W* w) __attribute__((always_inline)) {
    Ints left, right;
    if constexpr (std::is_same_v<W, Ints>) left = kept[0], right = kept[1];
    else if constexpr (std::is_same_v<W, int8_t>) left = load_pairs(w), right = load_pairs(w + kPanel);
    else left = load_pairs(w, rounders[0]), right = load_pairs(w + kPanel, rounders[1]);
    if constexpr (Keep) kept[0] = left, kept[1] = right;
    kept += 2;
    UNROLL for (int row = 0; row < Height; row++) {
      const Ints pair = Ints{} + read<int32_t>(x + row * kLineFloats);
      acc[row][0] = add_pair_products(left, pair, acc[row][0]);
      acc[row][1] = add_pair_products(right, pair, acc[row][1]);
    }
  });
  UNROLL for (int row = 0; row < Height; row++) {
    sums[row][0] = __builtin_convertvector(acc[row][0], Vec), sums[row][1] = __builtin_convertvector(acc[row][1], Vec);
  }
}

}  // namespace ISA
