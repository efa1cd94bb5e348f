// The ops that copy rows by index: embeddings into a forward pass, and the wanted rows out of it.
#pragma once

#include "matrix.h"
#include "op.h"

namespace ISA {

// Looks up each token's embedding. It reads the packed layout, so that a table which is tied to the
// output layer is held in memory once.
struct Embed : RowOp {
  Rows out;
  Matrix table;

  Embed(Rows out, Matrix table) : out(out), table(table) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void plan() override {
    check_indices("token_ids", step->token_ids, step->num_tokens, table.outputs);
    RowOp::plan();
  }

  void run_row(int row) override {
    table.with_type([&](auto element) {
      look_up<decltype(element)>(step->token_ids[row], out[row]);
    });
  }

  // Writes one token's embedding as floats. W is the type of the table's weights.
  template <class W>
  INLINE void look_up(int token, float* to) const {
    if constexpr (std::is_same_v<W, int8_t>) {
      table.for_each_weight<W>(token, [&](int input, W weight) {
        to[input] = weight * table.scales[token];
      });
    } else {
      W gathered[kLanes] = {};
      table.for_each_weight<W>(token, [&](int input, W weight) {
        const int lane = input % kLanes;
        gathered[lane] = weight;
        if (lane == kLanes - 1 || input + 1 == table.inputs) {
          store(to + input - lane, load(gathered));
        }
      });
    }
  }
};

// Overwrites the embeddings of the tokens that stand for media with the ones that the step gives.
struct PlaceMedia : RowOp {
  Rows out;

  explicit PlaceMedia(Rows out) : out(out) {}

  int num_rows() const override {
    return step->num_media;
  }

  void run_row(int row) override {
    const float* embedding = step->media + int64_t(row) * out.width;
    std::copy_n(embedding, out.width, out[step->media_rows[row]]);
  }
};

// Copies the rows of the tokens whose logits are wanted.
struct SelectOutputs : RowOp {
  Rows out;
  Rows in;

  SelectOutputs(Rows out, Rows in) : out(out), in(in) {}

  int num_rows() const override {
    return step->num_outputs;
  }

  void run_row(int row) override {
    std::copy_n(in[step->output_rows[row]], in.width, out[row]);
  }
};

}  // namespace ISA
