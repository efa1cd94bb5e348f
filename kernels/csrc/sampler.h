// Masks, penalties, filters and the Gumbel-max draw for one row of logits, with no sort.
// microengine_kernels/sampling.py describes the inputs, and sampling_reference.py states the function in torch.
#pragma once

#include <functional>
#include <utility>

#include "op.h"

namespace ISA {

struct RowSettings {
  float inverse_temperature, log_min_p, top_p, repetition_penalty, frequency_penalty, presence_penalty;
  int32_t top_k;
  uint32_t key_low, key_high, position;
  int32_t entries_start, num_entries, recent_start, num_recent, mask;
};
struct Entry {
  int32_t id, count;
  float bias;
};

constexpr int32_t kNoToken = -1;

template <class U>
INLINE U mix(U x) {
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}

struct Noise {
  uint32_t low, high;
  // Without the inner mix, the id that equals key_high would hash to 0, and win, at every position.
  explicit Noise(const RowSettings& row) : low(mix(row.key_low + row.position)), high(mix(row.key_high + mix(low))) {}

  template <class U>
  INLINE U hash(U id) const { return mix(mix(id + low) ^ high); }

  // Finest near a hash of 0, which is where an unlikely token wins.
  float gumbel(uint32_t id) const { return -std::log(-std::log1p(-std::min((hash(id) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f))); }
};

template <class Visit>
INLINE void for_each_lane(uint32_t lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

INLINE Vec penalized(Vec x, Ints count, Vec bias, const RowSettings& row) {
  x += bias;
  const Vec repeated = x < 0 ? x * row.repetition_penalty : x / row.repetition_penalty;
  x = count >= 0 ? smaller(repeated, splat(std::numeric_limits<float>::max())) : x;
  return count > 0 ? x - row.frequency_penalty * __builtin_convertvector(count, Vec) - row.presence_penalty : x;
}

// A private float32 copy of one row, in groups of vectors. Each group's lane-wise maxima let a pass skip it.
class LogitsRow {
 public:
  // False if the row holds NaN or +inf. `mask` may be null.
  template <class T>
  bool read_from(const T* logits, int size, const uint32_t* mask) {
    size_ = round_up(size, kGroup);
    scratch_.reserve((size_ + size_ / kGroupVectors) * sizeof(float));
    x_ = scratch_.as<float>(), peaks_ = x_ + size_;
    Ints sound = ~Ints{};
    for (int group = 0; group < size_; group += kGroup) {
      float* to = x_ + group;
      Vec peak = splat(-kInfinity);
      const auto copy = [&](int i, Vec x) { sound &= x < kInfinity, peak = larger(x, peak), store(to + i, x); };
      if (group + kGroup <= size && !mask) {
        UNROLL for (int i = 0; i < kGroup; i += kLanes) copy(i, load(logits + group + i));
      } else {
        for (int id = group; id < group + kGroup; id += kLanes) {
          const Vec x = load_first(logits + id, size - id, -kInfinity);
          const uint32_t allowed = mask && id < size ? mask[id / 32] >> id % 32 : ~0u;
          sound &= x < kInfinity;
          copy(id - group, (allowed + Bits{}) >> (Bits)lane_ids() & 1 ? x : splat(-kInfinity));
        }
      }
      store(peaks_ + group / kGroupVectors, peak);
    }
    return !lanes_at_least(sound ? Vec{} : splat(1), splat(1));
  }

  void penalize(const RowSettings& row, const Entry* entries, const int32_t* recent) {
    // A recent token's logit is worked out afresh, with the table's count for it brought up to date.
    std::vector<std::pair<int32_t, float>> overrides;
    for (const int32_t* token = recent; token < recent + row.num_recent; token++) {
      if (!holds(*token)) continue;
      Entry entry{*token, 0, 0};
      for (int i = 0; i < row.num_entries; i++) {
        if (entries[i].id == *token) entry = entries[i];
      }
      const int count = std::max(entry.count, 0) + std::count(recent, recent + row.num_recent, *token);
      overrides.emplace_back(*token, penalized(splat(x_[*token]), Ints{} + count, splat(entry.bias), row)[0]);
    }
    for (int first = 0; first < row.num_entries; first += kLanes) {
      const int lanes = std::min(kLanes, row.num_entries - first);
      const Entry* run = entries + first;
      Vec x{}, bias{};
      Ints count{};
      UNROLL for (int lane = 0; lane < kLanes; lane++) {
        const Entry& entry = run[std::min(lane, lanes - 1)];
        x[lane] = x_[holds(entry.id) ? entry.id : 0], count[lane] = entry.count, bias[lane] = entry.bias;
      }
      x = penalized(x, count, bias, row);
      for (int lane = 0; lane < lanes; lane++) {
        if (holds(run[lane].id)) set(run[lane].id, x[lane]);
      }
    }
    for (const auto& [id, value] : overrides) set(id, value);
  }

  int32_t draw(const RowSettings& row) {
    summarize(row.inverse_temperature);
    if (max_ == -kInfinity) return kNoToken;
    if (scale_ == 0) return first_best();
    float floor = std::max(below_best(row.log_min_p), kLowest);
    if (row.top_k > 0 && row.top_k < size_) floor = std::max(floor, x_[best(row.top_k).back()]);
    if (row.top_p >= 1) return race(floor, Noise(row));

    // Bounds on a light tail's mass nearly always settle top-p, and show that no token of it can be drawn.
    const float base = floor, head = std::max(floor, below_best(kLogLightWeight));
    Mass total = mass(base, head);
    if (total.of_detail >= row.top_p * total.most) floor = head;
    // A winner outside the nucleus rules out itself and all below it. The noise stays the same, so
    // the first winner inside is the winner among the nucleus alone.
    for (;;) {
      const int winner = race(floor, Noise(row));
      if (x_[winner] == max_) return winner;
      floor = just_above(x_[winner]);
      const double above = mass(floor, floor).least;
      if (above >= row.top_p * total.least && above < row.top_p * total.most) total = mass(base, base);
      if (above < row.top_p * total.least) return winner;
    }
  }

  // Writes the log-probability of `token`, then those of the `count` best tokens.
  void logprobs(int32_t token, int count, float* values, int32_t* best_ids) {
    summarize(1);
    const float log_total = std::log(mass(kLowest, kLowest).least);
    values[0] = x_[token] - max_ - log_total;
    if (count == 0) return;
    for (int32_t id : best(count)) *best_ids++ = id, *++values = x_[id] - max_ - log_total;
  }

 private:
  static constexpr int kGroupVectors = 16, kGroup = kGroupVectors * kLanes;
  static constexpr float kLowest = std::numeric_limits<float>::lowest(), kLogLightWeight = -7;
  static constexpr float kMostNoise = 23;  // -log of the least uniform, 2^-33

  // Bounds on a weight, and a lower bound on the part at or above `detail`. The best token weighs 1.
  struct Mass {
    double least, most, of_detail;
  };

  // Denormals are flushed, so the float after 0 would compare equal to it.
  static float just_above(float x) { return x == 0 ? std::numeric_limits<float>::min() : std::nextafter(x, kInfinity); }

  bool holds(int32_t id) const { return uint32_t(id) < uint32_t(size_); }
  float below_best(float log_weight) const { return max_ + log_weight / scale_; }
  Vec peaks(int group) const { return load(peaks_ + group / kGroupVectors); }
  bool reaches(int group, float floor) const { return lanes_at_least(peaks(group), splat(floor)); }

  void set(uint32_t id, float value) {
    const uint32_t group = id / kGroup * kGroup, lane = id % kLanes;
    float& peak = peaks_[group / kGroupVectors + lane];
    const bool was_peak = std::exchange(x_[id], value) == peak;
    peak = was_peak ? value : std::max(peak, value);
    for (int i = 0; was_peak && i < kGroup; i += kLanes) peak = std::max(peak, x_[group + i + lane]);
  }

  void summarize(float scale) {
    Vec maxima = splat(-kInfinity);
    for (int group = 0; group < size_; group += kGroup) maxima = larger(peaks(group), maxima);
    max_ = max_lanes(maxima), scale_ = scale;
  }

  int first_best() const {
    int i = 0;
    while (!reaches(i, max_)) i += kGroup;
    for (;; i += kLanes) {
      if (const uint32_t lanes = lanes_at_least(load(x_ + i), splat(max_))) return i + __builtin_ctz(lanes);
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
    for (int group = 0; group < size_; group += kGroup) {
      if (!reaches(group, floor)) continue;
      for (int i = group; i < group + kGroup; i += kLanes) {
        for_each_lane(lanes_at_least(load(x_ + i), splat(floor)), [&](int lane) { ids_.push_back(i + lane); });
      }
      if (int(ids_.size()) >= 2 * count) cut(), floor = just_above(x_[ids_.back()]);
    }
    cut();
    std::sort(ids_.begin(), ids_.end(), better);
    return ids_;
  }

  // Of the tokens at or above `floor`. Groups that lie wholly below `detail` are only bounded, by their peaks.
  Mass mass(float floor, float detail) const {
    const auto weights = [&](Vec x) { return x >= floor ? exp_negative((x - max_) * scale_) : Vec{}; };
    double counted = 0;  // beside the peak, a long tail would round away in float32
    Vec skipped{}, detailed{};
    for (int group = 0; group < size_; group += kGroup) {
      if (reaches(group, detail)) {
        Vec sums{};
        UNROLL for (int i = 0; i < kGroup; i += kLanes) {
          const Vec x = load(x_ + group + i), weight = weights(x);
          sums += weight, detailed = x >= detail ? detailed + weight : detailed;
        }
        counted += sum_lanes(sums);
      } else if (detail > floor) {
        skipped += weights(peaks(group));
      }
    }
    return {counted, counted + 1.01 * kGroupVectors * sum_lanes(skipped), 0.999 * sum_lanes(detailed)};
  }

  // The token at or above `floor` with the highest scaled logit plus Gumbel noise. The noise of a uniform
  // u is below -log(u), so a lane's peak and its least hash rule out nearly every token without a logarithm.
  int race(float floor, const Noise noise) const {
    int winner = first_best();
    float record = noise.gumbel(winner);
    floor = std::max(floor, below_best(record - kMostNoise));
    for (int group = 0; group < size_; group += kGroup) {
      const uint32_t allowed = lanes_at_least(peaks(group), splat(floor));
      if (!allowed) continue;
      Bits hashes[kGroupVectors], least = ~Bits{};
      UNROLL for (int i = 0; i < kGroupVectors; i++) {
        hashes[i] = noise.hash((Bits)lane_ids() + (group + i * kLanes));
        least = hashes[i] < least ? hashes[i] : least;
      }
      const Vec bound = exp_negative(smaller((peaks(group) - max_) * scale_ - record, Vec{})) * 0x1.01p32f;
      for_each_lane(allowed & lanes_at_least(bound, __builtin_convertvector(least, Vec)), [&](int lane) {
        for (int i = 0; i < kGroupVectors; i++) {
          const int id = group + i * kLanes + lane;
          if (x_[id] < floor || hashes[i][lane] > bound[lane]) continue;
          const float score = (x_[id] - max_) * scale_ + noise.gumbel(id);
          if (score > record || (score == record && id < winner)) winner = id, record = score;
        }
      });
    }
    return winner;
  }

  Scratch scratch_;
  std::vector<int32_t> ids_;
  float *x_ = nullptr, *peaks_ = nullptr;
  float max_ = 0, scale_ = 0;
  int size_ = 0;
};

// Rows of logits whose elements are adjacent.
struct Logits {
  const void* data;
  DType dtype;
  int rows, size;
  int64_t stride;

  bool copy_row(int row, LogitsRow& copy, const uint32_t* mask = nullptr) const {
    bool sound = false;
    with_dtype(dtype, [&](auto element) {
      sound = copy.read_from(static_cast<const decltype(element)*>(data) + row * stride, size, mask);
    });
    return sound;
  }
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
