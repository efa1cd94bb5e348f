// A causal convolution, whose earlier inputs are in the batch or in a sequence's history.
#pragma once

#include "op.h"
#include "vector_math.h"

namespace ISA {

constexpr int kMaxStateDrafts = 16;

// This is one sequence's part of a step. All but the first two fields are positions.
struct StateSpan {
  int slot;
  int first_row;
  int start;
  int known;  // where its drafts begin
  int end;

  StateSpan(const Step& step, int seq)
      : slot(step.state_slots[seq]),
        first_row(step.query_start_loc[seq]),
        start(num_rows(step, seq) ? step.positions[first_row] : 0),
        known(step.known_lens[seq]),
        end(start + num_rows(step, seq)) {}

  static int num_rows(const Step& step, int seq) {
    return step.query_start_loc[seq + 1] - step.query_start_loc[seq];
  }
};

// This is a layer's weights, and the histories of all sequences.
// microengine_kernels/settings.py describes them.
struct Convolution {
  int width;
  int num_taps;
  int dilation;
  bool has_silu;
  const float* weights;
  const float* bias;  // may be null

  float* histories;
  int num_slots;
  int64_t slot_stride;

  // Returns how far back the oldest tap looks.
  int reach() const {
    return (num_taps - 1) * dilation;
  }

  // Returns where a slot's history has the input at a position.
  float* history(int slot, int position) const {
    return histories + slot * slot_stride + position % (reach() + kMaxStateDrafts) * width;
  }

  // Throws if a step would reach outside the states.
  void check(const Step& step) const {
    check_indices("state_slots", step.state_slots, step.num_seqs, num_slots);
    for (int seq = 0; seq < step.num_seqs; seq++) {
      const StateSpan span(step, seq);
      if (span.end - span.known > kMaxStateDrafts) {
        throw std::out_of_range("a sequence has more drafts than its state can set aside");
      }
    }
  }

  // Writes a row's convolution, in whole vectors.
  void apply(float* to, const Step& step, Rows in, int row) const {
    const StateSpan span(step, step.seq_indices[row]);
    const int position = step.positions[row];
    std::fill_n(to, round_up(width, kLanes), 0.f);
    if (bias) {
      std::copy_n(bias, width, to);
    }
    for (int tap = std::min(position / dilation, num_taps - 1); tap >= 0; tap--) {
      const int back = tap * dilation;
      const bool in_batch = position - back >= span.start;
      const float* x = in_batch ? in[row - back] : history(span.slot, position - back);
      const float* own = weights + (num_taps - 1 - tap) * width;
      for (int i = 0; i < width; i += kLanes) {
        const Vec weight = load_first(own + i, width - i);
        const Vec sum = mul_add(load_first(x + i, width - i), weight, load(to + i));
        store(to + i, has_silu && tap == 0 ? silu(sum) : sum);
      }
    }
  }

  // Keeps a row's input if a later step may need it. No row of this step may still be applied.
  void remember(const Step& step, Rows in, int row) const {
    const StateSpan span(step, step.seq_indices[row]);
    // A later step starts at `known` or after it.
    if (step.positions[row] >= span.known - reach()) {
      std::copy_n(in[row], width, history(span.slot, step.positions[row]));
    }
  }
};

struct Convolve : RowOp {
  Rows out;
  Rows in;
  Convolution layer;

  Convolve(Rows out, Rows in, Convolution layer) : out(out), in(in), layer(layer) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void plan() override {
    layer.check(*step);
    RowOp::plan();
  }

  void run_row(int row) override {
    layer.apply(out[row], *step, in, row);
  }
};

}  // namespace ISA
