// One panel of a matrix that is quantised in blocks: where its parts are, and how they are filled.
#pragma once

#include "matrix.h"

namespace ISA {

// This is a view of one panel's codes and scales.
struct BlockPanel : Blocks {
  char* data;
  int64_t stream_bytes;
  int64_t unit_bytes;
  int num_units;
  int num_groups;
  int num_blocks;
  int64_t first_unit;  // among all the matrix's

  BlockPanel(const Matrix& matrix, int64_t panel)
      : Blocks(matrix.blocks),
        data(static_cast<char*>(matrix.data)),
        stream_bytes(matrix.stream_bytes()),
        unit_bytes(matrix.unit_bytes()),
        num_units(matrix.num_units()),
        num_groups(ceil_div(matrix.depth(), group)),
        num_blocks(ceil_div(matrix.depth(), block)),
        first_unit(panel * num_units) {
    const int64_t scale_bytes = panel * num_blocks * kPanel * element_bytes(scale_dtype);
    group_scales = moved(group_scales, panel * num_groups * kPanel);
    group_mins = moved(group_mins, panel * num_groups * kPanel);
    block_scales = moved(block_scales, scale_bytes);
    block_mins = moved(block_mins, scale_bytes);
  }

  // Returns the start of a unit. An index past the last leads into the next panels.
  INLINE char* unit(int index) const {
    const uint64_t among_all = first_unit + index;
    return data + among_all % kStreams * stream_bytes + among_all / kStreams * unit_bytes;
  }

  // Starts to fetch a unit's codes.
  template <int UnitBytes>
  INLINE void prefetch_unit(int index) const {
    const char* codes = unit(index);
    UNROLL
    for (int i = 0; i < UnitBytes; i += kCacheLine) {
      prefetch(codes + i);
    }
  }

  // Loads one side's scales or minimums for a block.
  INLINE Vec load_for_block(const void* array, int index, int side) const {
    Vec values;
    with_dtype(scale_dtype, [&](auto element) ALWAYS_INLINE {
      values = load(static_cast<const decltype(element)*>(array) + index * kPanel + side * kLanes);
    });
    return values;
  }

  // Packs a channel's codes, which are a byte each.
  void fill(int column, const uint8_t* row, int inputs) const {
    for (int index = 0; index < num_units; index++) {
      const uint8_t* source = row + index * kUnitInputs;
      const int count = inputs - index * kUnitInputs;
      uint8_t padded[kUnitInputs] = {};
      if (count < kUnitInputs) {
        std::copy_n(source, count, padded);
        source = padded;
      }

      if (codes == Codes::e4m3) {
        char* to = unit(index) + column;
        for (int i = 0; i < kUnitInputs; i++) {
          to[i * kPanel] = source[i];
        }
      } else {
        with_integer_codes(codes, [&](auto kind) ALWAYS_INLINE {
          pack_codes<kind()>(words_of(index, column), source);
        });
      }
    }
  }

  // Writes a channel's weights, times `scale`, as floats.
  void decode(int column, float scale, float* to, int inputs) const {
    const int side = column / kLanes;
    const int lane = column % kLanes;
    for (int first = 0; first < inputs; first += group) {
      const int at = first / group * kPanel + column;
      float factor = load_for_block(block_scales, first / block, side)[lane];
      float minimum = block_mins ? load_for_block(block_mins, first / block, side)[lane] : 0;
      factor *= group_scales ? group_scales[at] : 1;
      minimum *= group_mins ? group_mins[at] : 1;
      for (int input = first; input < std::min(inputs, first + group); input++) {
        to[input] = (value_of(column, input) * factor - minimum) * scale;
      }
    }
  }

 private:
  // Returns an array from this many bytes on, or null if it is null.
  template <class T>
  static const T* moved(const T* array, int64_t bytes) {
    return array ? (const T*)((const char*)array + bytes) : nullptr;
  }

  // Returns a channel's first word in a unit.
  uint32_t* words_of(int index, int column) const {
    uint32_t* words = reinterpret_cast<uint32_t*>(unit(index));
    return words + column / kLanes * bits_of(codes) * kLanes + column % kLanes;
  }

  // Returns what one code stands for, less the offset.
  float value_of(int column, int input) const {
    const int index = input / kUnitInputs;
    const int within = input % kUnitInputs;
    if (codes == Codes::e4m3) {
      const char* side = unit(index) + within * kPanel + column / kLanes * kLanes;
      return load_e4m3(side)[column % kLanes] * kE4M3Shortfall;
    }
    const uint32_t* words = words_of(index, column);
    const auto word = [words](int i) {
      return words[i * kLanes];
    };
    int code;
    with_integer_codes(codes, [&](auto kind) {
      code = extract_pair<kind()>(word, within / 2) >> within % 2 * 16 & 0xffff;
    });
    return (codes == Codes::e2m1 ? kE2M1[code] : code) - offset;
  }
};

// Packs `count` rows of [channels, inputs] codes, as the channels from `first_channel` on.
inline void fill_blocks(const Matrix& matrix, int first_channel, const uint8_t* rows, int count) {
  for (int row = 0; row < count; row++, rows += matrix.inputs) {
    const int column = matrix.column(first_channel + row);
    BlockPanel(matrix, column / kPanel).fill(column % kPanel, rows, matrix.inputs);
  }
}

}  // namespace ISA
