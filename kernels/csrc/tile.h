// The innermost loops of a matmul: the sums of one tile of rows against one panel of weights.
// matrix.h describes the weights' layout, and tiled_input.h that of the rows.
#pragma once

#include "matrix.h"

namespace ISA {

// This tells a tile where one panel's weights are, and what to prefetch while it reads them.
struct Panel {
  const char* weights = nullptr;  // in the first stream
  const char* ahead = nullptr;    // where prefetching starts, in the first stream
  const float* scales = nullptr;  // by column, for integer sums
  int64_t stream_bytes;
  int num_rounds;
  int ahead_bytes_per_round;
};

// Calls visit(x, w) for each slice `w` of the panel, in order. `x` points to the `Words` words of
// the tile's first row that multiply the slice, and each later row is a cache line further on.
template <class W, int Height, int Words, class Visit>
INLINE void for_each_slice(const float* x, const Panel& panel, Visit visit) {
  // With W = Ints the weights are read from a copy, and only the prefetches go to the panel.
  constexpr int kWeightBytes = std::is_same_v<W, Ints> ? 1 : sizeof(W);
  constexpr int kSliceBytes = kSliceInputs * kPanel * kWeightBytes;
  constexpr int kRoundsPerLine = kLineFloats / Words / kStreams;

  const int64_t stream_bytes = panel.stream_bytes;
  for (int round = 0; round < panel.num_rounds; round++) {
    const char* w = panel.weights + round * kSliceBytes;
    const char* ahead = panel.ahead + round * panel.ahead_bytes_per_round;
    NO_UNROLL
    for (int stream = 0; stream < kStreams; stream++) {
      UNROLL
      for (int i = 0; i < kSliceBytes; i += kCacheLine) {
        prefetch(ahead + i);
      }
      visit(x, reinterpret_cast<const W*>(w));
      x += Words;
      w += stream_bytes;
      ahead += stream_bytes;
    }

    // At the end of the first row's line, the lines of the other rows are skipped.
    if (round % kRoundsPerLine == kRoundsPerLine - 1) {
      x += (Height - 1) * kLineFloats;
    }
  }
}

// Adds one word of each row, times the panel's two vectors of weights for it, to the rows' sums.
template <class W, int Height>
INLINE void add_float_products(Vec (&sums)[Height][2], const float* x, Vec left, Vec right) {
  UNROLL
  for (int row = 0; row < Height; row++) {
    const Vec value = splat(x[row * kLineFloats]);
    sums[row][0] = add_products<W>(left, value, sums[row][0]);
    sums[row][1] = add_products<W>(right, value, sums[row][1]);
  }
}

// Adds one pair of each row's integers, times two vectors of pairs of weights, to the rows' sums.
template <int Height>
INLINE void add_pairs(Ints (&sums)[Height][2], const float* x, Ints left, Ints right) {
  UNROLL
  for (int row = 0; row < Height; row++) {
    const Ints pair = Ints{} + read<int32_t>(x + row * kLineFloats);
    sums[row][0] = add_pair_products(left, pair, sums[row][0]);
    sums[row][1] = add_pair_products(right, pair, sums[row][1]);
  }
}

// Multiplies a tile by a panel in floating point, and writes two vectors of sums for each row.
template <class W, int Height>
NOINLINE void float_tile(const float* tile, const Panel& panel, Vec (*out)[2]) {
  constexpr int kWords = kSliceInputs / kTermsPerLane<W>;
  Vec sums[Height][2] = {};
  const auto add_slice = [&](const float* x, const W* w) ALWAYS_INLINE {
    if constexpr (!std::is_same_v<W, BFloat>) {
      add_float_products<W>(sums, x, load(w), load(w + kLanes));
      add_float_products<W>(sums, x + 1, load(w + kPanel), load(w + kPanel + kLanes));
    } else if constexpr (kHasBFloatDot) {
      add_float_products<W>(sums, x, load_terms(w), load_terms(w + kPanel));
    } else {
      const Bits left = read<Bits>(w);
      const Bits right = read<Bits>(w + kPanel);
      add_float_products<W>(sums, x, first_of_pairs(left), first_of_pairs(right));
      add_float_products<W>(sums, x + 1, second_of_pairs(left), second_of_pairs(right));
    }
  };
  for_each_slice<W, Height, kWords>(tile, panel, add_slice);

  UNROLL
  for (int row = 0; row < Height; row++) {
    out[row][0] = sums[row][0];
    out[row][1] = sums[row][1];
  }
}

// Multiplies a tile by a panel in 16-bit integers, and writes two vectors of unscaled sums for each
// row. With `Keep`, a panel's first tile copies to `kept` the weights that it has made integers.
// Later tiles read them from there, with W = Ints.
template <class W, int Height, bool Keep>
NOINLINE void integer_tile(const float* tile, const Panel& panel, Ints* kept, Vec (*out)[2]) {
  Ints sums[Height][2] = {};
  const Vec rounders[] = {load(panel.scales) * kRounder, load(panel.scales + kLanes) * kRounder};
  const auto add_slice = [&](const float* x, const W* w) ALWAYS_INLINE {
    Ints left;
    Ints right;
    if constexpr (std::is_same_v<W, Ints>) {
      left = kept[0];
      right = kept[1];
    } else if constexpr (std::is_same_v<W, int8_t>) {
      left = load_pairs(w);
      right = load_pairs(w + kPanel);
    } else {
      left = load_pairs(w, rounders[0]);
      right = load_pairs(w + kPanel, rounders[1]);
    }
    if constexpr (Keep) {
      kept[0] = left;
      kept[1] = right;
    }
    kept += 2;
    add_pairs(sums, x, left, right);
  };
  for_each_slice<W, Height, /*Words=*/1>(tile, panel, add_slice);

  UNROLL
  for (int row = 0; row < Height; row++) {
    out[row][0] = __builtin_convertvector(sums[row][0], Vec);
    out[row][1] = __builtin_convertvector(sums[row][1], Vec);
  }
}

}  // namespace ISA
