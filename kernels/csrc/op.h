// What the ops of a recorded forward pass have in common.
#pragma once

#include <stdexcept>
#include <string>

#include "thread_pool.h"

namespace ISA {

// This says where some layers find their keys, and where they write new ones.
struct Pages {
  const int32_t* slot_mapping = nullptr;  // [num_tokens]
  int table_width = 0;
  const int32_t* block_tables = nullptr;  // [num_seqs, table_width]

  // Returns a sequence's blocks.
  const int32_t* table(int seq) const {
    return block_tables + int64_t(seq) * table_width;
  }
};

// A step is one batch, as the ops see it. A field that no op of the program reads may be left out.
// microengine_kernels/interface.py describes the fields.
struct Step {
  int num_tokens = 0;
  const int32_t* token_ids = nullptr;     // [num_tokens]
  const int32_t* positions = nullptr;     // [num_tokens]
  const int32_t* seq_indices = nullptr;   // [num_tokens]
  const float* rope_positions = nullptr;  // [axes, num_tokens]

  int num_outputs = 0;
  const int32_t* output_rows = nullptr;  // [num_outputs]
  const int32_t* next_slots = nullptr;   // [num_outputs]

  // Sequence s owns the tokens from query_start_loc[s] up to query_start_loc[s + 1].
  int num_seqs = 0;
  const int32_t* query_start_loc = nullptr;  // [num_seqs + 1]
  const int32_t* known_lens = nullptr;       // [num_seqs]
  const int32_t* state_slots = nullptr;      // [num_seqs]
  const int32_t* lora_slots = nullptr;       // [num_seqs]
  Pages pages;
  Pages window_pages;  // for the layers that have a window; they may be the same

  int num_media = 0;
  int media_width = 0;
  const int32_t* media_rows = nullptr;  // [num_media]
  const float* media = nullptr;         // [num_media, media_width]

  int num_threads = 0;  // set by the program, from the pool that runs it

  // Returns the pages of a layer with this window, where 0 means none.
  const Pages& pages_for(int window) const {
    return window ? window_pages : pages;
  }
};

// This is an RMS norm. With a null weight there is none.
struct Norm {
  const float* weight = nullptr;
  float eps = 0;
};

constexpr int kRowPadding = 32;

// This is a float32 buffer with a row for each token of the step, or for each output. Each row has
// room for a multiple of kRowPadding floats, so whole vectors can be stored past `width`.
struct Rows {
  float* data;
  int width;
  int stride;
  bool outputs_only;

  // Returns how many of the rows a step uses.
  int count(const Step& step) const {
    return outputs_only ? step.num_outputs : step.num_tokens;
  }

  // Returns the start of a row.
  float* operator[](int row) const {
    return data + int64_t(row) * stride;
  }

  // Returns the rows from `row` on.
  Rows from(int row) const {
    return {.data = (*this)[row], .width = width, .stride = stride, .outputs_only = outputs_only};
  }
};

// An op is one phase of a forward pass.
struct Op : Phase {
  // Sets `num_tasks` for the step. It is called in program order, on one thread, before any op
  // runs.
  virtual void plan() = 0;

  const Step* step = nullptr;  // the program's current step
};

// A row op treats each row by itself, and a task is a few neighbouring rows.
struct RowOp : Op {
  static constexpr int kMostRowsPerTask = 16;
  static constexpr int kLeastRowsPerTask = 2;

  int rows_per_task = 0;

  // Returns how many rows the step has for this op.
  virtual int num_rows() const = 0;

  // Computes one row.
  virtual void run_row(int row) = 0;

  void plan() override {
    const int even_share = ceil_div(num_rows(), step->num_threads);
    rows_per_task = std::clamp(even_share, kLeastRowsPerTask, kMostRowsPerTask);
    num_tasks = ceil_div(num_rows(), rows_per_task);
  }

  void run(int task, int /*thread*/) override {
    const int end = std::min(num_rows(), (task + 1) * rows_per_task);
    for (int row = task * rows_per_task; row < end; row++) {
      run_row(row);
    }
  }
};

// Throws unless every value is in [0, limit). Indices become addresses, so a bad one must be an
// exception and not a stray write.
inline void check_indices(const char* name, const int32_t* values, int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; i++) {
    if (values[i] < 0 || values[i] >= limit) {
      throw std::out_of_range(std::string(name) + " holds " + std::to_string(values[i]) +
                              ", outside [0, " + std::to_string(limit) + ")");
    }
  }
}

}  // namespace ISA
