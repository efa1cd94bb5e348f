// The ops that choose a token's keys. `Indexer` in microengine_kernels/settings.py describes them.
#pragma once

#include "latent_attention.h"

namespace ISA {

struct Indexer {
  int group_size;
  int top_groups;
  Norm query_norm;
  Norm key_norm;
  const float* frequencies;
  float scale;

  // Returns how many whole groups a token can see.
  int num_groups(const Step& step, int token) const {
    return (step.positions[token] + 1) / group_size;
  }
};

// Returns the slot of a position in a token's sequence.
INLINE int64_t slot_of(const Step& step, int token, int position, int block_size) {
  const int32_t* table = step.pages.table(step.seq_indices[token]);
  return int64_t(table[position / block_size]) * block_size + position % block_size;
}

// Writes a row to a slot. Values that are too large for float16 saturate.
INLINE void write_row(const LatentCache& cache, int64_t slot, const float* row) {
  const Vec most = splat(cache.dtype == DType::float32 ? kInfinity : 65504);
  cache.with_slot(slot, [&](auto* to) {
    for (int i = 0, lanes = cache.width; lanes > 0; i += kLanes, lanes -= kLanes) {
      store_first(to + i, larger(-most, smaller(most, load_first(row + i, lanes))), lanes);
    }
  });
}

// These are a few keys or values of one head, as floats.
struct KeyPiece {
  static constexpr int kKeys = 8;

  alignas(kCacheLine) float rows[kKeys][kMaxHeadDim + kLineFloats];

  // Reads a row from some columns of a slot, and asks for those of a slot that is read later.
  INLINE void read(int key, const LatentCache& cache, int64_t slot, int64_t later, int first,
                   int dim) {
    cache.with_slot(slot, [&](const auto* from) ALWAYS_INLINE {
      for (int i = 0; i < dim; i += kLanes) {
        prefetch(from + (later - slot) * cache.width + first + i);
        store(rows[key] + i, load_first(from + first + i, dim - i));
      }
    });
  }

  // Writes each row's product with a query.
  INLINE void multiply(float* to, const float* query, int dim) const {
    constexpr int kAtOnce = kKeys / WideSum::kParts;
    for (int first = 0; first < kKeys; first += kAtOnce) {
      WideSum sums[kAtOnce];
      for_each_part(0, dim, [&](int i, int part) ALWAYS_INLINE {
        const Vec own = load_first(query + i, dim - i);
        UNROLL
        for (int key = 0; key < kAtOnce; key++) {
          sums[key].parts[part] = mul_add(load(rows[first + key] + i), own, sums[key].parts[part]);
        }
      });
      UNROLL
      for (int key = 0; key < kAtOnce; key++) {
        to[first + key] = sums[key].total();
      }
    }
  }
};

// Replaces the key of each group's last token by the group's own.
struct PoolKeys : RowOp {
  LatentCache cache;
  Indexer indexer;
  int turning;  // channels

  PoolKeys(LatentCache cache, Indexer indexer, int turning)
      : cache(cache), indexer(indexer), turning(turning) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    const int first = step->positions[row] + 1 - indexer.group_size;
    if (first < 0 || first % indexer.group_size) {
      return;
    }
    float mean[kMaxHeadDim] = {};
    for (int position = first; position < first + indexer.group_size; position++) {
      cache.with_slot(slot_of(*step, row, position, cache.block_size), [&](const auto* key) {
        for (int i = 0; i < cache.width; i += kLanes) {
          store(mean + i,
                load(mean + i) + load_first(key + i, cache.width - i) / float(indexer.group_size));
        }
      });
    }
    float angles[kMaxHeadDim];
    for (int i = 0; i < turning / 2; i++) {
      const scalar::Turn turn = scalar::turn(float(first) * indexer.frequencies[i]);
      angles[i] = float(turn.cos) * indexer.scale;
      angles[turning / 2 + i] = float(turn.sin) * indexer.scale;
    }
    normalize(mean, cache.width, indexer.key_norm.weight, indexer.key_norm.eps);
    rotate(mean, angles, turning);
    write_row(cache, step->pages.slot_mapping[row], mean);
  }
};

// Ranks the groups of each token that has more than it may choose. A task is a range of them.
//
// A rank holds a score's bits, which are in order since none is negative, above the complement of
// its group's number. So no two ranks are equal.
struct RankGroups : Op {
  static constexpr int kGroupsPerTask = 512;

  struct Task {
    int token;
    int first_group;
  };

  Rows index;
  LatentCache cache;
  Indexer indexer;
  Scratch& scratch;
  std::vector<Task> tasks;
  std::vector<int64_t> starts;  // of each token's ranks, and then their number

  RankGroups(Rows index, LatentCache cache, Indexer indexer, Scratch& scratch)
      : index(index), cache(cache), indexer(indexer), scratch(scratch) {}

  uint64_t* ranks(int token) const {
    return reinterpret_cast<uint64_t*>(scratch.floats()) + starts[token];
  }

  bool has_choice(int token) const {
    return indexer.num_groups(*step, token) > indexer.top_groups;
  }

  static int group_of(uint64_t rank) {
    return ~uint32_t(rank);
  }

  // Puts a token's best groups first, in the order of their positions.
  void choose(int token) const {
    if (!has_choice(token)) {
      return;
    }
    uint64_t* end = ranks(token) + indexer.top_groups;
    std::nth_element(ranks(token), end, ranks(token + 1), std::greater<>());
    std::sort(ranks(token), end, [](uint64_t a, uint64_t b) {
      return group_of(a) < group_of(b);
    });
  }

  void plan() override {
    tasks.clear();
    starts.assign(1, 0);
    for (int token = 0; token < step->num_tokens; token++) {
      const int count = has_choice(token) ? indexer.num_groups(*step, token) : 0;
      starts.push_back(starts.back() + count);
      for (int first = 0; first < count; first += kGroupsPerTask) {
        tasks.push_back({.token = token, .first_group = first});
      }
    }
    scratch.reserve(starts.back() * sizeof(uint64_t));
    num_tasks = tasks.size();
  }

  void run(int task, int /*thread*/) override {
    constexpr int kKeys = KeyPiece::kKeys;
    const int token = tasks[task].token;
    const int end =
        std::min(indexer.num_groups(*step, token), tasks[task].first_group + kGroupsPerTask);
    const auto slot = [&](int group) {
      return slot_of(*step, token, std::min(group + 1, end) * indexer.group_size - 1,
                     cache.block_size);
    };
    KeyPiece piece;
    for (int first = tasks[task].first_group; first < end; first += kKeys) {
      for (int key = 0; key < kKeys; key++) {
        piece.read(key, cache, slot(first + key), slot(first + key + kKeys), 0, cache.width);
      }
      float scores[kKeys] = {};
      for (int head = 0; head < index.width - cache.width; head += cache.width) {
        float products[kKeys];
        piece.multiply(products, index[token] + head, cache.width);
        for (int key = 0; key < kKeys; key++) {
          scores[key] += products[key] > 0 ? products[key] : 0;
        }
      }
      for (int group = first; group < std::min(end, first + kKeys); group++) {
        const uint64_t bits = read<uint32_t>(scores + group - first);
        ranks(token)[group] = bits << 32 | ~uint32_t(group);
      }
    }
  }
};

}  // namespace ISA
