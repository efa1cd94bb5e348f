// A step in which each output of another step is a sequence of one token.
#pragma once

#include <numeric>
#include <vector>

#include "op.h"

namespace ISA {

// It has only the fields that attention reads.
class OutputStep {
 public:
  Step step;

  void follow(const Step& whole) {
    const int count = whole.num_outputs;
    indices_.resize(count + 1);
    std::iota(indices_.begin(), indices_.end(), 0);
    positions_.resize(count);
    for (int i = 0; i < count; i++) {
      positions_[i] = whole.positions[whole.output_rows[i]];
    }
    step.num_tokens = step.num_outputs = step.num_seqs = count;
    step.positions = positions_.data();
    step.seq_indices = step.query_start_loc = indices_.data();
    step.pages = pages_of_outputs(whole, whole.pages, tables_);
    step.window_pages = pages_of_outputs(whole, whole.window_pages, window_tables_);
    step.num_threads = whole.num_threads;
  }

 private:
  static Pages pages_of_outputs(const Step& whole, const Pages& pages,
                                std::vector<int32_t>& tables) {
    tables.clear();
    for (int i = 0; i < whole.num_outputs; i++) {
      const int32_t* table = pages.table(whole.seq_indices[whole.output_rows[i]]);
      tables.insert(tables.end(), table, table + pages.table_width);
    }
    return {.table_width = pages.table_width, .block_tables = tables.data()};
  }

  std::vector<int32_t> indices_;
  std::vector<int32_t> positions_;
  std::vector<int32_t> tables_;
  std::vector<int32_t> window_tables_;
};

}  // namespace ISA
