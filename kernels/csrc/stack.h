// The ops that multiply by a stack of matrices, each of which takes rows of its own.
#pragma once

#include "matmul.h"
#include "scratch.h"

namespace ISA {

// This is the base of such ops. A task is one matrix's rows against a range of its panels. It tiles
// those rows in its thread's own room, since few other tasks want them.
struct StackOp : Op {
  static constexpr int kTasksPerThread = 4;

  std::vector<Matrix> matrices;
  Gate gate;
  Scratch& scratch;
  int num_ranges = 0;

  StackOp(std::vector<Matrix> matrices, Gate gate, Scratch& scratch)
      : matrices(std::move(matrices)), gate(gate), scratch(scratch) {}

  // Makes tasks for this many matrices, and gives each thread `extra_words` beyond what it needs.
  void plan_for(int num_matrices, int64_t extra_words = 0) {
    const int wanted_tasks = step->num_threads > 1 ? kTasksPerThread * step->num_threads : 1;
    const int wanted_ranges = ceil_div(wanted_tasks, std::max(1, num_matrices));
    num_ranges = std::min(matrices[0].num_panels(), wanted_ranges);
    num_tasks = num_matrices * num_ranges;

    extra_start_ = TiledInput(matrices[0], block_rows()).words();
    thread_words_ = extra_start_ + extra_words;
    scratch.reserve(step->num_threads * thread_words_ * sizeof(float));
  }

  // Returns the most rows that `multiply` takes at once.
  int block_rows() const {
    return Matmul{.matrix = matrices[0]}.tiles_per_block() * kTileRows;
  }

  // Returns a task's panels.
  Range panels_of(int task) const {
    return Range::part(matrices[0].num_panels(), task % num_ranges, num_ranges);
  }

  // Returns a thread's `extra_words`.
  float* extra_room(int thread) const {
    return scratch.floats() + thread * thread_words_ + extra_start_;
  }

  // Multiplies `count` rows by a task's panels of one matrix. `source(i)` returns row i.
  template <class Source>
  void multiply(Rows out, int matrix, int count, Source source, Norm norm, int task, int thread,
                const LoraTerms* loras = nullptr) {
    const Matmul matmul{.matrix = matrices[matrix], .gate = gate, .loras = loras};
    const Range panels = panels_of(task);
    matmul.warm(panels.first);

    float* room = scratch.floats() + thread * thread_words_;
    const TiledInput tiled(matmul.matrix, count, room);
    for (int row = 0; row < count; row++) {
      tiled.write(row, source(row), matmul.matrix.inputs, norm);
    }
    matmul.run(out, tiled, {.first = 0, .end = tiled.num_tiles}, panels);
  }

 private:
  int64_t extra_start_ = 0;
  int64_t thread_words_ = 0;
};

// Multiplies each head of every row by a matrix of its own.
struct MultiplyByHead : StackOp {
  Rows out;
  Rows in;

  MultiplyByHead(Rows out, Rows in, std::vector<Matrix> matrices, Scratch& scratch)
      : StackOp(std::move(matrices), Gate{}, scratch), out(out), in(in) {}

  void plan() override {
    plan_for(matrices.size(), int64_t(block_rows()) * padded_outputs());
  }

  void run(int task, int thread) override {
    const int head = task / num_ranges;
    const int inputs = matrices[head].inputs;
    const int outputs = matrices[head].outputs;
    const int first_column = panels_of(task).first * kPanel;
    const int end_column = std::min(outputs, panels_of(task).end * kPanel);

    // A matmul stores whole panels, which could reach into the next head. So it writes elsewhere.
    const Rows products{.data = extra_room(thread), .width = outputs, .stride = padded_outputs()};
    for (int first = 0; first < in.count(*step); first += block_rows()) {
      const int count = std::min(block_rows(), in.count(*step) - first);
      const auto source = [&](int row) {
        return in[first + row] + head * inputs;
      };
      multiply(products, head, count, source, Norm{}, task, thread);
      for (int row = 0; row < count; row++) {
        std::copy(products[row] + first_column, products[row] + end_column,
                  out[first + row] + head * outputs + first_column);
      }
    }
  }

 private:
  // Returns the room that one head's outputs take.
  int padded_outputs() const {
    return round_up(matrices[0].outputs, kRowPadding);
  }
};

}  // namespace ISA
