// The packed weight layout, and the embedding lookup that reads it.
#pragma once

#include "op.h"

namespace ISA {

constexpr int kPanel = 2 * kLanes;  // output channels that are stored and computed together
constexpr int kDepthPadding = 32;

// Weights as [panel][input][channel], zero-padded: output channels lie across the lanes, so each
// sum walks its inputs in order. bfloat16 and int8 are [panel][input / 2][channel][2].
// A gated matrix has gate channels in each panel's first vector and up channels in its second.
struct Matrix {
  void* data;
  DType dtype;
  int outputs, inputs;
  bool gated;
  const float* scales = nullptr;  // of int8 weights, by column

  template <class Body>
  INLINE void with_type(Body body) const {
    if (dtype == DType::int8) body(int8_t{});
    else with_dtype(dtype, body);
  }

  int depth() const { return round_up(inputs, kDepthPadding); }
  int outputs_per_panel() const { return gated ? kLanes : kPanel; }
  int panels() const { return ceil_div(outputs, outputs_per_panel()); }
  int64_t panel_bytes() const { return int64_t(depth()) * kPanel * (dtype == DType::float32 ? 4 : dtype == DType::int8 ? 1 : 2); }
  int64_t bytes() const { return panels() * panel_bytes(); }
  char* panel(int index) const { return static_cast<char*>(data) + index * panel_bytes(); }

  // Where a channel is stored. A gated matrix counts its gate channels first, then its up channels.
  int column(int channel) const {
    if (!gated) return channel;
    const int output = channel % outputs;
    return output / kLanes * kPanel + channel / outputs * kLanes + output % kLanes;
  }

  template <class W>
  W& at(int column, int input) const {
    constexpr int run = std::is_same_v<W, BFloat> || std::is_same_v<W, int8_t> ? 2 : 1;
    return reinterpret_cast<W*>(panel(column / kPanel))[(input / run * kPanel + column % kPanel) * run + input % run];
  }

  // Takes `count` rows of a row-major [channels, inputs] tensor.
  void fill(int first_channel, const void* rows, int count) const {
    with_type([&](auto element) {
      using W = decltype(element);
      const W* source = static_cast<const W*>(rows);
      for (int row = 0; row < count; row++) {
        const int to = column(first_channel + row);
        for (int input = 0; input < inputs; input++) at<W>(to, input) = *source++;
      }
    });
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
    if (const int id = step->token_ids[row]; table.dtype == DType::int8) {
      for (int i = 0; i < table.inputs; i++) out[row][i] = table.at<int8_t>(id, i) * table.scales[id];
      return;
    }
    with_dtype(table.dtype, [&](auto element) {
      using W = decltype(element);
      for (int i = 0; i < table.inputs; i += kLanes) {
        W gathered[kLanes];
        for (int lane = 0; lane < kLanes; lane++) gathered[lane] = table.at<W>(step->token_ids[row], i + lane);
        store(out[row] + i, load(gathered));
      }
    });
  }
};

}  // namespace ISA
