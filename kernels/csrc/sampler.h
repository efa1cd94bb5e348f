// The sampling ops over a batch of logits, with a task for each row.
// microengine_kernels/sampling.py describes their results.
#pragma once

#include <functional>

#include "logits_row.h"
#include "thread_pool.h"

namespace ISA {

// This is a view of rows of logits, in each of which the elements are adjacent.
struct Logits {
  const void* data;
  DType dtype;
  int num_rows;
  int vocab_size;
  int64_t stride;

  // Copies a row under an optional mask. Returns false if the row holds NaN or +inf.
  bool copy_row(int row, LogitsRow& copy, const uint32_t* mask = nullptr) const {
    bool valid = false;
    with_dtype(dtype, [&](auto element) {
      const auto* first = static_cast<const decltype(element)*>(data) + row * stride;
      valid = copy.read_from(first, vocab_size, mask);
    });
    return valid;
  }
};

// Calls visit(row, copy) for each row, with a LogitsRow that the thread keeps between calls.
struct ForEachRow : Phase {
  using Visit = std::function<void(int, LogitsRow&)>;
  Visit visit;

  ForEachRow(int num_rows, Visit visit) : visit(std::move(visit)) {
    num_tasks = num_rows;
  }

  void run(int row, int /*thread*/) override {
    thread_local LogitsRow copy;
    visit(row, copy);
  }
};

// Draws a token for each row, or kNoToken where the row holds NaN or +inf or allows nothing.
// Unless `processed` is null, each row that has a token also writes its processed logits there.
inline void sample(ThreadPool& pool, const Logits& logits, const SamplingRows& rows,
                   int32_t* tokens, float* processed = nullptr) {
  const int64_t mask_words = ceil_div(logits.vocab_size, kMaskWordBits);
  ForEachRow phase(logits.num_rows, [&](int row, LogitsRow& copy) {
    const RowSettings& settings = rows.settings[row];
    const uint32_t* mask = nullptr;
    if (settings.mask_index >= 0) {
      mask = rows.masks + settings.mask_index * mask_words;
    }

    tokens[row] = kNoToken;
    if (!logits.copy_row(row, copy, mask)) {
      return;
    }
    copy.penalize(settings, rows.entries + settings.entries_start,
                  rows.recent + settings.recent_start);
    tokens[row] = copy.draw(settings);
    if (processed && tokens[row] != kNoToken) {
      float* own = processed + int64_t(row) * logits.vocab_size;
      copy.write_processed(settings, tokens[row], logits.vocab_size, own);
    }
  });
  pool.run({&phase});
}

// Writes the log-probabilities of each row's token and of its `count` best tokens, and the ids of
// those. It leaves the outputs of a row with no token, or with NaN or +inf, as they are.
inline void logprobs(ThreadPool& pool, const Logits& logits, const int32_t* tokens, int count,
                     float* values, int32_t* best_ids) {
  ForEachRow phase(logits.num_rows, [&](int row, LogitsRow& copy) {
    const int32_t token = tokens[row];
    if (token < 0 || token >= logits.vocab_size || !logits.copy_row(row, copy)) {
      return;
    }
    copy.logprobs(token, count, values + row * (count + 1), best_ids + row * count);
  });
  pool.run({&phase});
}

}  // namespace ISA
