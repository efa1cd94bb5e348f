// The packed layout of a weight matrix.
#pragma once

#include "codes.h"
#include "vector_math.h"

namespace ISA {

constexpr int kPanel = 2 * kLanes;  // output channels that are stored and computed together
constexpr int kSliceInputs = 2;     // inputs that are stored and computed together
constexpr int kDepthPadding = 32;   // the inputs are padded with zeros to a multiple of this

// A core reads memory about a third faster from eight places at once than from one.
constexpr int kStreams = 8;

// Weights of type W are multiplied as 16-bit integers where this is true, and else as floats.
template <class W>
constexpr bool kIntegerSums =
    std::is_same_v<W, int8_t> || (kBFloatAsIntegers && std::is_same_v<W, BFloat>);

// This is the format of a matrix that is quantised in blocks, and its scales. `BlockWeight` in
// microengine_kernels/blocks.py describes the fields. Each array is [panel][group or
// block][column], and may be null but for `block_scales`.
struct Blocks {
  Codes codes;
  int offset;
  int group;
  int block;
  bool byte_inputs;
  DType scale_dtype;
  const int8_t* group_scales;
  const int8_t* group_mins;
  const void* block_scales;
  const void* block_mins;

  // Returns how many inputs are summed before a group's scale is applied.
  int subgroup() const {
    return std::min(group, kUnitInputs);
  }

  // Tells whether the inputs are rounded to bytes. That needs groups whose sums fit 16 bits.
  bool takes_bytes() const {
    const bool has_room =
        codes == Codes::bits4 || codes == Codes::bits5 || (bits_of(codes) < 8 && !block_mins);
    const bool fits = has_room && group == byte_group(codes) && block % kUnitInputs == 0;
    return kHasByteProducts && byte_inputs && fits;
  }

  // Returns the size of group that goes with a kind of code and inputs in bytes.
  static constexpr int byte_group(Codes codes) {
    return codes == Codes::bits6 ? kUnitInputs / 2 : kUnitInputs;
  }

  // Returns what such sums take from every code to stay small: its offset, or else its middle.
  int centre() const {
    return block_mins && bits_of(codes) > 4 ? 1 << (bits_of(codes) - 1) : offset;
  }

  // Returns a bound on the size of a code, less the offset, times its group's scale.
  int largest_factor() const {
    const int end = codes == Codes::e2m1 ? 2 * kE2M1Offset + 1 : 1 << bits_of(codes);
    return std::max(offset, end - 1 - offset) * (group_scales ? 128 : 1);
  }
};

// A matrix is a view of weights that are packed in the order in which the kernels read them.
//
// The output channels are cut into panels. A panel's channels lie across the lanes of two vectors,
// so each sum walks its inputs in order. A slice is two inputs of one panel, stored as
// [input][channel], or as [channel][input] in bfloat16 and int8. A panel's slices are dealt in turn
// to kStreams streams, and a round is one slice from each stream. A stream is [panel][round],
// padded with zeros.
//
// The codes of a matrix with `blocks` are dealt to the streams a unit at a time: see codes.h.
//
// A gated matrix has gate channels in each panel's first vector and up channels in its second.
struct Matrix {
  void* data = nullptr;
  DType dtype;
  int outputs;  // half the number of channels, if the matrix is gated
  int inputs;
  bool gated = false;
  float* scales = nullptr;      // by column, what 1 stands for in integer sums
  const float* bias = nullptr;  // by column; may be null

  Blocks blocks = {};  // if the type is uint8, in which case it has `scales` too

  // Tells whether the matrix is quantised in blocks.
  bool has_blocks() const {
    return dtype == DType::uint8;
  }

  // Calls body with a value of the weights' type, for a matrix without blocks.
  template <class Body>
  INLINE void with_type(Body body) const {
    if (dtype == DType::int8) {
      body(int8_t{});
    } else {
      with_dtype(dtype, body);
    }
  }

  // Tells whether the weights are multiplied as integers, in which case they need `scales`.
  bool integer_sums() const {
    if (has_blocks()) {
      return blocks.codes != Codes::e4m3;
    }
    return dtype == DType::int8 || (kBFloatAsIntegers && dtype == DType::bfloat16);
  }

  // Returns the number of inputs, with their padding.
  int depth() const {
    return round_up(inputs, kDepthPadding);
  }

  // Returns the number of rounds in each panel.
  int num_rounds() const {
    return depth() / kSliceInputs / kStreams;
  }

  // Returns the number of panels. A gated panel gives one vector of outputs, and not two.
  int num_panels() const {
    return ceil_div(outputs, gated ? kLanes : kPanel);
  }

  // Returns the size of one slice.
  int slice_bytes() const {
    return kSliceInputs * kPanel * element_bytes(dtype);
  }

  // Returns the size of the part of a panel that lies in one stream.
  int64_t panel_bytes() const {
    return int64_t(num_rounds()) * slice_bytes();
  }

  // Returns the number of units in each panel.
  int num_units() const {
    return depth() / kUnitInputs;
  }

  // Returns the size of one unit.
  int64_t unit_bytes() const {
    return 2 * bits_of(blocks.codes) * sizeof(Bits);
  }

  // Returns the distance between streams. They start an eighth of a page apart, which keeps them
  // out of each other's cache sets.
  int64_t stream_bytes() const {
    constexpr int kPage = 4096;
    constexpr int kStagger = kPage / kStreams;
    const int64_t used = has_blocks()
                             ? ceil_div(num_panels() * num_units(), kStreams) * unit_bytes()
                             : num_panels() * panel_bytes();
    const int64_t pages = (used - kStagger + kPage - 1) / kPage;
    return pages * kPage + kStagger;
  }

  // Returns the size of the memory that `data` must point to.
  int64_t bytes() const {
    return kStreams * stream_bytes();
  }

  // Returns where a panel starts in the first stream.
  char* panel(int index) const {
    return static_cast<char*>(data) + index * panel_bytes();
  }

  // Returns the column that stores a channel. A gated matrix counts its gate channels first, then
  // its up channels.
  int column(int channel) const {
    if (!gated) {
      return channel;
    }
    const int output = channel % outputs;
    const int vector = channel / outputs;
    return output / kLanes * kPanel + vector * kLanes + output % kLanes;
  }

  // Calls visit(input, weight) with a reference to each weight of a column.
  template <class W, class Visit>
  INLINE void for_each_weight(int column, Visit visit) const {
    constexpr bool kPaired = std::is_same_v<W, BFloat> || std::is_same_v<W, int8_t>;
    constexpr int kColumnStride = kPaired ? kSliceInputs : 1;
    constexpr int kInputStride = kPaired ? 1 : kPanel;
    constexpr int kRoundInputs = kSliceInputs * kStreams;

    W* round = reinterpret_cast<W*>(panel(column / kPanel)) + column % kPanel * kColumnStride;
    const int64_t stream_stride = stream_bytes() / sizeof(W);
    const auto visit_round = [&](int first_input, int count) ALWAYS_INLINE {
      UNROLL
      for (int i = 0; i < count; i++) {
        const int stream = i / kSliceInputs;
        visit(first_input + i, round[stream * stream_stride + i % kSliceInputs * kInputStride]);
      }
    };

    const int last_whole_round = inputs - kRoundInputs;
    int input = 0;
    for (; input <= last_whole_round; input += kRoundInputs) {
      visit_round(input, kRoundInputs);
      round += kSliceInputs * kPanel;
    }
    visit_round(input, inputs - input);
  }

  // Packs `count` rows of a row-major [channels, inputs] tensor, as the channels from
  // `first_channel` on. A matrix with blocks is filled through `BlockPanel`.
  void fill(int first_channel, const void* rows, int count) const {
    with_type([&](auto element) {
      fill_as(first_channel, static_cast<const decltype(element)*>(rows), count);
    });
  }

 private:
  // Does the work of `fill`, for weights of type W.
  template <class W>
  INLINE void fill_as(int first_channel, const W* source, int count) const {
    for (int row = 0; row < count; row++) {
      const int to = column(first_channel + row);
      for_each_weight<W>(to, [source](int input, W& weight) {
        weight = source[input];
      });
      if constexpr (kBFloatAsIntegers && std::is_same_v<W, BFloat>) {
        scales[to] = unit_of(source);
      }
      source += inputs;
    }
  }

  // Returns a unit in which the channel is under 2^15 long. As a power of two, it leaves all but
  // the smallest weights exact.
  float unit_of(const BFloat* channel) const {
    constexpr float kMargin = 1.001f;
    constexpr float kLeastLength = 1e-20f;
    constexpr int kLengthExponent = 14;

    const float length = std::sqrt(sum_of_squares(channel, inputs));
    if (!std::isfinite(length)) {
      return NAN;
    }
    const int exponent = std::ilogb(std::max(kMargin * length, kLeastLength));
    return std::ldexp(1.f, exponent - kLengthExponent);
  }
};

}  // namespace ISA
