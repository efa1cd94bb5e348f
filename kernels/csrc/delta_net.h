// Gated DeltaNet and Mamba-2, in three ops. microengine_kernels/settings.py describes its input and
// its state. Prompts, replies and drafts all take the same recurrence, one token at a time.
#pragma once

#include "convolution.h"
#include "pointwise.h"
#include "rotary.h"
#include "scratch.h"

namespace ISA {

// This is a layer's sizes and small weights, and the states of all sequences.
struct DeltaNet {
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  Convolution convolution;  // whose histories lie within the states
  const float* decay_rates;
  const float* decay_biases;
  Norm norm;
  bool sigmoid_gates;
  const float* skips;  // only Mamba-2 has them

  float* states;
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

  // Returns the start of a slot's state.
  float* state(int slot) const {
    return states + int64_t(slot) * state_size;
  }

  // Returns a prepared draft that a slot has set aside.
  float* draft(int slot, int depth) const {
    return state(slot) + drafts_start + depth * prepared_width();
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
    layer.convolution.check(*step);
    RowOp::plan();
  }

  void run_row(int row) override {
    float* to = prepared[row];
    layer.convolution.apply(to, *step, in, row);
    for (int head = 0; !layer.skips && head < 2 * layer.key_heads; head++) {
      const float length = head < layer.key_heads ? 1 / std::sqrt(float(layer.key_dim)) : 1;
      set_length(to + head * layer.key_dim, length);
    }

    const float* rates = in[row] + layer.mixed_width() + layer.value_width();
    const float* decays = rates + layer.value_heads;
    to += layer.mixed_width();
    for (int head = 0; head < layer.value_heads; head++) {
      const float x = decays[head] + layer.decay_biases[head];
      const float softplus = x > kSoftplusThreshold ? x : scalar::log1p(scalar::exp(x));
      to[head] = layer.skips ? softplus : 1 / (1 + scalar::exp(-rates[head]));
      to[layer.value_heads + head] = scalar::exp(-layer.decay_rates[head] * softplus);
    }
  }

 private:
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
    const StateSpan span(*step, task / layer.value_heads);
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
  int num_accepted(const StateSpan& span) const {
    const float behind = span.start - layer.state(span.slot)[layer.count_index];
    return span.start > 0 && behind > 0 ? std::min<float>(behind, kMaxStateDrafts) : 0;
  }

  // Asks for a row of the columns that come next.
  INLINE void prefetch_next(Columns state, int row) const {
    prefetch(&state.at(layer.key_dim + row, 1));
    if constexpr (kLanes == kLineFloats) {
      prefetch(&state.at(2 * layer.key_dim + row, 1));
    }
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
    for (int i = 0; !layer.skips && i < key_dim; i++) {
      prefetch_next(state, i);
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
      if (layer.skips) {
        prefetch_next(state, i);
      }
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
    const float* values = prepared[row] + 2 * layer.key_width();
    for (int head = 0, first = 0; head < layer.value_heads; head++, first += layer.value_dim) {
      if (layer.skips) {
        write_scaled(result + first, values + first, layer.value_dim, layer.skips[head],
                     /*add=*/true);
      } else {
        normalize(result + first, layer.value_dim, layer.norm.weight, layer.norm.eps);
      }
    }
    const float* gates = in[row] + layer.mixed_width();
    for (int i = 0; i < out.width; i += kLanes) {
      const Vec gate = load_first(gates + i, out.width - i);
      store(result + i, load(result + i) * (layer.sigmoid_gates ? sigmoid(gate) : silu(gate)));
    }

    layer.convolution.remember(*step, in, row);
    const StateSpan span(*step, step->seq_indices[row]);
    const int position = step->positions[row];
    if (position >= span.known) {
      std::copy_n(prepared[row], prepared.width, layer.draft(span.slot, position - span.known));
    }
    if (position == span.start) {
      layer.state(span.slot)[layer.count_index] = span.known;
    }
  }
};

}  // namespace ISA
