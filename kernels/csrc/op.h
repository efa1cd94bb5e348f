// What the ops of a recorded forward pass have in common.
#pragma once

#include <stdexcept>
#include <string>

#include "thread_pool.h"

namespace ISA {

// One batch. Sequence s owns token rows [query_starts[s], query_starts[s + 1]).
struct Step {
  int num_tokens, num_outputs, num_seqs, table_width, threads;
  const int32_t *token_ids, *positions, *slots, *output_rows, *query_starts, *block_tables;
  int num_media;  // token rows whose embedding is given, and not looked up
  const int32_t* media_rows;
  const float* media;
};

// A float32 buffer with a row for each token of the step, or for each output. Each row has room for a
// multiple of kRowPadding floats, so whole vectors can be stored past `width`.
struct Rows {
  float* data;
  int width, stride;
  bool outputs_only;

  int count(const Step& step) const { return outputs_only ? step.num_outputs : step.num_tokens; }
  float* operator[](int row) const { return data + int64_t(row) * stride; }
};
constexpr int kRowPadding = 32;

// Memory that ops share, one after another. It only grows, and only while a step is planned.
class Scratch {
 public:
  void reserve(size_t bytes) {
    if (ceil_lines(bytes) > lines_.size()) lines_.resize(ceil_lines(bytes));
  }
  template <class T>
  T* as() { return reinterpret_cast<T*>(lines_.data()); }

 private:
  struct alignas(kCacheLine) Line { char bytes[kCacheLine]; };
  static size_t ceil_lines(size_t bytes) { return (bytes + kCacheLine - 1) / kCacheLine; }
  std::vector<Line> lines_;
};

struct Op : Phase {
  // Sets `tasks` for the step. Called in program order, on one thread, before anything runs.
  virtual void plan() = 0;
  const Step* step = nullptr;
};

// An op that treats each row by itself.
struct RowOp : Op {
  static constexpr int kRowsPerTask = 16;
  virtual int count() const = 0;
  virtual void run_row(int row) = 0;

  void plan() override { tasks = ceil_div(count(), kRowsPerTask); }
  void run(int task, int) override {
    const int end = std::min(count(), (task + 1) * kRowsPerTask);
    for (int row = task * kRowsPerTask; row < end; row++) run_row(row);
  }
};

// Indices become addresses, so a bad one must be an exception and not a stray write.
inline void check_indices(const char* name, const int32_t* values, int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; i++) {
    if (values[i] < 0 || values[i] >= limit) {
      throw std::out_of_range(std::string(name) + " holds " + std::to_string(values[i]) + ", outside [0, " +
                              std::to_string(limit) + ")");
    }
  }
}

template <class T>
INLINE float sum_of_squares(const T* x, int width) {
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec value = load_first(x + i, width - i);
    squares = mul_add(value, value, squares);
  }
  return sum_lanes(squares);
}

INLINE float inverse_rms(const float* x, int width, float eps) { return 1 / std::sqrt(sum_of_squares(x, width) / width + eps); }

struct PlaceMedia : RowOp {
  Rows out;
  explicit PlaceMedia(Rows out) : out(out) {}

  int count() const override { return step->num_media; }
  void run_row(int row) override { std::copy_n(step->media + int64_t(row) * out.width, out.width, out[step->media_rows[row]]); }
};

struct SelectOutputs : RowOp {
  Rows out, in;
  SelectOutputs(Rows out, Rows in) : out(out), in(in) {}

  int count() const override { return step->num_outputs; }
  void run_row(int row) override { std::copy_n(in[step->output_rows[row]], in.width, out[row]); }
};

}  // namespace ISA
