// The two ops of a linear layer: one lays out the input, and the other multiplies it.
#pragma once

#include "matmul.h"
#include "scratch.h"

namespace ISA {

// Applies an optional RMS norm to each row, and writes it to its tile at the start of the scratch.
struct TileRows : RowOp {
  Rows in;
  Norm norm;
  Matrix matrix;
  Scratch& scratch;

  TileRows(Rows in, Norm norm, Matrix matrix, Scratch& scratch)
      : in(in), norm(norm), matrix(matrix), scratch(scratch) {}

  // Returns the tiles of this step. They move if the scratch grows.
  TiledInput tiled() const {
    return TiledInput(matrix, num_rows(), scratch.floats());
  }

  int num_rows() const override {
    return in.count(*step);
  }

  void plan() override {
    scratch.reserve(tiled().words() * sizeof(float));
    RowOp::plan();
  }

  void run_row(int row) override {
    tiled().write(row, in[row], in.width, norm);
  }
};

// Does the same, and beside it shrinks the rows that have adapters. A group of those is a task.
struct TileAndShrinkRows : TileRows {
  LoraTerms loras;
  int num_groups = 0;

  TileAndShrinkRows(Rows in, Norm norm, Matrix matrix, Scratch& scratch, LoraTerms loras)
      : TileRows(in, norm, matrix, scratch), loras(loras) {}

  void plan() override {
    TileRows::plan();
    num_groups = loras.plan(step->num_threads);
    num_tasks += num_groups;
  }

  void warm(int task) override {
    if (task < num_groups) {
      loras.warm(task);
    }
  }

  void run(int task, int thread) override {
    if (task < num_groups) {
      loras.shrink(task, thread);
    } else {
      TileRows::run(task - num_groups, thread);
    }
  }
};

// Multiplies tiled rows by a matrix. A task is a block of tiles against a range of panels.
struct Multiply : Op {
  // A few tiles are bound by memory and want long streams, so each thread gets one range. More are
  // bound by compute, and small tasks even them out.
  static constexpr int kMostMemoryBoundTiles = 4;
  static constexpr int kComputeBoundRangesPerThread = 8;

  Rows out;
  const TileRows& in;
  Matmul matmul;
  int num_blocks = 0;
  int num_ranges = 0;

  Multiply(Rows out, const TileRows& in, Matmul matmul) : out(out), in(in), matmul(matmul) {}

  void plan() override {
    const TiledInput tiled = in.tiled();
    num_blocks = ceil_div(tiled.num_tiles, matmul.tiles_per_block());

    int wanted_ranges = step->num_threads;
    if (tiled.num_tiles > kMostMemoryBoundTiles && step->num_threads > 1) {
      wanted_ranges *= kComputeBoundRangesPerThread;
    }
    num_ranges = std::min(matmul.matrix.num_panels(), wanted_ranges);
    num_tasks = num_blocks * num_ranges;
  }

  void warm(int task) override {
    matmul.warm(panels_of(task).first);
  }

  void run(int task, int /*thread*/) override {
    const TiledInput tiled = in.tiled();
    const Range tiles = Range::part(tiled.num_tiles, task / num_ranges, num_blocks);
    matmul.run(out, tiled, tiles, panels_of(task));
  }

 private:
  // Returns a task's panels.
  Range panels_of(int task) const {
    return Range::part(matmul.matrix.num_panels(), task % num_ranges, num_ranges);
  }
};

}  // namespace ISA
