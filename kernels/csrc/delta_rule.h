// The gated delta rule. microengine_kernels/delta_rule.py describes the inputs.
#pragma once

#include "thread_pool.h"

namespace ISA {

// A run is the rows of one sequence. It has the layout of a row of the `runs` tensor.
struct DeltaRun {
  int32_t first_row;
  int32_t num_rows;
  int32_t num_kept;  // the rows after these are drafts, which must not change the stored state
  int32_t state_slot;
};

// These are the tensors and sizes of one call of the delta rule.
struct DeltaRuleArguments {
  const float* inputs;
  float* states;
  float* out;
  const DeltaRun* runs;
  int num_seqs;
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
};

// Runs the delta rule. A task takes one value head of one sequence through all of its rows.
struct DeltaRule : Phase, private DeltaRuleArguments {
  explicit DeltaRule(const DeltaRuleArguments& arguments) : DeltaRuleArguments(arguments) {
    num_tasks = num_seqs * value_heads;
  }

  void run(int task, int /*thread*/) override {
    const DeltaRun& run = runs[task / value_heads];
    const int head = task % value_heads;
    const int key_head = head / (value_heads / key_heads);

    // A row of `inputs` holds queries, keys, values, decays and rates, side by side.
    const int key_width = key_heads * key_dim;
    const int value_width = value_heads * value_dim;
    const int values_start = 2 * key_width;
    const int decays_start = values_start + value_width;
    const int rates_start = decays_start + value_heads;
    const int64_t input_width = rates_start + value_heads;

    const int64_t state_size = int64_t(key_dim) * value_dim;
    float* state = states + (int64_t(run.state_slot) * value_heads + head) * state_size;
    std::vector<float> draft_state;
    for (int64_t row = run.first_row; row < run.first_row + run.num_rows; row++) {
      if (row == run.first_row + run.num_kept) {
        draft_state.assign(state, state + state_size);
        state = draft_state.data();
      }

      const float* input = inputs + row * input_width;
      const float* query = input + key_head * key_dim;
      const float* key = query + key_width;
      const float* value = input + values_start + head * value_dim;
      const float decay = input[decays_start + head];
      const float rate = input[rates_start + head];
      for (int j = 0; j < value_dim; j += kLanes) {
        const int lanes = value_dim - j;

        // The state moves what it recalls for this key towards the key's value.
        Vec recalled{};
        for (int i = 0; i < key_dim; i++) {
          const Vec stored = load_first(state + i * value_dim + j, lanes);
          recalled = mul_add(stored, splat(key[i]), recalled);
        }
        const Vec change = (load_first(value + j, lanes) - recalled * decay) * rate;

        // The output is what the updated state recalls for the query.
        Vec result{};
        for (int i = 0; i < key_dim; i++) {
          float* stored = state + i * value_dim + j;
          const Vec decayed = load_first(stored, lanes) * decay;
          const Vec updated = mul_add(change, splat(key[i]), decayed);
          store_first(stored, updated, lanes);
          result = mul_add(updated, splat(query[i]), result);
        }
        store_first(out + row * value_width + head * value_dim + j, result, lanes);
      }
    }
  }
};

}  // namespace ISA
