// The ops that copy rows by index: into a forward pass, to and from a cache, and out of it.
#pragma once

#include "block_panel.h"
#include "op.h"

namespace ISA {

// Looks up each token's embedding. It reads the packed layout, so that a table which is tied to the
// output layer is held in memory once.
struct Embed : RowOp {
  Rows out;
  Matrix table;
  // With `places`, it writes only the tokens that the adapter in `slot` has its own rows for.
  const int32_t* places;  // each token's row of `table`, or -1
  int slot;

  Embed(Rows out, Matrix table, const int32_t* places, int slot)
      : out(out), table(table), places(places), slot(slot) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void plan() override {
    if (!places) {  // or else the model's own table has checked them
      check_indices("token_ids", step->token_ids, step->num_tokens, table.outputs);
    }
    RowOp::plan();
  }

  void run_row(int row) override {
    const int token = places ? places[step->token_ids[row]] : step->token_ids[row];
    if (places && (token < 0 || step->lora_slots[step->seq_indices[row]] != slot)) {
      return;
    }
    if (table.has_blocks()) {
      const BlockPanel panel(table, token / kPanel);
      panel.decode(token % kPanel, table.scales[token], out[row], table.inputs);
      return;
    }
    table.with_type([&](auto element) {
      look_up<decltype(element)>(token, out[row]);
    });
  }

  // Writes one token's embedding as floats. W is the type of the table's weights.
  template <class W>
  INLINE void look_up(int token, float* to) const {
    if constexpr (std::is_integral_v<W>) {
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

// Overwrites the rows of the tokens that stand for media with the first part of what the step gives
// for them, or adds a later part.
struct PlaceMedia : RowOp {
  Rows out;
  int part;

  PlaceMedia(Rows out, int part) : out(out), part(part) {}

  int num_rows() const override {
    return step->num_media;
  }

  void plan() override {
    if (step->num_media && step->media_width < (part + 1) * out.width) {
      throw std::out_of_range("the media are narrower than the model's");
    }
    RowOp::plan();
  }

  void run_row(int row) override {
    const float* given = step->media + int64_t(row) * step->media_width + part * out.width;
    float* to = out[step->media_rows[row]];
    for (int i = 0; i < out.width; i++) {
      to[i] = part == 0 ? given[i] : to[i] + given[i];
    }
  }
};

// Copies between a buffer and a paged cache of floats. A token's row goes with its own slot, and an
// output's row with its next slot.
struct CopyPagedRows : RowOp {
  Rows rows;
  Rows cache;  // with a row for each slot
  int64_t num_slots;
  bool to_cache;

  CopyPagedRows(Rows rows, Rows cache, int64_t num_slots, bool to_cache)
      : rows(rows), cache(cache), num_slots(num_slots), to_cache(to_cache) {}

  int num_rows() const override {
    return rows.count(*step);
  }

  void plan() override {
    for (int row = 0; row < num_rows(); row++) {
      check_indices("the slots", slots() + row, is_padding(row) ? 0 : 1, num_slots);
    }
    RowOp::plan();
  }

  void run_row(int row) override {
    if (is_padding(row)) {
      return;
    }
    if (to_cache) {
      std::copy_n(rows[row], rows.width, cache[slots()[row]]);
    } else {
      std::copy_n(cache[slots()[row]], rows.width, rows[row]);
    }
  }

 private:
  // Tells whether a row is an output that only pads the step.
  bool is_padding(int row) const {
    return rows.outputs_only && slots()[row] == -1;
  }

  // Returns each row's slot.
  const int32_t* slots() const {
    return rows.outputs_only ? step->next_slots : step->pages.slot_mapping;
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
