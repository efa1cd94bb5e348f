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

// Calls `body(row)` for each row of a buffer.
template <class Body>
struct EachRow : RowOp {
  Rows rows;
  Body body;

  EachRow(Rows rows, Body body) : rows(rows), body(body) {}

  int num_rows() const override {
    return rows.count(*step);
  }

  void run_row(int row) override {
    body(row);
  }
};

// Writes `x * factor` to `width` values, or adds it to them.
INLINE void write_scaled(float* to, const float* x, int width, float factor, bool add) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec value = load_first(x + i, width - i) * factor;
    store_first(to + i, add ? load_first(to + i, width - i) + value : value, width - i);
  }
}

// Writes the RMS norm of each row, or adds it to the residual that is there.
struct Normalize : RowOp {
  Rows out;
  Rows in;
  Norm norm;
  bool add_to_out;
  int size;  // of a group

  Normalize(Rows out, Rows in, Norm norm, bool add_to_out, int groups)
      : out(out), in(in), norm(norm), add_to_out(add_to_out), size(in.width / groups) {}

  int num_rows() const override {
    return in.count(*step);
  }

  void run_row(int row) override {
    for (int first = 0; first < in.width; first += size) {
      const float scale = inverse_rms(in[row] + first, size, norm.eps);
      for (int i = first, lanes = size; lanes > 0; i += kLanes, lanes -= kLanes) {
        const Vec value = load(in[row] + i) * scale * load_first(norm.weight + i, lanes);
        store_first(out[row] + i, add_to_out ? load(out[row] + i) + value : value, lanes);
      }
    }
  }
};

}  // namespace ISA
