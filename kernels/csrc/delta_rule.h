// The gated delta rule for one sequence and head. microengine_kernels/delta_rule.py describes the inputs.
#pragma once

#include "op.h"

namespace ISA {

struct DeltaRule : Phase {
  const float* inputs;
  float *states, *out;
  const int32_t* runs;  // for each sequence: first row, rows, rows to keep, seat
  int key_heads, value_heads, key_dim, value_dim;

  void run(int task, int) override {
    const int32_t* run = runs + task / value_heads * 4;
    const int head = task % value_heads, keys = key_heads * key_dim, values = value_heads * value_dim;
    const int64_t size = int64_t(key_dim) * value_dim, width = 2 * keys + values + 2 * value_heads;
    float* state = states + (int64_t(run[3]) * value_heads + head) * size;
    std::vector<float> draft_state;
    for (int64_t row = run[0]; row < run[0] + run[1]; row++) {
      if (row == run[0] + run[2]) draft_state.assign(state, state + size), state = draft_state.data();
      const float *x = inputs + row * width, *query = x + head / (value_heads / key_heads) * key_dim, *key = query + keys;
      const float decay = x[2 * keys + values + head], rate = x[2 * keys + values + value_heads + head];
      for (int j = 0; j < value_dim; j += kLanes) {
        const int lanes = value_dim - j;
        Vec recalled{}, result{};
        for (int i = 0; i < key_dim; i++) recalled = mul_add(load_first(state + i * value_dim + j, lanes), splat(key[i]), recalled);
        const Vec change = (load_first(x + 2 * keys + head * value_dim + j, lanes) - recalled * decay) * rate;
        for (int i = 0; i < key_dim; i++) {
          const Vec updated = mul_add(change, splat(key[i]), load_first(state + i * value_dim + j, lanes) * decay);
          store_first(state + i * value_dim + j, updated, lanes);
          result = mul_add(updated, splat(query[i]), result);
        }
        store_first(out + row * values + head * value_dim + j, result, lanes);
      }
    }
  }
};

}  // namespace ISA
