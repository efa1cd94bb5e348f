// The innermost loops of a matmul: the sums of one tile of rows against one panel of weights.
// matrix.h describes the weights' layout, and tiled_input.h that of the rows.
#pragma once

#include "block_panel.h"

namespace ISA {

// This tells a tile where one panel's weights are, and what to prefetch while it reads them.
struct Panel {
  const char* weights = nullptr;  // in the first stream
  const char* ahead = nullptr;    // where prefetching starts, in the first stream
  int64_t stream_bytes;
  int num_rounds;
  int ahead_bytes_per_round;
};

// Multiplies a tile by a panel of type W, and writes two vectors of sums for each row. Integer sums
// are still to be scaled.
template <class W, int Height>
NOINLINE void dense_tile(const float* x, const Panel& panel, Vec (*out)[2]) {
  constexpr int kWords = kSliceInputs / kTermsPerLane<W>;  // of each row, for one slice
  constexpr int kSliceBytes = kSliceInputs * kPanel * sizeof(W);
  constexpr int kRoundsPerLine = kLineFloats / kWords / kStreams;

  Sums<W> sums[Height][2] = {};
  const int64_t stream_bytes = panel.stream_bytes;
  for (int round = 0; round < panel.num_rounds; round++) {
    const char* slice = panel.weights + round * kSliceBytes;
    const int64_t ahead = panel.ahead + round * panel.ahead_bytes_per_round - slice;
    UNROLL
    for (int stream = 0; stream < kStreams; stream++, slice += stream_bytes) {
      UNROLL
      for (int i = 0; i < kSliceBytes; i += kCacheLine) {
        prefetch(slice + ahead + i);
      }
      UNROLL
      for (int word = 0; word < kWords; word++, x++) {
        const W* w = reinterpret_cast<const W*>(slice) + word * kPanel;
        add_to_rows<kCacheLine>(sums, x, load_terms(w), load_terms(w + kLanes * kTermsPerLane<W>));
      }
    }

    // At the end of the first row's line, the lines of the other rows are skipped.
    if (round % kRoundsPerLine == kRoundsPerLine - 1) {
      x += (Height - 1) * kLineFloats;
    }
  }

  UNROLL
  for (int row = 0; row < Height; row++) {
    out[row][0] = __builtin_convertvector(sums[row][0], Vec);
    out[row][1] = __builtin_convertvector(sums[row][1], Vec);
  }
}

// Does the same for a panel of E4M3 codes. Each block's sum is scaled, and they are added in order.
template <int Height>
NOINLINE void e4m3_tile(const float* x, const BlockPanel& given, Vec (*out)[2]) {
  constexpr int kLineBytes = kLineFloats * kPanel;  // of the codes that one line of inputs meets
  const BlockPanel panel = given;                   // a copy, which no store can change
  const int lines_per_block = panel.block / kLineFloats;
  std::fill_n(out[0], 2 * Height, Vec{});
  for (int block = 0, line = 0; block < panel.num_blocks; block++) {
    Vec sums[Height][2] = {};
    for (const int end = std::min(2 * panel.num_slabs, line + lines_per_block); line < end;
         line++) {
      const char* codes = panel.slab(line / 2) + line % 2 * kLineBytes;
      const char* ahead = panel.slab(line / 2 + kSlabsAhead) + line % 2 * kLineBytes;
      NO_UNROLL
      for (int i = 0; i < kLineFloats; i++, codes += kPanel) {
        prefetch(ahead + i * kPanel);
        add_to_rows<kCacheLine>(sums, x + i, load_e4m3(codes), load_e4m3(codes + kLanes));
      }
      x += Height * kLineFloats;
    }
    UNROLL
    for (int side = 0; side < 2; side++) {
      const Vec scales = panel.load_for_block(panel.block_scales, block, side);
      UNROLL
      for (int row = 0; row < Height; row++) {
        out[row][side] = mul_add(sums[row][side], scales, out[row][side]);
      }
    }
  }
}

}  // namespace ISA
