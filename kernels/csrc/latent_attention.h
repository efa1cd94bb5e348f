// Attention from many heads to one cached latent for each token, which is both key and value.
// A task is one token, and the heads lie across the lanes, so nothing depends on the batch.
#pragma once

#include "attention_tile.h"
#include "rotary.h"
#include "scratch.h"

namespace ISA {

// This is a view of one layer's latents, as [block][block_size][width] in float32 or float16. The
// first `value_dim` of each are the value, and the rest are rotated.
struct LatentCache {
  void* data;
  DType dtype;
  int num_blocks;
  int block_size;
  int width;
  int value_dim;

  // Calls body with a pointer to the latent in a slot.
  template <class Body>
  INLINE void with_slot(int64_t slot, Body body) const {
    if (dtype == DType::float32) {
      body(static_cast<float*>(data) + slot * width);
    } else {
      body(static_cast<Half*>(data) + slot * width);
    }
  }
};

// Normalises and rotates each token's latent and writes it to the cache, and rotates its queries.
struct StoreLatents : RowOp {
  Rows queries;
  Rows latents;
  Rows rotary;
  LatentCache cache;
  Norm norm;

  StoreLatents(Rows queries, Rows latents, Rows rotary, LatentCache cache, Norm norm)
      : queries(queries), latents(latents), rotary(rotary), cache(cache), norm(norm) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    for (int head = 0; head < queries.width; head += cache.width) {
      rotate(queries[row] + head + cache.value_dim, rotary[row], rotary.width);
    }
    float* latent = latents[row];
    normalize(latent, cache.value_dim, norm.weight, norm.eps);
    rotate(latent + cache.value_dim, rotary[row], rotary.width);
    cache.with_slot(step->pages.slot_mapping[row], [&](auto* to) {
      for (int i = 0; i < cache.width; i += kLanes) {
        store_first(to + i, load_first(latent + i, cache.width - i), cache.width - i);
      }
    });
  }
};

// Attends from two vectors of one token's heads, with a running softmax over pieces of the keys.
struct AttendToLatents : Op {
  static constexpr int kHeads = 2 * kLanes;
  static constexpr int kPieceKeys = 24;  // a multiple of every kTileRows
  static constexpr int kMaxWidth = 1024;
  static constexpr int kKeyStride = kMaxWidth + kLineFloats;

  // This is a thread's room. Arrays of heads have them across the lanes.
  struct Room {
    Vec queries[kMaxWidth][2];
    Vec sums[kMaxWidth + kTileRows][2];  // the weighted values
    Vec weights[kPieceKeys][2];
    float keys[kPieceKeys * kKeyStride];
    Vec maxima[2];
    Vec totals[2];
  };

  Rows out;
  Rows queries;
  LatentCache cache;
  float scale;
  Scratch& scratch;
  int num_heads;

  AttendToLatents(Rows out, Rows queries, LatentCache cache, float scale, Scratch& scratch)
      : out(out),
        queries(queries),
        cache(cache),
        scale(scale),
        scratch(scratch),
        num_heads(queries.width / cache.width) {}

  void plan() override {
    num_tasks = step->num_tokens * ceil_div(num_heads, kHeads);
    scratch.reserve(step->num_threads * sizeof(Room));
  }

  void run(int task, int thread) override {
    Room& room = reinterpret_cast<Room*>(scratch.floats())[thread];
    const int token = task / ceil_div(num_heads, kHeads);
    const int first_head = task % ceil_div(num_heads, kHeads) * kHeads;
    const int own_heads = std::min(kHeads, num_heads - first_head);
    begin(room, queries[token] + first_head * cache.width, own_heads);

    const int32_t* table = step->pages.table(step->seq_indices[token]);
    const int num_keys = step->positions[token] + 1;
    for (int first = 0; first < num_keys; first += kPieceKeys) {
      const int count = std::min(kPieceKeys, num_keys - first);
      read_keys(room, table, first, count);
      score(room, count);
      add_values(room, count);
    }

    for (int head = 0; head < own_heads; head++) {
      float* to = out[token] + (first_head + head) * cache.value_dim;
      const float inverse = 1 / room.totals[head / kLanes][head % kLanes];
      for (int i = 0; i < cache.value_dim; i++) {
        to[i] = room.sums[i][head / kLanes][head % kLanes] * inverse;
      }
    }
  }

 private:
  // Moves the scaled queries into the lanes, and starts an empty softmax.
  void begin(Room& room, const float* heads, int own_heads) const {
    std::memset(room.queries, 0, cache.width * sizeof room.queries[0]);
    for (int head = 0; head < own_heads; head++) {
      for (int i = 0; i < cache.width; i++) {
        room.queries[i][head / kLanes][head % kLanes] = heads[head * cache.width + i] * scale;
      }
    }
    std::memset(room.sums, 0, (cache.value_dim + kTileRows) * sizeof room.sums[0]);
    std::fill_n(room.maxima, 2, splat(kLowestFloat));
    std::fill_n(room.totals, 2, Vec{});
  }

  // Widens a piece's latents to floats.
  void read_keys(Room& room, const int32_t* table, int first, int count) const {
    for (int key = 0; key < count; key++) {
      const int64_t block = table[(first + key) / cache.block_size];
      const int64_t slot = block * cache.block_size + (first + key) % cache.block_size;
      cache.with_slot(slot, [&](const auto* from) {
        for (int i = 0; i < cache.width; i += kLanes) {
          store(room.keys + key * kKeyStride + i, load_first(from + i, cache.width - i));
        }
      });
    }
  }

  // Writes the scores of a piece's keys to `weights`. Those past `count` are never used.
  void score(Room& room, int count) const {
    const float* heads = reinterpret_cast<const float*>(room.queries);
    for (int first = 0; first < count; first += kTileRows) {
      Vec sums[kTileRows][2] = {};
      accumulate<kTileRows, kKeyStride>(sums, room.keys + first * kKeyStride, heads, heads + kLanes,
                                        /*stride=*/kHeads, /*count=*/cache.width,
                                        /*left_ahead=*/0, /*right_ahead=*/0);
      std::memcpy(room.weights[first], sums, sizeof sums);
    }
  }

  // Turns the scores into weights, and adds the piece's values by them.
  void add_values(Room& room, int count) const {
    Vec fades[2];
    for (int half = 0; half < 2; half++) {
      Vec max = room.maxima[half];
      for (int key = 0; key < count; key++) {
        max = larger(room.weights[key][half], max);
      }
      fades[half] = exp_negative(room.maxima[half] - max);
      room.maxima[half] = max;
      room.totals[half] *= fades[half];
      for (int key = 0; key < count; key++) {
        room.weights[key][half] = exp_negative(room.weights[key][half] - max);
        room.totals[half] += room.weights[key][half];
      }
    }

    // The last tile may pass `value_dim`. Its surplus sums are never read.
    for (int first = 0; first < cache.value_dim; first += kTileRows) {
      Vec sums[kTileRows][2];
      UNROLL
      for (int i = 0; i < kTileRows; i++) {
        sums[i][0] = room.sums[first + i][0] * fades[0];
        sums[i][1] = room.sums[first + i][1] * fades[1];
      }
      NO_UNROLL
      for (int key = 0; key < count; key++) {
        UNROLL
        for (int i = 0; i < kTileRows; i++) {
          const Vec value = splat(room.keys[key * kKeyStride + first + i]);
          sums[i][0] = mul_add(value, room.weights[key][0], sums[i][0]);
          sums[i][1] = mul_add(value, room.weights[key][1], sums[i][1]);
        }
      }
      UNROLL
      for (int i = 0; i < kTileRows; i++) {
        room.sums[first + i][0] = sums[i][0];
        room.sums[first + i][1] = sums[i][1];
      }
    }
  }
};

}  // namespace ISA
