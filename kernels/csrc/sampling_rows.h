// The inputs of the sampling kernels, with the names and layout of microengine_kernels/rows.py.
#pragma once

#include <cstdint>

namespace ISA {

constexpr int32_t kNoToken = -1;
constexpr int kMaskWordBits = 32;

// This is what the kernels need to know about one row of logits. It mirrors `ROW_SETTINGS`.
struct RowSettings {
  float inverse_temperature;  // 0 means greedy
  float log_min_p;
  float top_p;
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
  int32_t top_k;     // 0 means off
  uint32_t key_low;  // the two halves of the noise key
  uint32_t key_high;
  uint32_t position;      // of the token to draw, in the output
  int32_t entries_start;  // the row's run of `SamplingRows::entries`
  int32_t num_entries;
  int32_t recent_start;  // the row's run of `SamplingRows::recent`
  int32_t num_recent;
  int32_t num_subtracted;  // the pairs of a token and a float that follow that run
  int32_t mask_index;      // into `SamplingRows::masks`, or negative for no mask
};

// An entry is a token that a row penalises or biases.
struct Entry {
  int32_t id;
  int32_t count;  // in the output; negative if the token is in neither prompt nor output
  float bias;
};

// This says what to do with each row of logits.
struct SamplingRows {
  const RowSettings* settings;
  const Entry* entries;
  const int32_t* recent;  // output tokens that `entries` does not count yet
  const uint32_t* masks;  // each has a bit for every token, set where the token is allowed
};

}  // namespace ISA
