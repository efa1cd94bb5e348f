// Gated DeltaNet, in three ops. microengine_kernels/settings.py describes its input and its state.
// Prompts, replies and drafts all take the same recurrence, one token at a time.
#pragma once

#include "rotary.h"
#include "scratch.h"

namespace ISA {

// This is a layer's sizes and small weights, and the states of all sequences.
struct DeltaNet {
  static constexpr int kMaxDrafts = 16;

  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  int num_taps;
  const float* convolution;
  const float* decay_rates;
  const float* decay_biases;
  Norm norm;

  float* states;
  int num_slots;
  int state_size;
  int history_start;
  int drafts_start;
  int count_index;

  int key_width() const {
    return key_heads * key_dim;
  }

  int value_width() const {
    return value_heads * value_dim;
  }

  int mixed_width() const {
    return 2 * key_width() + value_width();
  }

  int prepared_width() const {
    return mixed_width() + 2 * value_heads;
  }

  int history_length() const {
    return num_taps - 1 + kMaxDrafts;
  }

  // Returns the start of a slot's state.
  float* state(int slot) const {
    return states + int64_t(slot) * state_size;
  }

  // Returns where a slot's history has the convolution's input at a position.
  float* history(int slot, int position) const {
    return state(slot) + history_start + position % history_length() * mixed_width();
  }

  // Returns a prepared draft that a slot has set aside.
  float* draft(int slot, int depth) const {
    return state(slot) + drafts_start + depth * prepared_width();
  }
};

// This is one sequence's part of a step. All but the first two fields are positions.
struct DeltaSpan {
  int slot;
  int first_row;
  int start;
  int known;  // where its drafts begin
  int end;

  DeltaSpan(const Step& step, int seq)
      : slot(step.state_slots[seq]),
        first_row(step.query_start_loc[seq]),
        start(num_rows(step, seq) ? step.positions[first_row] : 0),
        known(step.known_lens[seq]),
        end(start + num_rows(step, seq)) {}

  static int num_rows(const Step& step, int seq) {
    return step.query_start_loc[seq + 1] - step.query_start_loc[seq];
  }
};

// Makes each row ready for the matrices: its convolved queries, keys and values, rates and decays.
struct PrepareDelta : RowOp {
  static constexpr float kLengthEps = 1e-6f;
  static constexpr float kSoftplusThreshold = 20;  // above it, softplus(x) rounds to x

  Rows prepared;
  Rows in;
  DeltaNet layer;

  PrepareDelta(Rows prepared, Rows in, DeltaNet layer) : prepared(prepared), in(in), layer(layer) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void plan() override {
    check_indices("state_slots", step->state_slots, step->num_seqs, layer.num_slots);
    for (int seq = 0; seq < step->num_seqs; seq++) {
      const DeltaSpan span(*step, seq);
      if (span.end - span.known > DeltaNet::kMaxDrafts) {
        throw std::out_of_range("a sequence has more drafts than its state can set aside");
      }
    }
    RowOp::plan();
  }

  void run_row(int row) override {
    float* to = prepared[row];
    convolve(to, row);
    for (int head = 0; head < 2 * layer.key_heads; head++) {
      const float length = head < layer.key_heads ? 1 / std::sqrt(float(layer.key_dim)) : 1;
      set_length(to + head * layer.key_dim, length);
    }

    const float* rates = in[row] + layer.mixed_width() + layer.value_width();
    const float* decays = rates + layer.value_heads;
    to += layer.mixed_width();
    for (int head = 0; head < layer.value_heads; head++) {
      const float x = decays[head] + layer.decay_biases[head];
      const float softplus = x > kSoftplusThreshold ? x : scalar::log1p(scalar::exp(x));
      to[head] = 1 / (1 + scalar::exp(-rates[head]));
      to[layer.value_heads + head] = scalar::exp(-layer.decay_rates[head] * softplus);
    }
  }

 private:
  // Writes the SiLU of a row's convolution, whose earlier inputs are in the batch or the history.
  void convolve(float* to, int row) const {
    const DeltaSpan span(*step, step->seq_indices[row]);
    const int position = step->positions[row];
    const int width = layer.mixed_width();
    std::fill_n(to, round_up(width, kLanes), 0.f);
    for (int back = std::min(position, layer.num_taps - 1); back >= 0; back--) {
      const bool in_batch = position - back >= span.start;
      const float* x = in_batch ? in[row - back] : layer.history(span.slot, position - back);
      const float* weights = layer.convolution + (layer.num_taps - 1 - back) * width;
      for (int i = 0; i < width; i += kLanes) {
        const Vec weight = load_first(weights + i, width - i);
        const Vec sum = mul_add(load_first(x + i, width - i), weight, load(to + i));
        store(to + i, back ? sum : silu(sum));
      }
    }
  }

  // Scales one query or key to a length.
  void set_length(float* x, float length) const {
    const int dim = layer.key_dim;
    const float scale = length / std::sqrt(sum_of_squares(x, dim) + kLengthEps);
    for (int i = 0; i < dim; i += kLanes) {
      store_first(x + i, load_first(x + i, dim - i) * scale, dim - i);
    }
  }
};

// Runs the gated delta rule. A task takes one value head of one sequence through all of its rows.
//
// A head's matrix is stored as [columns / 16][key_dim][16], on every instruction set. Columns do
// not interact, so two vectors of them stay in L1 while the rows go by.
struct ScanDelta : Op {
  // This points to two vectors of columns, whose rows are a cache line apart.
  struct Columns {
    float* halves[2];

    INLINE Vec& at(int row, int half) const {
      return *reinterpret_cast<Vec*>(halves[half] + row * kLineFloats);
    }
  };

  Rows out;
  Rows prepared;
  DeltaNet layer;
  Scratch& scratch;

  ScanDelta(Rows out, Rows prepared, DeltaNet layer, Scratch& scratch)
      : out(out), prepared(prepared), layer(layer), scratch(scratch) {}

  void plan() override {
    num_tasks = step->num_seqs * layer.value_heads;
    scratch.reserve(step->num_threads * 2 * layer.key_dim * kCacheLine);
  }

  void run(int task, int thread) override {
    const DeltaSpan span(*step, task / layer.value_heads);
    const int head = task % layer.value_heads;
    if (span.start == span.end) {
      return;
    }
    float* state = layer.state(span.slot);
    float* matrix = state + head * (layer.history_start / layer.value_heads);
    float* spare = scratch.floats() + thread * 2 * layer.key_dim * kLineFloats;

    for (int column = 0; column < layer.value_dim; column += 2 * kLanes) {
      Columns own = columns_of(matrix, column);
      for (int i = 0; span.start == 0 && i < layer.key_dim; i++) {
        own.at(i, 0) = own.at(i, 1) = Vec{};
      }
      for (int depth = 0; depth < num_accepted(span); depth++) {
        advance(own, layer.draft(span.slot, depth), head, column, /*result=*/nullptr);
      }
      for (int position = span.start; position < span.end; position++) {
        if (position == span.known) {  // drafts must not change the stored state
          own = copy_of(own, spare);
        }
        const int row = span.first_row + position - span.start;
        advance(own, prepared[row], head, column, out[row] + head * layer.value_dim + column);
      }
    }
  }

 private:
  // Returns the two vectors of a matrix that start at a column.
  Columns columns_of(float* matrix, int column) const {
    const auto start = [&](int first) {
      return matrix + first / kLineFloats * kLineFloats * layer.key_dim + first % kLineFloats;
    };
    return {{start(column), start(column + kLanes)}};
  }

  Columns copy_of(Columns given, float* room) const {
    const Columns copy = columns_of(room, 0);
    for (int i = 0; i < layer.key_dim; i++) {
      copy.at(i, 0) = given.at(i, 0);
      copy.at(i, 1) = given.at(i, 1);
    }
    return copy;
  }

  // Returns how many of the drafts that were set aside were accepted.
  int num_accepted(const DeltaSpan& span) const {
    const float behind = span.start - layer.state(span.slot)[layer.count_index];
    return span.start > 0 && behind > 0 ? std::min<float>(behind, DeltaNet::kMaxDrafts) : 0;
  }

  // Takes some columns through one prepared row, and writes their output if it is wanted.
  INLINE void advance(Columns state, const float* row, int head, int column, float* result) const {
    const int key_dim = layer.key_dim;
    const float* query = row + head / (layer.value_heads / layer.key_heads) * key_dim;
    const float* key = query + layer.key_width();
    const float* value = row + 2 * layer.key_width() + head * layer.value_dim + column;
    const float rate = row[layer.mixed_width() + head];
    const float decay = row[layer.mixed_width() + layer.value_heads + head];
    const int lanes[] = {layer.value_dim - column, layer.value_dim - column - kLanes};

    // The state moves what it recalls for this key towards the key's value.
    Vec changes[2] = {};
    for (int i = 0; i < key_dim; i++) {
      prefetch(&state.at(key_dim + i, 1));  // the next columns
      if constexpr (kLanes == kLineFloats) {
        prefetch(&state.at(2 * key_dim + i, 1));
      }
      changes[0] = mul_add(state.at(i, 0), splat(key[i]), changes[0]);
      changes[1] = mul_add(state.at(i, 1), splat(key[i]), changes[1]);
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      changes[half] =
          (load_first(value + half * kLanes, lanes[half]) - changes[half] * decay) * rate;
    }

    // The output is what the updated state recalls for the query.
    Vec recalled[2] = {};
    for (int i = 0; i < key_dim; i++) {
      UNROLL
      for (int half = 0; half < 2; half++) {
        const Vec updated = mul_add(changes[half], splat(key[i]), state.at(i, half) * decay);
        state.at(i, half) = updated;
        recalled[half] = mul_add(updated, splat(query[i]), recalled[half]);
      }
    }
    if (result) {
      store_first(result, recalled[0], lanes[0]);
      store_first(result + kLanes, recalled[1], lanes[1]);
    }
  }
};

// Applies each head's gated norm in place, and writes what the next step needs to the state.
struct FinishDelta : RowOp {
  Rows out;
  Rows prepared;
  Rows in;
  DeltaNet layer;

  FinishDelta(Rows out, Rows prepared, Rows in, DeltaNet layer)
      : out(out), prepared(prepared), in(in), layer(layer) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    float* result = out[row];
    for (int head = 0; head < out.width; head += layer.value_dim) {
      normalize(result + head, layer.value_dim, layer.norm.weight, layer.norm.eps);
    }
    const float* gates = in[row] + layer.mixed_width();
    for (int i = 0; i < out.width; i += kLanes) {
      store(result + i, load(result + i) * silu(load_first(gates + i, out.width - i)));
    }

    const DeltaSpan span(*step, step->seq_indices[row]);
    const int position = step->positions[row];
    // A later step starts at `known` or after it, and looks a few positions back.
    if (position > span.known - layer.num_taps) {
      std::copy_n(in[row], layer.mixed_width(), layer.history(span.slot, position));
    }
    if (position >= span.known) {
      std::copy_n(prepared[row], prepared.width, layer.draft(span.slot, position - span.known));
    }
    if (position == span.start) {
      layer.state(span.slot)[layer.count_index] = span.known;
    }
  }
};

}  // namespace ISA
