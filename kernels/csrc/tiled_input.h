// The first half of a linear layer, which normalises its input and lays it out for the matmul.
#pragma once

#include "matrix.h"
#include "op.h"
#include "scratch.h"

namespace ISA {

// This is the shape of a matmul's input, once its rows are cut into tiles. The layout is
// [tile][line][row][16 words], so that a tile is read as one stream at fixed offsets. A word holds
// one float, or a pair of bfloat16 or of int16.
struct TiledInput {
  bool integer;   // whether the values are int16
  bool paired;    // whether a word holds two values
  int num_lines;  // cache lines in each row
  int num_rows = 0;
  int num_tiles = 0;
  int height = 0;  // rows in each tile but the last

  explicit TiledInput(const Matrix& matrix)
      : integer(matrix.integer_sums()),
        paired(integer || (kHasBFloatDot && matrix.dtype == DType::bfloat16)),
        num_lines(matrix.depth() / (paired ? 2 : 1) / kLineFloats) {}

  // Cuts `count` rows into tiles. They are of nearly equal height, because a short one cannot hide
  // the latency of its sums.
  void resize(int count) {
    num_rows = count;
    num_tiles = ceil_div(num_rows, kTileRows);
    height = num_rows ? ceil_div(num_rows, num_tiles) : 0;
  }

  // Returns the distance between tiles, in words.
  int64_t tile_words() const {
    return int64_t(num_lines) * kTileRows * kLineFloats;
  }

  // Returns the distance between tiles, in bytes.
  int64_t tile_bytes() const {
    return tile_words() * int(sizeof(float));
  }

  // Returns the number of rows in a tile.
  int rows_in(int tile) const {
    return std::min(height, num_rows - tile * height);
  }
};

// Applies an optional RMS norm to each row, and writes it to its tile at the start of the scratch.
struct TileRows : RowOp {
  // An int16 input is as fine as 16 bits allow, unless a sum could then pass 2^31. These are the
  // most units that one value, or a whole row, may come to.
  static constexpr float kMostPeak = 32760;
  static constexpr float kMostAbsoluteSum = 16e6f;  // against int8 weights, which reach 127
  static constexpr float kMostLength = 64000;       // against a bfloat16 channel of length 2^15

  Rows in;
  const float* norm;  // the norm's weight; may be null
  float eps;
  TiledInput layout;
  bool int8;  // whether the matrix is quantised
  Scratch& scratch;
  std::vector<float> units;  // what 1 stands for in each row of integers

  TileRows(Rows in, const float* norm, float eps, const Matrix& matrix, Scratch& scratch)
      : in(in),
        norm(norm),
        eps(eps),
        layout(matrix),
        int8(matrix.dtype == DType::int8),
        scratch(scratch) {}

  // Returns the start of a tile.
  float* tile(int index) const {
    return scratch.floats() + index * layout.tile_words();
  }

  int num_rows() const override {
    return in.count(*step);
  }

  void plan() override {
    layout.resize(num_rows());
    if (layout.integer) {
      units.resize(num_rows());
    }
    scratch.reserve(layout.num_tiles * layout.tile_bytes());
    RowOp::plan();
  }

  void run_row(int row) override {
    const float* x = in[row];
    const int width = in.width;
    const float scale = norm ? inverse_rms(x, width, eps) : 1;
    const auto normalized = [&](int i) {
      const Vec raw = load_first(x + i, width - i);
      return norm ? raw * scale * load_first(norm + i, width - i) : raw;
    };

    const int tile_index = row / layout.height;
    float* first_line = tile(tile_index) + row % layout.height * kLineFloats;
    if (layout.integer) {
      const float unit = choose_unit(width, normalized);
      units[row] = unit;
      const float inverse = unit > 0 ? 1 / unit : 0;
      const auto in_units = [&](int i) {
        return normalized(i) * inverse;
      };
      write_row(reinterpret_cast<int16_t*>(first_line), tile_index, in_units);
    } else if (layout.paired) {
      write_row(reinterpret_cast<Factor<BFloat>*>(first_line), tile_index, normalized);
    } else {
      write_row(first_line, tile_index, normalized);
    }
  }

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
  void write_row(T* to, int tile_index, Values values) const {
    constexpr int kPerLine = kCacheLine / sizeof(T);
    for (int line = 0; line < layout.num_lines; line++) {
      for (int i = 0; i < kPerLine; i += kLanes) {
        store(to + i, values(line * kPerLine + i));
      }
      to += layout.rows_in(tile_index) * kPerLine;
    }
  }
};

}  // namespace ISA
