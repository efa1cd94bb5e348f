// The input of a matmul, normalised and laid out for it.
#pragma once

#include "byte_input.h"
#include "op.h"

namespace ISA {

// This is a view of a matmul's input, whose rows are cut into tiles. The layout is
// [tile][line][row][16 words], so that a tile is read as one stream at fixed offsets. A word holds
// one float, or a pair of bfloat16 or of int16. After the tiles comes a float for each row, which
// says what 1 stands for if the row holds integers. For a matrix with blocks, each row's sums over
// the groups of its inputs come last. If the matrix takes bytes, each line is a ByteUnit.
struct TiledInput {
  // An int16 input is as fine as 16 bits allow, unless a sum could then pass 2^31. These are the
  // most units that one value, or a whole row, may come to.
  static constexpr float kMostPeak = 32760;
  static constexpr float kMostAbsoluteSum = 16e6f;  // against int8 weights, which reach 127
  static constexpr float kMostLength = 64000;       // against a bfloat16 channel of length 2^15

  static constexpr float kMostBlockSum = 2e9f;  // of inputs times factors, in a matrix with blocks

  const Blocks* blocks;    // the matrix's, if it has them
  bool int8;               // whether the matrix is int8
  bool integer;            // whether the values are int16
  bool paired;             // whether a word holds two values
  int num_lines;           // cache lines in each row
  int num_group_sums = 0;  // for each row
  int num_rows;
  int num_tiles;
  int height;  // rows in each tile but the last
  float* data;

  // It must not outlive `matrix`. The tiles are of nearly equal height, because a short one cannot
  // hide the latency of its sums.
  TiledInput(const Matrix& matrix, int num_rows, float* data = nullptr)
      : blocks(matrix.has_blocks() ? &matrix.blocks : nullptr),
        int8(matrix.dtype == DType::int8),
        integer(matrix.integer_sums()),
        paired(integer || (kHasBFloatDot && matrix.dtype == DType::bfloat16)),
        num_lines(matrix.depth() / (paired ? 2 : 1) / kLineFloats),
        num_rows(num_rows),
        num_tiles(ceil_div(num_rows, kTileRows)),
        height(num_rows ? ceil_div(num_rows, num_tiles) : 0),
        data(data) {
    if (blocks && !blocks->takes_bytes() && (blocks->block_mins || blocks->offset)) {
      num_group_sums = ceil_div(matrix.depth(), summed_inputs());
    }
  }

  // Returns the distance between tiles, in words.
  int64_t tile_words() const {
    return int64_t(num_lines) * kTileRows * kLineFloats;
  }

  // Returns the size of the memory that `data` must point to, in words. It is whole cache lines.
  int64_t words() const {
    return num_tiles * tile_words() + round_up(num_rows * (1 + num_group_sums), kLineFloats);
  }

  // Returns the start of a tile.
  float* tile(int index) const {
    return data + index * tile_words();
  }

  // Returns what 1 stands for in each row of integers.
  float* units() const {
    return tile(num_tiles);
  }

  // Returns a row's sum for each group, as a float, if the matrix has minimums. If it has an
  // offset, these are int32 instead: minus the offset times the sum of each subgroup.
  float* group_sums(int row) const {
    return units() + num_rows + int64_t(row) * num_group_sums;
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
    if (blocks && blocks->takes_bytes()) {
      ByteUnit* units = reinterpret_cast<ByteUnit*>(first_line);
      for (int line = 0; line < num_lines; line++) {
        units[line * rows_in(tile_index)].fill(normalized, line * kUnitInputs, *blocks);
      }
    } else if (integer) {
      const float unit =
          blocks ? choose_block_unit(width, normalized) : choose_unit(width, normalized);
      units()[row] = unit;
      const float inverse = unit > 0 ? 1 / unit : 0;
      const auto in_units = [&](int i) {
        return normalized(i) * inverse;
      };
      write_lines(reinterpret_cast<int16_t*>(first_line), tile_index, in_units);
      if (num_group_sums) {
        sum_groups(reinterpret_cast<int16_t*>(first_line), tile_index, group_sums(row));
      }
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

  // Does the same for a matrix with blocks, where only each block's sum must stay in range.
  template <class Values>
  INLINE float choose_block_unit(int width, const Values& values) const {
    const float most_absolute_sum = kMostBlockSum / blocks->largest_factor();
    const int span = blocks->block * kMostPeak > most_absolute_sum ? blocks->block : width;
    Vec peaks{};
    float largest_sum = 0;
    float total = 0;  // which is NaN if any value is not finite
    for (int first = 0; first < width; first += span) {
      Vec sums{};
      for (int i = first; i < std::min(width, first + span); i += kLanes) {
        const Vec magnitude = (Vec)((Bits)values(i) & kMagnitudeMask);
        peaks = larger(magnitude, peaks);
        sums += magnitude;
      }
      const float sum = sum_lanes(sums);
      largest_sum = std::max(largest_sum, sum);
      total += sum * 0;
    }
    const float least_safe_unit = span == blocks->block ? largest_sum / most_absolute_sum : 0;
    return std::max(least_safe_unit, max_lanes(peaks) / kMostPeak) + total;
  }

  // Returns how many inputs each of a row's group sums takes in.
  int summed_inputs() const {
    return blocks->block_mins ? blocks->group : blocks->subgroup();
  }

  // Writes the group sums of a row of integers that starts at `line`.
  void sum_groups(const int16_t* line, int tile_index, float* to) const {
    constexpr int kHalfLine = kUnitInputs / 2;
    const int halves_per_sum = summed_inputs() / kHalfLine;
    const int line_stride = rows_in(tile_index) * kUnitInputs;
    for (int index = 0, half = 0; index < num_group_sums; index++) {
      int32_t sum = 0;
      for (const int end = std::min(2 * num_lines, half + halves_per_sum); half < end; half++) {
        const int16_t* x = line + half / 2 * line_stride + half % 2 * kHalfLine;
        NO_UNROLL
        for (int i = 0; i < kHalfLine; i++) {
          sum += x[i];
        }
      }
      if (blocks->block_mins) {
        to[index] = sum;
      } else {
        const int32_t correction = -blocks->offset * sum;
        std::memcpy(to + index, &correction, sizeof correction);
      }
    }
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
