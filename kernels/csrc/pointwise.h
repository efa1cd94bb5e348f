// The ops that change each value of a row by itself, or by the row's length.
#pragma once

#include "op.h"
#include "vector_math.h"

namespace ISA {

// Writes `change(row, column, vector)` over each vector of some rows.
template <class Change>
struct Pointwise : RowOp {
  Rows rows;
  Change change;

  Pointwise(Rows rows, Change change) : rows(rows), change(change) {}

  int num_rows() const override {
    return rows.count(*step);
  }

  void run_row(int row) override {
    for (int i = 0; i < rows.width; i += kLanes) {
      store(rows[row] + i, change(row, i, load(rows[row] + i)));
    }
  }
};

// Writes the RMS norm of each row, or adds it to the residual that is there.
struct Normalize : RowOp {
  Rows out;
  Rows in;
  Norm norm;
  bool add_to_out;

  Normalize(Rows out, Rows in, Norm norm, bool add_to_out)
      : out(out), in(in), norm(norm), add_to_out(add_to_out) {}

  int num_rows() const override {
    return in.count(*step);
  }

  void run_row(int row) override {
    const float scale = inverse_rms(in[row], in.width, norm.eps);
    for (int i = 0; i < in.width; i += kLanes) {
      const Vec value = load(in[row] + i) * scale * load_first(norm.weight + i, in.width - i);
      store(out[row] + i, add_to_out ? load(out[row] + i) + value : value);
    }
  }
};

}  // namespace ISA
