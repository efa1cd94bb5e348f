// Masks, penalties, filters and the Gumbel-max draw for one row of logits, with no sort.
// microengine_kernels/reference/sampling.py states the same function in torch.
#pragma once

#include <utility>
#include <vector>

#include "noise.h"
#include "sampling_rows.h"
#include "scratch.h"
#include "vector_math.h"

namespace ISA {

// Returns logits with their bias and the row's penalties applied. `count` is that of `Entry`.
INLINE Vec penalized(Vec x, Ints count, Vec bias, const RowSettings& row) {
  x += bias;

  const Vec repeated = x < 0 ? x * row.repetition_penalty : x / row.repetition_penalty;
  x = count >= 0 ? smaller(repeated, splat(std::numeric_limits<float>::max())) : x;

  const Vec frequency = row.frequency_penalty * __builtin_convertvector(count, Vec);
  return count > 0 ? x - frequency - row.presence_penalty : x;
}

// This is a private float32 copy of one row of logits. The row is cut into groups of vectors, and
// each group's lane-wise maxima, called its peaks, let a pass skip it.
//
// A token's weight is its probability relative to that of the best token, which weighs 1.
class LogitsRow {
 public:
  // Copies a row, with -inf for the tokens that `mask` forbids. `mask` may be null. Returns false
  // if the row holds NaN or +inf.
  template <class T>
  bool read_from(const T* logits, int size, const uint32_t* mask) {
    size_ = round_up(size, kSumSpan);
    scratch_.reserve((size_ + size_ / kGroupVectors) * sizeof(float));
    logits_ = scratch_.floats();
    peaks_ = logits_ + size_;

    Ints valid = ~Ints{};
    for (int group = 0; group < size_; group += kGroup) {
      float* to = logits_ + group;
      Vec peak = splat(-kInfinity);
      const auto copy = [&](int i, Vec x) {
        valid &= x < kInfinity;
        peak = larger(x, peak);
        store(to + i, x);
      };

      if (group + kGroup <= size && !mask) {
        UNROLL
        for (int i = 0; i < kGroup; i += kLanes) {
          copy(i, load(logits + group + i));
        }
      } else {
        for (int id = group; id < group + kGroup; id += kLanes) {
          const Vec x = load_first(logits + id, size - id, -kInfinity);
          uint32_t mask_bits = ~0u;
          if (mask && id < size) {
            mask_bits = mask[id / kMaskWordBits] >> (id % kMaskWordBits);
          }
          const Bits allowed = ((mask_bits + Bits{}) >> (Bits)lane_ids()) & 1;
          valid &= x < kInfinity;
          copy(id - group, allowed ? x : splat(-kInfinity));
        }
      }
      store(peaks_ + group / kGroupVectors, peak);
    }
    const Vec invalid = valid ? Vec{} : splat(1);
    return !lanes_at_least(invalid, splat(1));
  }

  // Applies the row's biases and penalties. `entries` and `recent` point to the row's own runs.
  void penalize(const RowSettings& row, const Entry* entries, const int32_t* recent) {
    // A recent token's logit is worked out afresh, with its entry's count brought up to date.
    std::vector<std::pair<int32_t, float>> overrides;
    const int32_t* recent_end = recent + row.num_recent;
    for (const int32_t* token = recent; token < recent_end; token++) {
      if (!holds(*token)) {
        continue;
      }
      Entry entry{.id = *token, .count = 0, .bias = 0};
      for (int i = 0; i < row.num_entries; i++) {
        if (entries[i].id == *token) {
          entry = entries[i];
        }
      }
      const int count = std::max(entry.count, 0) + std::count(recent, recent_end, *token);
      const Vec logit = penalized(splat(logits_[*token]), Ints{} + count, splat(entry.bias), row);
      overrides.emplace_back(*token, logit[0]);
    }

    for (int first = 0; first < row.num_entries; first += kLanes) {
      const int lanes = std::min(kLanes, row.num_entries - first);
      const Entry* run = entries + first;
      Vec x{};
      Vec bias{};
      Ints count{};
      UNROLL
      for (int lane = 0; lane < kLanes; lane++) {
        const Entry& entry = run[std::min(lane, lanes - 1)];
        x[lane] = logits_[holds(entry.id) ? entry.id : 0];
        count[lane] = entry.count;
        bias[lane] = entry.bias;
      }
      x = penalized(x, count, bias, row);
      for (int lane = 0; lane < lanes; lane++) {
        if (holds(run[lane].id)) {
          set(run[lane].id, x[lane]);
        }
      }
    }

    for (const auto& [id, logit] : overrides) {
      set(id, logit);
    }

    for (const int32_t* pair = recent_end; pair < recent_end + 2 * row.num_subtracted; pair += 2) {
      if (holds(pair[0])) {
        set(pair[0], logits_[pair[0]] - read<float>(pair + 1));
      }
    }
  }

  // Draws a token under the row's temperature and filters. Returns kNoToken if none is allowed.
  int32_t draw(const RowSettings& row) {
    summarize(row.inverse_temperature);
    if (max_ == -kInfinity) {
      return kNoToken;
    }
    if (inverse_temperature_ == 0) {
      return argmax();
    }

    float floor = min_p_and_top_k_floor(row);
    if (row.top_p >= 1) {
      return gumbel_max(floor, Noise(row));
    }

    // Bounds on the mass of the light tail nearly always settle top-p, and show that no token of
    // the tail can be drawn.
    const float filter_floor = floor;
    const float head_floor = std::max(floor, logit_of_weight(kLogLightWeight));
    Mass total = mass(filter_floor, head_floor);
    if (total.least_of_head >= row.top_p * total.most) {
      floor = head_floor;
    }

    // A winner outside the nucleus rules out itself and all below it. The noise stays the same, so
    // the first winner inside is the winner among the nucleus alone.
    while (true) {
      const int winner = gumbel_max(floor, Noise(row));
      if (logits_[winner] == max_) {
        return winner;
      }

      floor = just_above(logits_[winner]);
      const double above = mass(floor, floor).least;
      const bool undecided = above >= row.top_p * total.least && above < row.top_p * total.most;
      if (undecided) {
        total = mass(filter_floor, filter_floor);
      }
      if (above < row.top_p * total.least) {
        return winner;
      }
    }
  }

  // Writes the first `size` processed logits, whose softmax is the distribution that `token` was
  // drawn from. A greedy row has temperature 1 and no filter. This uses the copy up.
  void write_processed(const RowSettings& row, int32_t token, int size, float* processed) {
    const bool is_greedy = row.inverse_temperature == 0;
    summarize(is_greedy ? 1 : row.inverse_temperature);

    float floor = kLowestFloat;
    if (!is_greedy) {
      floor = min_p_and_top_k_floor(row);
      if (row.top_p < 1) {
        floor = top_p_floor(row.top_p, floor);
      }
      // The draw added up its masses in another order, and has the last word on its own token.
      floor = std::min(floor, logits_[token]);
    }

    for (int id = 0; id < size_; id += kLanes) {
      const Vec x = load(logits_ + id);
      store(logits_ + id, x >= floor ? (x - max_) * inverse_temperature_ : splat(-kInfinity));
    }
    std::copy_n(logits_, size, processed);
  }

  // Writes to `values` the log-probability of `token`, and then those of the `count` best tokens,
  // whose ids go to `best_ids`.
  void logprobs(int32_t token, int count, float* values, int32_t* best_ids) {
    summarize(/*inverse_temperature=*/1);
    const float log_total = scalar::log(mass(kLowestFloat, kLowestFloat).least);
    values[0] = logits_[token] - max_ - log_total;
    if (count == 0) {
      return;
    }

    const std::vector<int32_t>& ids = top_ids(count);
    for (int i = 0; i < count; i++) {
      best_ids[i] = ids[i];
      values[1 + i] = logits_[ids[i]] - max_ - log_total;
    }
  }

 private:
  static constexpr float kFixedOne = 0x1p40f;
  static constexpr int kGroupVectors = 16;
  static constexpr int kGroup = kGroupVectors * kLanes;
  static constexpr int kSumSpan = kGroupVectors * kSumLanes;  // ids whose weights are one float sum
  static constexpr float kLogLightWeight =
      -7;  // lighter tokens are the tail, and the rest the head

  // These are bounds on the summed weight of some tokens.
  struct Mass {
    double least;
    double most;
    double least_of_head;
  };

  // This is a token that may be in the nucleus.
  struct Candidate {
    float logit;
    int64_t weight;  // in fixed point, so that a sum does not depend on the order
  };

  // Returns the least float that compares greater than `x`. Denormals are flushed, so the float
  // after 0 would compare equal to it.
  static float just_above(float x) {
    if (x == 0) {
      return std::numeric_limits<float>::min();
    }
    return std::nextafter(x, kInfinity);
  }

  // Tells whether `id` is an index into the row.
  bool holds(int32_t id) const {
    return uint32_t(id) < uint32_t(size_);
  }

  // Returns the logit of a token whose weight is e^log_weight.
  float logit_of_weight(float log_weight) const {
    return max_ + log_weight / inverse_temperature_;
  }

  // Returns the peaks of the group that starts at id `group`.
  Vec peaks(int group) const {
    return load(peaks_ + group / kGroupVectors);
  }

  // Tells whether any logit of a group is at or above `floor`.
  bool reaches(int group, float floor) const {
    return lanes_at_least(peaks(group), splat(floor));
  }

  // Changes one logit, and keeps its group's peaks true.
  void set(uint32_t id, float logit) {
    const uint32_t group = id / kGroup * kGroup;
    const uint32_t lane = id % kLanes;
    float& peak = peaks_[group / kGroupVectors + lane];
    const bool was_peak = logits_[id] == peak;
    logits_[id] = logit;
    if (!was_peak) {
      peak = std::max(peak, logit);
      return;
    }

    peak = logit;
    for (int i = 0; i < kGroup; i += kLanes) {
      peak = std::max(peak, logits_[group + i + lane]);
    }
  }

  // Finds the largest logit and notes the temperature, which together define the weights.
  void summarize(float inverse_temperature) {
    Vec maxima = splat(-kInfinity);
    for (int group = 0; group < size_; group += kGroup) {
      maxima = larger(peaks(group), maxima);
    }
    max_ = max_lanes(maxima);
    inverse_temperature_ = inverse_temperature;
  }

  // Returns the lowest id that has the largest logit.
  int argmax() const {
    int id = 0;
    while (!reaches(id, max_)) {
      id += kGroup;
    }
    while (true) {
      const uint32_t lanes = lanes_at_least(load(logits_ + id), splat(max_));
      if (lanes) {
        return id + __builtin_ctz(lanes);
      }
      id += kLanes;
    }
  }

  // Returns the `count` best ids, best first and the lowest id first on a tie.
  const std::vector<int32_t>& top_ids(int count) {
    const auto better = [&](int32_t a, int32_t b) {
      return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b);
    };
    const auto keep_best = [&] {
      std::nth_element(ids_.begin(), ids_.begin() + count - 1, ids_.end(), better);
      ids_.resize(count);
    };

    ids_.clear();
    float floor = -kInfinity;
    for (int group = 0; group < size_; group += kGroup) {
      if (!reaches(group, floor)) {
        continue;
      }
      for (int i = group; i < group + kGroup; i += kLanes) {
        const uint32_t candidates = lanes_at_least(load(logits_ + i), splat(floor));
        for_each_lane(candidates, [&](int lane) {
          ids_.push_back(i + lane);
        });
      }
      if (int(ids_.size()) >= 2 * count) {
        keep_best();
        floor = just_above(logits_[ids_.back()]);
      }
    }
    keep_best();
    std::sort(ids_.begin(), ids_.end(), better);
    return ids_;
  }

  // Returns the weight of each logit, or 0 where it is below `floor`.
  INLINE Vec weights(Vec x, float floor) const {
    return x >= floor ? exp_negative((x - max_) * inverse_temperature_) : Vec{};
  }

  // Bounds the mass of the tokens at or above `floor`. The head is those at or above `head_floor`.
  // A group with no token of the head is not summed, but only bounded by its peaks.
  Mass mass(float floor, float head_floor) const {
    // These leave room for the rounding of float32 sums. Bounds differ between instruction sets,
    // but they settle only what the whole sum would settle in the same way.
    constexpr double kMarginAbove = 1.01;
    constexpr double kMarginBelow = 0.999;
    constexpr double kMarginOfCounted = 1 + 1e-5;

    double counted = 0;  // beside the best token, a long tail would round away in float32
    Vec skipped_peaks{};
    Vec head{};
    for (int first = 0; first < size_; first += kSumSpan) {
      WideSum sums;
      for (int group = first; group < first + kSumSpan; group += kGroup) {
        if (reaches(group, head_floor)) {
          for_each_part(0, kGroup, [&](int i, int part) ALWAYS_INLINE {
            const Vec x = load(logits_ + group + i);
            const Vec weight = weights(x, floor);
            sums.parts[part] += weight;
            head = x >= head_floor ? head + weight : head;
          });
        } else if (head_floor > floor) {
          skipped_peaks += weights(peaks(group), floor);
        }
      }
      counted += sums.total();
    }
    return {
        .least = counted,
        .most =
            kMarginOfCounted * counted + kMarginAbove * kGroupVectors * sum_lanes(skipped_peaks),
        .least_of_head = kMarginBelow * sum_lanes(head),
    };
  }

  // Returns the lowest logit that min-p and top-k both keep.
  float min_p_and_top_k_floor(const RowSettings& row) {
    const float floor = std::max(logit_of_weight(row.log_min_p), kLowestFloat);
    if (row.top_k > 0 && row.top_k < size_) {
      return std::max(floor, logits_[top_ids(row.top_k).back()]);
    }
    return floor;
  }

  // Lists the tokens at or above `floor` in `candidates_`.
  void list_candidates(float floor) {
    candidates_.clear();
    for (int group = 0; group < size_; group += kGroup) {
      if (!reaches(group, floor)) {
        continue;
      }
      for (int i = group; i < group + kGroup; i += kLanes) {
        const Vec x = load(logits_ + i);
        const Vec weight = weights(x, floor);
        for_each_lane(lanes_at_least(x, splat(floor)), [&](int lane) {
          candidates_.push_back({.logit = x[lane], .weight = int64_t(weight[lane] * kFixedOne)});
        });
      }
    }
  }

  // Returns the lowest logit that top-p keeps among the tokens at or above `floor`.
  float top_p_floor(float top_p, float floor) {
    const double total = mass(floor, floor).least;

    // Even a whole row of lighter tokens would weigh less than what top-p drops.
    const double least_weight = (1.0 - top_p) * total / size_;
    const float least_logit = std::min(logit_of_weight(scalar::log(least_weight)), max_);
    list_candidates(std::max(floor, least_logit));

    // Halves the run of candidates that holds the last one kept, so that none need be sorted.
    auto first = candidates_.begin();
    auto last = candidates_.end();
    int64_t before_first = 0;
    while (last - first > 1) {
      const auto middle = first + (last - first) / 2;
      std::nth_element(first, middle, last, [](const Candidate& a, const Candidate& b) {
        return a.logit > b.logit;
      });
      int64_t before_middle = before_first;
      for (auto candidate = first; candidate < middle; candidate++) {
        before_middle += candidate->weight;
      }
      if (before_middle < top_p * total * kFixedOne) {
        first = middle;
        before_first = before_middle;
      } else {
        last = middle;
      }
    }
    return first->logit;
  }

  // Returns the token at or above `floor` with the highest scaled logit plus Gumbel noise. The
  // noise of a uniform u is below -log(u), so a lane's peak and its least hash rule out nearly
  // every token without a logarithm.
  int gumbel_max(float floor, const Noise noise) const {
    constexpr float kHashesWithMargin = 0x1.01p32f;

    int winner = argmax();
    float best_score = noise.gumbel(winner);
    floor = std::max(floor, logit_of_weight(best_score - Noise::kMostGumbel));
    for (int group = 0; group < size_; group += kGroup) {
      const uint32_t allowed = lanes_at_least(peaks(group), splat(floor));
      if (!allowed) {
        continue;
      }

      Bits hashes[kGroupVectors];
      Bits least = ~Bits{};
      UNROLL
      for (int i = 0; i < kGroupVectors; i++) {
        hashes[i] = noise.hash((Bits)lane_ids() + (group + i * kLanes));
        least = hashes[i] < least ? hashes[i] : least;
      }

      // A token whose hash is above its lane's bound cannot beat the best score.
      const Vec shortfall = (peaks(group) - max_) * inverse_temperature_ - best_score;
      const Vec bound = exp_negative(smaller(shortfall, Vec{})) * kHashesWithMargin;
      const uint32_t lucky = lanes_at_least(bound, __builtin_convertvector(least, Vec));
      for_each_lane(allowed & lucky, [&](int lane) {
        for (int i = 0; i < kGroupVectors; i++) {
          const int id = group + i * kLanes + lane;
          if (logits_[id] < floor || hashes[i][lane] > bound[lane]) {
            continue;
          }
          const float score = (logits_[id] - max_) * inverse_temperature_ + noise.gumbel(id);
          if (score > best_score || (score == best_score && id < winner)) {
            winner = id;
            best_score = score;
          }
        }
      });
    }
    return winner;
  }

  Scratch scratch_;  // holds the logits, and then the peaks
  std::vector<int32_t> ids_;
  std::vector<Candidate> candidates_;
  float* logits_ = nullptr;
  float* peaks_ = nullptr;
  float max_ = 0;
  float inverse_temperature_ = 0;
  int size_ = 0;  // padded with -inf to whole groups
};

}  // namespace ISA
