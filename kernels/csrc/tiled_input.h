// The input of a matmul, normalised and laid out for it.
#pragma once

#include "matrix.h"
#include "op.h"

namespace ISA {

// This is a view of a matmul's input, whose rows are cut into tiles. The layout is
// [tile][line][row][16 words], so that a tile is read as one stream at fixed offsets. A word holds
// one float, or a pair of bfloat16 or of int16. After the tiles comes a float for each row, which
// says what 1 stands for if the row holds integers.
struct TiledInput {
  // An int16 input is as fine as 16 bits allow, unless a sum could then pass 2^31. These are the
  // most units that one value, or a whole row, may come to.
  static constexpr float kMostPeak = 32760;
  static constexpr float kMostAbsoluteSum = 16e6f;  // against int8 weights, which reach 127
  static constexpr float kMostLength = 64000;       // against a bfloat16 channel of length 2^15

  bool int8;      // whether the matrix is quantised
  bool integer;   // whether the values are int16
  bool paired;    // whether a word holds two values
  int num_lines;  // cache lines in each row
  int num_rows;
  int num_tiles;
  int height;  // rows in each tile but the last
  float* data;

  // The tiles are of nearly equal height, because a short one cannot hide the latency of its sums.
  TiledInput(const Matrix& matrix, int num_rows, float* data = nullptr)
      : int8(matrix.dtype == DType::int8),
        integer(matrix.integer_sums()),
        paired(integer || (kHasBFloatDot && matrix.dtype == DType::bfloat16)),
        num_lines(matrix.depth() / (paired ? 2 : 1) / kLineFloats),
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
    return num_tiles * tile_words() + round_up(num_rows, kLineFloats);
  }

  // Returns the start of a tile.
  float* tile(int index) const {
    return data + index * tile_words();
  }

  // Returns what 1 stands for in each row of integers.
  float* units() const {
    return tile(num_tiles);
  }

  // Returns the number of rows in a tile.
  int rows_in(int tile) const {
    return std::min(height, num_rows - tile * height);
  }

  // Applies an optional RMS norm to the `width` values of `x`, and writes them as a row.
  NOINLINE void write(int row, const float* x, int width, Norm norm) const {
    const float scale = norm.weight ? inverse_rms(x, width, norm.eps) : 1;
    const auto normalized = [&](int i) {
      const Vec raw = load_first(x + i, width - i);
      return norm.weight ? raw * scale * load_first(norm.weight + i, width - i) : raw;
    };

    const int tile_index = row / height;
    float* first_line = tile(tile_index) + row % height * kLineFloats;
    if (integer) {
      const float unit = choose_unit(width, normalized);
      units()[row] = unit;
      const float inverse = unit > 0 ? 1 / unit : 0;
      const auto in_units = [&](int i) {
        return normalized(i) * inverse;
      };
      write_lines(reinterpret_cast<int16_t*>(first_line), tile_index, in_units);
    } else if (paired) {
      write_lines(reinterpret_cast<Factor<BFloat>*>(first_line), tile_index, normalized);
    } else {
      write_lines(first_line, tile_index, normalized);
    }
  }

 private:
  // Returns what 1 should stand for in a row of integers, or NaN if the row holds a NaN.
  // `values(i)` gives the vector that starts at input i.
  template <class Values>
  INLINE float choose_unit(int width, const Values& values) const {
    Vec peaks{};
    Vec sums{};
    for (int i = 0; i < width; i += kLanes) {
      const Vec magnitude = (Vec)((Bits)values(i) & kMagnitudeMask);
      peaks = larger(magnitude, peaks);
      sums = int8 ? sums + magnitude : mul_add(magnitude, magnitude, sums);
    }
    const float sum = sum_lanes(sums);
    const float least_safe_unit = int8 ? sum / kMostAbsoluteSum : std::sqrt(sum) / kMostLength;
    return std::max(least_safe_unit, max_lanes(peaks) / kMostPeak);
  }

  // Writes every line of one row as type T. `values(i)` gives the vector that starts at input i.
  template <class T, class Values>
  void write_lines(T* to, int tile_index, Values values) const {
    constexpr int kPerLine = kCacheLine / sizeof(T);
    const int line_stride = rows_in(tile_index) * kPerLine;
    for (int line = 0; line < num_lines; line++) {
      for (int i = 0; i < kPerLine; i += kLanes) {
        store(to + i, values(line * kPerLine + i));
      }
      to += line_stride;
    }
  }
};

}  // namespace ISA
