// Penalties, filters and the Gumbel-max draw for one row of logits, with no sort.
// microengine_kernels/sampling.py states the same function in torch.
#pragma once

#include <functional>
#include <utility>

#include "op.h"

namespace ISA {

// The columns of SamplingRows.floats and SamplingRows.ints.
struct RowFloats {
  float inverse_temperature;  // 0 for greedy
  float top_p, repetition_penalty, frequency_penalty, presence_penalty;
};
struct RowInts {
  int32_t top_k;
  uint32_t key_low, key_high;
  int32_t seen_start, seen_count;
};
struct SeenToken {
  int32_t id, output_count;
};

constexpr int32_t kNoToken = -1;

template <class U>
INLINE U mix(U x) {
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}

// Uniform in (0, 1), and finest near 0, which is where an unlikely token wins.
INLINE Vec uniform_noise(int first_id, const RowInts& row) {
  const Bits hash = mix(mix((Bits)(lane_ids() + first_id) + row.key_low) ^ row.key_high);
  return smaller((__builtin_convertvector(hash, Vec) + 0.5f) * 0x1p-32f, splat(1 - 0x1p-24f));
}

template <class Visit>
INLINE void for_each_lane(uint32_t lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

// A private float32 copy of one row, padded with -inf to whole vectors.
class LogitsRow {
 public:
  // False if the row holds NaN or +inf.
  bool read_from(const float* logits, int size) {
    size_ = round_up(size, kLanes);
    scratch_.reserve(size_ * sizeof(float));
    x_ = scratch_.as<float>();
    Ints sound = ~Ints{};
    for (int i = 0; i < size; i += kLanes) {
      const Vec value = load_first(logits + i, size - i, -kInfinity);
      sound &= value < kInfinity;
      store(x_ + i, value);
    }
    for (int lane = 0; lane < kLanes; lane++) {
      if (!sound[lane]) return false;
    }
    return true;
  }

  void penalize(const RowFloats& row, const SeenToken* seen, int count) {
    constexpr float largest = std::numeric_limits<float>::max();
    for (const SeenToken* token = seen; token < seen + count; token++) {
      if (token->id < 0 || token->id >= size_) continue;
      float& x = x_[token->id];
      x = std::min(x < 0 ? x * row.repetition_penalty : x / row.repetition_penalty, largest);
      if (token->output_count) x = x - row.frequency_penalty * token->output_count - row.presence_penalty;
    }
  }

  int32_t draw(const RowFloats& floats, const RowInts& ints) {
    const float max = maximum();
    if (max == -kInfinity) return kNoToken;
    if (floats.inverse_temperature == 0) return first_at_least(max);
    float floor = std::numeric_limits<float>::lowest();
    if (ints.top_k > 0 && ints.top_k < size_) floor = std::max(floor, x_[best(ints.top_k).back()]);
    const float limit = floats.top_p < 1 ? floats.top_p * mass_from(floor, max, floats.inverse_temperature) : kInfinity;
    // A winner outside the nucleus rules out itself and all below it. The noise stays the same, so
    // the first winner inside is the winner among the nucleus alone.
    for (;;) {
      const int winner = race(floor, max, floats.inverse_temperature, ints);
      if (floats.top_p >= 1 || x_[winner] == max) return winner;
      floor = just_above(x_[winner]);
      if (mass_from(floor, max, floats.inverse_temperature) < limit) return winner;
    }
  }

  // Writes the log-probability of `token`, then those of the `count` best tokens.
  void logprobs(int32_t token, int count, float* values, int32_t* best_ids) {
    const float max = maximum(), log_total = std::log(mass_from(-kInfinity, max, 1));
    values[0] = x_[token] - max - log_total;
    if (count == 0) return;
    for (int32_t id : best(count)) *best_ids++ = id, *++values = x_[id] - max - log_total;
  }

 private:
  // Denormals are flushed, so the float after 0 would compare equal to it.
  static float just_above(float x) { return x == 0 ? std::numeric_limits<float>::min() : std::nextafter(x, kInfinity); }

  float maximum() const {
    Vec maxima = splat(-kInfinity);
    for (int i = 0; i < size_; i += kLanes) maxima = larger(load(x_ + i), maxima);
    return max_lanes(maxima);
  }

  int first_at_least(float value) const {
    for (int i = 0;; i += kLanes) {
      if (const uint32_t lanes = lanes_at_least(load(x_ + i), splat(value))) return i + __builtin_ctz(lanes);
    }
  }

  // The `count` best ids, best first and the lowest id first on a tie.
  const std::vector<int32_t>& best(int count) {
    const auto better = [&](int32_t a, int32_t b) { return x_[a] > x_[b] || (x_[a] == x_[b] && a < b); };
    const auto cut = [&] {
      std::nth_element(ids_.begin(), ids_.begin() + count - 1, ids_.end(), better);
      ids_.resize(count);
    };
    ids_.clear();
    float floor = -kInfinity;
    for (int i = 0; i < size_; i += kLanes) {
      for_each_lane(lanes_at_least(load(x_ + i), splat(floor)), [&](int lane) { ids_.push_back(i + lane); });
      if (int(ids_.size()) >= 2 * count + 64) cut(), floor = just_above(x_[ids_.back()]);
    }
    cut();
    std::sort(ids_.begin(), ids_.end(), better);
    return ids_;
  }

  // The weight of the tokens at or above `floor`, where the best token weighs 1.
  float mass_from(float floor, float max, float inverse_temperature) const {
    constexpr int kRun = 64 * kLanes;  // short float32 sums, or a long tail would round away beside the peak
    double mass = 0;
    for (int start = 0; start < size_; start += kRun) {
      Vec sums{};
      for (int i = start; i < std::min(size_, start + kRun); i += kLanes) {
        const Vec x = load(x_ + i);
        if (lanes_at_least(x, splat(floor))) sums += x >= floor ? exp_negative((x - max) * inverse_temperature) : Vec{};
      }
      mass += sum_lanes(sums);
    }
    return mass;
  }

  // The token at or above `floor` with the highest scaled logit plus Gumbel noise. The noise of a
  // uniform u is below -log(u), which rules out nearly every token without taking a logarithm.
  int race(float floor, float max, float inverse_temperature, const RowInts& ints) const {
    int winner = kNoToken;
    float record = -kInfinity;
    const auto compete = [&](int id, float uniform) {
      const float score = (x_[id] - max) * inverse_temperature - std::log(-std::log1p(-uniform));
      if (score > record || (score == record && id < winner)) winner = id, record = score;
    };
    const int favourite = first_at_least(max);
    compete(favourite, uniform_noise(favourite, ints)[0]);
    for (int i = 0; i < size_; i += kLanes) {
      const Vec x = load(x_ + i);
      const uint32_t allowed = lanes_at_least(x, splat(floor));
      if (!allowed) continue;
      const Vec uniform = uniform_noise(i, ints);
      // A float's bits, read as an integer, are a lower bound on its logarithm.
      const Vec log_bound = mul_add(__builtin_convertvector((Ints)uniform, Vec), splat(0.69314718f * 0x1p-23f), splat(-88.04f));
      const uint32_t contenders = lanes_at_least((x - max) * inverse_temperature - log_bound, splat(record));
      for_each_lane(allowed & contenders, [&](int lane) { compete(i + lane, uniform[lane]); });
    }
    return winner;
  }

  Scratch scratch_;
  std::vector<int32_t> ids_;
  float* x_ = nullptr;
  int size_ = 0;
};

// Calls visit(row, copy) for each row on the pool, with a LogitsRow that the thread keeps.
inline void for_each_row(ThreadPool& pool, int rows, std::function<void(int, LogitsRow&)> visit) {
  struct Visit : Phase {
    std::function<void(int, LogitsRow&)> visit;
    void run(int row, int) override {
      thread_local LogitsRow copy;
      visit(row, copy);
    }
  } phase;
  phase.visit = std::move(visit);
  phase.tasks = rows;
  pool.run({&phase});
}

}  // namespace ISA
