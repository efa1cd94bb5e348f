// One panel of a matrix that is quantised in blocks: where its parts are, and how they are filled.
#pragma once

#include "matrix.h"

namespace ISA {

constexpr int kSlabsAhead = 16;  // how far ahead codes are prefetched

// This is a view of one panel's codes and scales.
struct BlockPanel : Blocks {
  char* data;
  int64_t slab_bytes;
  int num_slabs;
  int num_group_pairs;
  int num_blocks;

  BlockPanel(const Matrix& matrix, int64_t panel)
      : Blocks(matrix.blocks),
        data(static_cast<char*>(matrix.data) + panel * matrix.num_slabs() * matrix.slab_bytes()),
        slab_bytes(matrix.slab_bytes()),
        num_slabs(matrix.num_slabs()),
        num_group_pairs(ceil_div(matrix.depth(), 2 * group)),
        num_blocks(ceil_div(matrix.depth(), block)) {
    const int64_t scale_bytes = panel * num_blocks * kPanel * element_bytes(scale_dtype);
    group_scales = moved(group_scales, panel * num_group_pairs * 2 * kPanel);
    group_mins = moved(group_mins, panel * num_group_pairs * 2 * kPanel);
    block_scales = moved(block_scales, scale_bytes);
    block_mins = moved(block_mins, scale_bytes);
  }

  // Returns the start of a slab. An index past the last leads into the next panels.
  INLINE char* slab(int index) const {
    return data + index * slab_bytes;
  }

  // Starts to fetch a slab's codes.
  template <int SlabBytes>
  INLINE void prefetch_slab(int index) const {
    const char* codes = slab(index);
    UNROLL
    for (int i = 0; i < SlabBytes; i += kCacheLine) {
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

  // Packs a channel's codes, which are a byte each, with their padding.
  void fill(int column, const uint8_t* codes) const {
    if (is_e4m3) {
      for (int input = 0; input < num_slabs * kSlabInputs; input++) {
        slab(input / kSlabInputs)[input % kSlabInputs * kPanel + column] = codes[input];
      }
      return;
    }
    with_bits(bits, [panel = *this, column, codes](auto size) {
      for (int index = 0; index < panel.num_slabs; index++) {
        pack_codes<size()>(panel.words_of(index, column), codes + index * kSlabInputs);
      }
    });
  }

  // Writes a channel's weights, times `scale`, as floats.
  void decode(int column, float scale, float* to, int inputs) const {
    const int side = column / kLanes;
    const int lane = column % kLanes;
    for (int first = 0; first < inputs; first += group) {
      const int at = (first / group / 2 * kPanel + column) * 2 + first / group % 2;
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

  // Returns a channel's first word in a slab.
  uint32_t* words_of(int index, int column) const {
    uint32_t* words = reinterpret_cast<uint32_t*>(slab(index));
    return words + column / kLanes * bits * kLanes + column % kLanes;
  }

  // Returns what one code stands for, less the offset.
  float value_of(int column, int input) const {
    const int index = input / kSlabInputs;
    const int within = input % kSlabInputs;
    if (is_e4m3) {
      const char* side = slab(index) + within * kPanel + column / kLanes * kLanes;
      return load_e4m3(side)[column % kLanes] * kE4M3Shortfall;
    }
    const uint32_t* words = words_of(index, column);
    const auto word = [words](int i) {
      return words[i * kLanes];
    };
    int code;
    with_bits(bits, [&](auto size) {
      code = extract_quad<size()>(word, within / 4) >> within % 4 * 8 & 255;
    });
    return (has_table ? table[code] : code) - offset;
  }
};

}  // namespace ISA
