// Attention over the keys that an indexer has chosen. It reads no others.
#pragma once

#include "indexer.h"
#include "pointwise.h"

namespace ISA {

// Normalises and rotates some neighbouring heads.
INLINE void prepare_heads(float* head, int count, int dim, const float* weight, float eps,
                          const float* angles, int turning) {
  for (int i = 0; i < count; i++, head += dim) {
    normalize(head, dim, weight, eps);
    rotate(head, angles, turning);
  }
}

// Prepares each token's queries, of both kinds, and writes its rows of both caches. The `value_dim`
// of `cache` is the size of a head.
struct StoreIndexed : RowOp {
  Rows qkv;
  Rows index;
  Rows rotary;
  LatentCache cache;
  LatentCache index_cache;
  HeadNorms norms;
  Norm index_norm;

  StoreIndexed(Rows qkv, Rows index, Rows rotary, LatentCache cache, LatentCache index_cache,
               HeadNorms norms, Norm index_norm)
      : qkv(qkv),
        index(index),
        rotary(rotary),
        cache(cache),
        index_cache(index_cache),
        norms(norms),
        index_norm(index_norm) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    const int slot = step->pages.slot_mapping[row];
    const int dim = cache.value_dim;
    float* keys = qkv[row] + qkv.width - cache.width;
    prepare_heads(qkv[row], (keys - qkv[row]) / dim, dim, norms.query, norms.eps, rotary[row],
                  rotary.width);
    prepare_heads(keys, cache.width / 2 / dim, dim, norms.key, norms.eps, rotary[row],
                  rotary.width);
    write_row(cache, slot, keys);

    const int index_heads = index.width / index_cache.width - 1;
    prepare_heads(index[row], index_heads, index_cache.width, index_norm.weight, index_norm.eps,
                  rotary[row], rotary.width);
    write_row(index_cache, slot, index[row] + index_heads * index_cache.width);
  }
};

// A task is some heads of one token that share a KV head. No head's sums depend on another's.
struct AttendToChosen : Op {
  static constexpr int kKeys = KeyPiece::kKeys;

  // This is what a thread needs for a task.
  struct Room {
    std::vector<int64_t> slots;  // of the chosen keys, and then the last one's again
    std::vector<float> weights;  // [heads][stride]
    std::vector<float> sums;     // [heads][padded dim]
  };

  Rows out;
  Rows qkv;
  LatentCache cache;
  const RankGroups& ranked;
  int dim = cache.value_dim;
  int num_heads = out.width / dim;
  int group_size = num_heads / (cache.width / 2 / dim);
  int heads_per_task = 0;
  std::vector<Room> rooms;

  AttendToChosen(Rows out, Rows qkv, LatentCache cache, const RankGroups& ranked)
      : out(out), qkv(qkv), cache(cache), ranked(ranked) {}

  void plan() override {
    heads_per_task = group_size;
    while (heads_per_task % 2 == 0 &&
           step->num_tokens * num_heads < heads_per_task * step->num_threads) {
      heads_per_task /= 2;
    }
    num_tasks = step->num_tokens * num_heads / heads_per_task;

    const int longest = *std::max_element(step->positions, step->positions + step->num_tokens) + 1;
    const int64_t most_chosen = int64_t(ranked.indexer.top_groups + 1) * ranked.indexer.group_size;
    const int stride = round_up(std::min<int64_t>(longest, most_chosen), kSumLanes);
    rooms.resize(step->num_threads);
    for (Room& room : rooms) {
      room.slots.resize(stride + kKeys);
      room.weights.resize(heads_per_task * stride);
      room.sums.resize(heads_per_task * round_up(dim, kLanes));
    }
  }

  void run(int task, int thread) override {
    Room& room = rooms[thread];
    const int token = task * heads_per_task / num_heads;
    const int first_head = task * heads_per_task % num_heads;
    const int column = first_head / group_size * dim;  // of the keys in a slot
    const int count = list_slots(room, token);
    const int stride = round_up(count, kSumLanes);
    const int padded_dim = round_up(dim, kLanes);

    KeyPiece piece;
    for (int first = 0; first < count; first += kKeys) {
      read_piece(piece, room, first, column);
      for (int head = 0; head < heads_per_task; head++) {
        piece.multiply(&room.weights[head * stride + first], qkv[token] + (first_head + head) * dim,
                       dim);
      }
    }
    for (int head = 0; head < heads_per_task; head++) {
      softmax(&room.weights[head * stride], count, stride);
    }
    std::fill(room.sums.begin(), room.sums.end(), 0.f);
    for (int first = 0; first < count; first += kKeys) {
      read_piece(piece, room, first, cache.width / 2 + column);
      for (int head = 0; head < heads_per_task; head++) {
        add_values(&room.sums[head * padded_dim], piece, &room.weights[head * stride + first]);
      }
    }
    for (int head = 0; head < heads_per_task; head++) {
      std::copy_n(&room.sums[head * padded_dim], dim, out[token] + (first_head + head) * dim);
    }
  }

 private:
  // Fills `room.slots`, and returns the number of keys.
  int list_slots(Room& room, int token) const {
    const Indexer& indexer = ranked.indexer;
    int count = 0;
    const auto list = [&](int first, int end) {
      for (int position = first; position < end; position++) {
        room.slots[count++] = slot_of(*step, token, position, cache.block_size);
      }
    };
    int always_from = 0;
    if (ranked.has_choice(token)) {
      for (int i = 0; i < indexer.top_groups; i++) {
        const int first = RankGroups::group_of(ranked.ranks(token)[i]) * indexer.group_size;
        list(first, first + indexer.group_size);
      }
      always_from = indexer.num_groups(*step, token) * indexer.group_size;
    }
    list(always_from, step->positions[token] + 1);
    std::fill(room.slots.begin() + count, room.slots.end(), room.slots[count - 1]);
    return count;
  }

  INLINE void read_piece(KeyPiece& piece, const Room& room, int first, int column) const {
    for (int key = 0; key < kKeys; key++) {
      piece.read(key, cache, room.slots[first + key], room.slots[first + key + kKeys], column, dim);
    }
  }

  // Turns `count` products into weights that sum to 1. Those after them become 0.
  INLINE void softmax(float* x, int count, int stride) const {
    const float scale = 1 / std::sqrt(float(dim));
    std::fill(x + count, x + stride, -kInfinity);
    Vec maxima = splat(kLowestFloat);
    for (int i = 0; i < stride; i += kLanes) {
      maxima = larger(load(x + i), maxima);
    }
    const float max = max_lanes(maxima);
    WideSum total;
    for_each_part(0, stride, [&](int i, int part) ALWAYS_INLINE {
      const Vec weights = exp_negative((load(x + i) - max) * scale);
      total.parts[part] += weights;
      store(x + i, weights);
    });
    write_scaled(x, x, stride, 1 / total.total(), /*add=*/false);
  }

  INLINE void add_values(float* sums, const KeyPiece& piece, const float* weights) const {
    Vec factors[kKeys];
    UNROLL
    for (int key = 0; key < kKeys; key++) {
      factors[key] = splat(weights[key]);
    }
    for (int i = 0; i < dim; i += kLanes) {
      Vec sum = load(sums + i);
      UNROLL
      for (int key = 0; key < kKeys; key++) {
        sum = mul_add(load(piece.rows[key] + i), factors[key], sum);
      }
      store(sums + i, sum);
    }
  }
};

}  // namespace ISA
