// The packed layout of a weight matrix.
#pragma once

#include <vector>

#include "codes.h"
#include "vector_math.h"

namespace ISA {

constexpr int kPanel = 2 * kLanes;  // output channels that are stored and computed together
constexpr int kSliceInputs = 2;     // inputs that are stored and computed together
constexpr int kDepthPadding = 32;   // the inputs are padded with zeros to a multiple of this

// A core reads memory about a third faster from eight places at once than from one.
constexpr int kStreams = 8;

// This is the format of a matrix that is quantised in blocks, and its scales. `BlockWeight` in
// microengine_kernels/blocks.py describes the fields. Only `block_scales` may not be null. An array
// of blocks is [panel][block][column], and one of groups is [panel][pair of groups][column][2].
struct Blocks {
  int bits;
  bool is_e4m3;
  bool has_table;
  uint8_t table[16];  // what each code is replaced with, before the offset is taken from it
  int offset;
  int group;  // 16 or 32; a format's larger groups are repeated
  int block;
  bool byte_inputs;
  DType scale_dtype;
  const int8_t* group_scales;
  const int8_t* group_mins;
  const void* block_scales;
  const void* block_mins;

  // Returns the largest code, after the table.
  int largest_code() const {
    return has_table ? *std::max_element(table, table + 16) : (1 << bits) - 1;
  }
};

// A matrix is a view of weights that are packed in the order in which the kernels read them.
//
// The output channels are cut into panels. A panel's channels lie across the lanes of two vectors,
// so each sum walks its inputs in order. A slice is two inputs of one panel, stored as
// [input][channel], or as [channel][input] as integers. A panel's slices are interleaved as
// kStreams streams, and a round is one slice from each stream. A stream is [panel][round], padded
// with zeros.
//
// bfloat16 weights are stored as 16-bit integers, with a scale for each channel.
//
// The codes of a matrix with `blocks` are [panel][slab]: see codes.h. They are one stream, because
// up to four arrays of scales are read beside them, and the prefetcher loses track of more.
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

  // Calls body with a value of the type that is stored, for a matrix without blocks.
  template <class Body>
  INLINE void with_type(Body body) const {
    if (dtype == DType::int8) {
      body(int8_t{});
    } else if (dtype == DType::bfloat16) {
      body(int16_t{});
    } else if (dtype == DType::float16) {
      body(Half{});
    } else {
      body(float{});
    }
  }

  // Tells whether the weights are multiplied as integers, in which case they need `scales`.
  bool integer_sums() const {
    return has_blocks() ? !blocks.is_e4m3 : dtype == DType::int8 || dtype == DType::bfloat16;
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

  // Returns the number of slabs in each panel.
  int num_slabs() const {
    return depth() / kSlabInputs;
  }

  // Returns the size of one slab.
  int64_t slab_bytes() const {
    return 2 * blocks.bits * sizeof(Bits);
  }

  // Returns the distance between streams. They start an eighth of a page apart, which keeps them
  // out of each other's cache sets.
  int64_t stream_bytes() const {
    constexpr int kPage = 4096;
    constexpr int kStagger = kPage / kStreams;
    const int64_t used = num_panels() * panel_bytes();
    const int64_t pages = (used - kStagger + kPage - 1) / kPage;
    return pages * kPage + kStagger;
  }

  // Returns the size of the memory that `data` must point to.
  int64_t bytes() const {
    return has_blocks() ? slab_bytes() * num_slabs() * num_panels() : kStreams * stream_bytes();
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
    constexpr bool kPaired = std::is_integral_v<W>;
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

  // Packs one channel's weights. A matrix with blocks is filled through `BlockPanel`.
  void fill(int channel, const void* row) const {
    const int to = column(channel);
    with_type([&](auto element) {
      using W = decltype(element);
      const W* source = static_cast<const W*>(row);
      if constexpr (std::is_same_v<W, int16_t>) {
        thread_local std::vector<int16_t> rounded;
        rounded.resize(depth());
        scales[to] = round_channel(rounded.data(), static_cast<const BFloat*>(row));
        source = rounded.data();
      }
      for_each_weight<W>(to, [source](int input, W& weight) {
        weight = source[input];
      });
    });
  }

 private:
  // Writes a channel as integers whose length is under 2^15, and returns their scale. As a power of
  // two, that leaves all but the smallest weights exact.
  float round_channel(int16_t* to, const BFloat* channel) const {
    constexpr float kMargin = 1.001f;
    constexpr float kLeastLength = 1e-20f;
    constexpr int kLengthExponent = 14;

    const float length = std::sqrt(sum_of_squares(channel, inputs));
    if (!std::isfinite(length)) {
      std::fill_n(to, inputs, 0);
      return NAN;
    }
    const int exponent = std::ilogb(std::max(kMargin * length, kLeastLength)) - kLengthExponent;
    const float inverse = std::ldexp(1.f, -exponent);
    for (int i = 0; i < inputs; i += kLanes) {
      store(to + i, load_first(channel + i, inputs - i) * inverse);
    }
    return 1 / inverse;
  }
};

}  // namespace ISA
