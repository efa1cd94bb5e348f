// The input of a matmul, normalised and laid out for it.
#pragma once

#include "byte_input.h"
#include "op.h"

namespace ISA {

// This is a view of a matmul's input, whose rows are cut into tiles. The layout is
// [tile][line][row][16 words], so that a tile is read as one stream at fixed offsets. A word holds
// one float, or a pair of int16. After the tiles comes a scale for each row of integers.
//
// For a matrix with integer codes, it is [strip][row][pass] of `StripInput` instead.
struct TiledInput {
  // An int16 input is as fine as 16 bits allow, unless a sum could then pass 2^31.
  static constexpr float kMostAbsoluteSum = 16e6f;  // against int8 weights, which reach 127
  static constexpr float kMostLength = 64000;       // against a 16-bit channel of length 2^15

  bool int8;      // whether the matrix is int8
  bool integer;   // whether the values are integers
  bool in_bytes;  // and if so, whether they follow `plan`
  BytePlan plan;
  int num_lines;  // cache lines in each row
  int num_strips;
  int num_rows;
  int num_tiles;
  int height;  // rows in each tile but the last
  float* data;

  // The tiles are of nearly equal height, because a short one cannot hide the latency of its sums.
  TiledInput(const Matrix& matrix, int num_rows, float* data = nullptr)
      : int8(matrix.dtype == DType::int8),
        integer(matrix.integer_sums()),
        in_bytes(integer && matrix.has_blocks()),
        plan(in_bytes ? BytePlan(matrix.blocks, num_rows) : BytePlan{}),
        num_lines(matrix.depth() / (integer ? 2 : 1) / kLineFloats),
        num_strips(ceil_div(matrix.depth(), kStripInputs)),
        num_rows(num_rows),
        num_tiles(ceil_div(num_rows, kTileRows)),
        height(num_rows ? ceil_div(num_rows, num_tiles) : 0),
        data(data) {}

  // Returns the distance between tiles, in words.
  int64_t tile_words() const {
    return int64_t(num_lines) * kTileRows * kLineFloats;
  }

  // Returns the size of the memory that `data` must point to, in words. It is whole cache lines.
  int64_t words() const {
    if (in_bytes) {
      return strip_start(num_strips, 0) / sizeof(float);
    }
    return num_tiles * tile_words() + round_up(num_rows, kLineFloats);
  }

  // Returns the start of a tile.
  float* tile(int index) const {
    return data + index * tile_words();
  }

  // Returns a row's first `StripInput` for a strip.
  char* strip(int index, int row) const {
    return reinterpret_cast<char*>(data) + strip_start(index, row);
  }

  // Returns what 1 stands for in each row of int16.
  float* scales() const {
    return tile(num_tiles);
  }

  // Returns the number of rows in a tile.
  int rows_in(int tile) const {
    return std::min(height, num_rows - tile * height);
  }

  // Applies an optional RMS norm to the `width` values of `x`, and writes them as a row.
  NOINLINE void write(int row, const float* x, int width, Norm norm) const {
    const float factor = norm.weight ? inverse_rms(x, width, norm.eps) : 1;
    const auto normalized = [&](int i) ALWAYS_INLINE {
      const Vec raw = load_first(x + i, width - i);
      return norm.weight ? raw * factor * load_first(norm.weight + i, width - i) : raw;
    };
    if (in_bytes) {
      write_strips(row, width, normalized);
    } else if (integer) {
      const float scale = scales()[row] = choose_scale(width, normalized);
      const float inverse = 1 / scale;
      write_lines<int16_t>(row, [&](int i) ALWAYS_INLINE {
        return normalized(i) * inverse;
      });
    } else {
      write_lines<float>(row, normalized);
    }
  }

 private:
  int64_t strip_start(int index, int row) const {
    return (int64_t(index) * num_rows + row) * plan.num_passes * plan.input_bytes();
  }

  // Returns what 1 should stand for in a row of int16, or NaN if the row holds a NaN.
  // `values(i)` gives the vector that starts at input i.
  template <class Values>
  INLINE float choose_scale(int width, const Values& values) const {
    Vec peaks{};
    WideSum sums;
    for_each_part(0, width, [&](int i, int part) ALWAYS_INLINE {
      const Vec size = magnitude(values(i));
      peaks = larger(size, peaks);
      sums.parts[part] = mul_add(size, int8 ? splat(1) : size, sums.parts[part]);
    });
    const float sum = sums.total();
    const float least_safe = int8 ? sum / kMostAbsoluteSum : std::sqrt(sum) / kMostLength;
    return std::max(least_safe, std::max(max_lanes(peaks) / kMostInt16, kLeastScale));
  }

  // Writes every line of one row as type T.
  template <class T, class Values>
  INLINE void write_lines(int row, Values values) const {
    constexpr int kPerLine = kCacheLine / sizeof(T);
    T* to = reinterpret_cast<T*>(tile(row / height) + row % height * kLineFloats);
    const int line_stride = rows_in(row / height) * kPerLine;
    for (int line = 0; line < num_lines; line++, to += line_stride) {
      for (int i = 0; i < kPerLine; i += kLanes) {
        store(to + i, values(line * kPerLine + i));
      }
    }
  }

  // Writes every strip of one row.
  template <class Values>
  INLINE void write_strips(int row, int width, Values values) const {
    for (int index = 0; index < num_strips; index++) {
      alignas(kCacheLine) float rest[kStripInputs];
      for (int i = 0, input = index * kStripInputs; i < kStripInputs;
           i += kLanes, input += kLanes) {
        store(rest + i, input < width ? values(input) : Vec{});
      }
      for (int pass = 0; pass < plan.num_passes; pass++) {
        plan.round(rest, strip(index, row) + pass * plan.input_bytes());
      }
    }
  }
};

}  // namespace ISA
