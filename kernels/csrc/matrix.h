// The packed weight layout, and the embedding lookup that reads it.
#pragma once

#include "op.h"

namespace ISA {

constexpr int kPanel = 2 * kLanes;  // output channels that are stored and computed together
constexpr int kDepthPadding = 32;

// A core reads memory about a third faster from eight places at once than from one.
constexpr int kStreams = 8;

// Output channels lie across the lanes, so each sum walks its inputs in order. A step is two inputs of one panel:
// [input][channel], or [channel][input] in bfloat16 and int8. Steps are dealt in turn to kStreams streams, each
// of which is [panel][step], zero-padded.
// A gated matrix has gate channels in each panel's first vector and up channels in its second.
struct Matrix {
  void* data;
  DType dtype;
  int outputs, inputs;
  bool gated;
  float* scales = nullptr;  // by column, what 1 stands for in integer sums

  template <class Body>
  INLINE void with_type(Body body) const {
    if (dtype == DType::int8) body(int8_t{});
    else with_dtype(dtype, body);
  }

  int depth() const { return round_up(inputs, kDepthPadding); }
  int outputs_per_panel() const { return gated ? kLanes : kPanel; }
  int panels() const { return ceil_div(outputs, outputs_per_panel()); }
  bool integer_sums() const { return dtype == DType::int8 || (kBFloatAsIntegers && dtype == DType::bfloat16); }
  int step_bytes() const { return 2 * kPanel * (dtype == DType::float32 ? 4 : dtype == DType::int8 ? 1 : 2); }
  int64_t panel_bytes() const { return int64_t(depth() / 2 / kStreams) * step_bytes(); }  // in each stream
  // Streams start an eighth of a page apart, which keeps them out of each other's cache sets.
  int64_t stream_bytes() const { return (panels() * panel_bytes() + 4095 - 512) / 4096 * 4096 + 512; }
  int64_t bytes() const { return kStreams * stream_bytes(); }
  char* panel(int index) const { return static_cast<char*>(data) + index * panel_bytes(); }

  // Where a channel is stored. A gated matrix counts its gate channels first, then its up channels.
  int column(int channel) const {
    if (!gated) return channel;
    const int output = channel % outputs;
    return output / kLanes * kPanel + channel / outputs * kLanes + output % kLanes;
  }

  // Calls visit(input, weight) for each weight of a column.
  template <class W, class Visit>
  INLINE void walk(int column, Visit visit) const {
    constexpr bool paired = std::is_same_v<W, BFloat> || std::is_same_v<W, int8_t>;
    W* first = reinterpret_cast<W*>(panel(column / kPanel)) + column % kPanel * (paired ? 2 : 1);
    const int64_t stream = stream_bytes() / sizeof(W);
    const auto round = [&](int start, int count) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < count; i++) visit(start + i, first[i / 2 * stream + i % 2 * (paired ? 1 : kPanel)]);
    };
    int input = 0;
    for (const int end = inputs - 2 * kStreams; input <= end; input += 2 * kStreams, first += 2 * kPanel) round(input, 2 * kStreams);
    round(input, inputs - input);
  }

  // Takes `count` rows of a row-major [channels, inputs] tensor.
  void fill(int first_channel, const void* rows, int count) const {
    with_type([&](auto element) {
      using W = decltype(element);
      const W* source = static_cast<const W*>(rows);
      for (int row = 0; row < count; row++, source += inputs) {
        const int to = column(first_channel + row);
        walk<W>(to, [source](int input, W& weight) { weight = source[input]; });
        if constexpr (kBFloatAsIntegers && std::is_same_v<W, BFloat>) scales[to] = unit_of(source);
      }
    });
  }

  // The channel is under 2^15 units long. As a power of two, the unit leaves all but its smallest weights exact.
  float unit_of(const BFloat* channel) const {
    const float length = std::sqrt(sum_of_squares(channel, inputs));
    return std::isfinite(length) ? std::ldexp(1.f, std::ilogb(std::max(1.001f * length, 1e-20f)) - 14) : NAN;
  }
};

// Reads the packed layout, so that a tied output layer is held in memory once.
struct Embed : RowOp {
  Rows out;
  Matrix table;
  Embed(Rows out, Matrix table) : out(out), table(table) {}

  int count() const override { return step->num_tokens; }

  void plan() override {
    check_indices("token_ids", step->token_ids, step->num_tokens, table.outputs);
    RowOp::plan();
  }

  void run_row(int row) override {
    const int id = step->token_ids[row];
    float* to = out[row];
    table.with_type([&](auto element) {
      using W = decltype(element);
      if constexpr (std::is_same_v<W, int8_t>) {
        table.walk<W>(id, [&](int input, W weight) { to[input] = weight * table.scales[id]; });
      } else {
        W gathered[kLanes] = {};
        table.walk<W>(id, [&](int input, W weight) {
          gathered[input % kLanes] = weight;
          if (input % kLanes == kLanes - 1 || input + 1 == table.inputs) store(to + input - input % kLanes, load(gathered));
        });
      }
    });
  }
};

}  // namespace ISA
