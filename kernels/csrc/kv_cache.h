// The paged KV layout, and the ops that rotate queries and keys and fill it.
#pragma once

#include "op.h"

namespace ISA {

constexpr int kMaxHeadDim = 512;

// One layer, as [block][kv head] pages. A page is keys [head_dim][block_size], tokens across the
// lanes, then values [block_size][head_dim]. Vector loads may run past a row, and the surplus lanes
// are dropped; the allocation has kCacheSlack spare elements at its end for that.
// In bfloat16, pairs along each sum share a lane: keys are [head_dim / 2][block_size][2], and values
// [block_size / 2][head_dim][2].
struct KVCache {
  void* data;
  DType dtype;
  int blocks, kv_heads, block_size, head_dim;

  int64_t half_page() const { return int64_t(block_size) * head_dim; }
  template <class T>
  T* keys(int block, int head) const { return static_cast<T*>(data) + (int64_t(block) * kv_heads + head) * 2 * half_page(); }
  template <class T>
  T* values(int block, int head) const { return keys<T>(block, head) + half_page(); }

  // Calls body with a value of the element type.
  template <class Body>
  INLINE void with_type(Body body) const {
    if (dtype == DType::float32) body(float{});
    else if (dtype == DType::float16) body(Half{});
    else if constexpr (kHasBFloatDot) body(BFloat{});
  }
};
constexpr int kCacheSlack = 4 * kLanes;

// Each token's cosines, then its sines. Computed once a step, for all layers.
struct Rotary : RowOp {
  Rows out;
  const float* frequencies;
  float scale;
  Rotary(Rows out, const float* frequencies, float scale) : out(out), frequencies(frequencies), scale(scale) {}

  int count() const override { return step->num_tokens; }
  void run_row(int row) override {
    for (int i = 0, half = out.width / 2; i < half; i++) {
      const float angle = step->positions[row] * frequencies[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  }
};

// Normalises (optionally) and rotates each query and key in place, and writes keys and values to the cache.
struct RotateAndStore : RowOp {
  Rows qkv, rotary;
  KVCache cache;
  const float *query_norm, *key_norm;
  float eps;

  RotateAndStore(Rows qkv, Rows rotary, KVCache cache, const float* query_norm, const float* key_norm, float eps)
      : qkv(qkv), rotary(rotary), cache(cache), query_norm(query_norm), key_norm(key_norm), eps(eps) {}

  int count() const override { return step->num_tokens; }

  void run_row(int row) override {
    const int dim = cache.head_dim, heads = qkv.width / dim - 2 * cache.kv_heads;
    for (int head = 0; head < heads + cache.kv_heads; head++) {
      rotate(qkv[row] + head * dim, rotary[row], head < heads ? query_norm : key_norm);
    }
    cache.with_type([&](auto element) { write<decltype(element)>(qkv[row] + heads * dim, row); });
  }

  INLINE void rotate(float* x, const float* angles, const float* norm) const {
    const int half = cache.head_dim / 2;
    const float scale = norm ? inverse_rms(x, cache.head_dim, eps) : 1;
    for (int i = 0; i < half; i += kLanes) {
      const auto part = [&](const float* from) { return load_first(from + i, half - i); };
      Vec low = part(x), high = part(x + half);
      if (norm) low = low * scale * part(norm), high = high * scale * part(norm + half);
      const Vec cos = part(angles), sin = part(angles + half);
      store_first(x + i, low * cos - high * sin, half - i);
      store_first(x + half + i, high * cos + low * sin, half - i);
    }
  }

  template <class T>
  void write(const float* key, int row) const {
    constexpr int terms = kTermsPerLane<T>;
    const int slot = step->slots[row], dim = cache.head_dim, size = cache.block_size, offset = slot % size;
    // The stale half of a pair gets weight 0, which would not cancel a NaN.
    const bool clear_partner = terms == 2 && offset % 2 == 0 && (row + 1 == count() || step->slots[row + 1] != slot + 1);
    const float* value = key + cache.kv_heads * dim;
    for (int head = 0; head < cache.kv_heads; head++, key += dim, value += dim) {
      T rounded_key[kMaxHeadDim], rounded_value[kMaxHeadDim];
      for (int i = 0; i < dim; i += kLanes) {
        store(rounded_key + i, load_first(key + i, dim - i));
        store(rounded_value + i, load_first(value + i, dim - i));
      }
      T* keys = cache.keys<T>(slot / size, head) + offset * terms;
      T* values = cache.values<T>(slot / size, head) + offset / terms * terms * dim + offset % terms;
      for (int i = 0; i < dim; i += terms) std::memcpy(keys + i * size, rounded_key + i, terms * sizeof(T));
      for (int i = 0; i < dim; i++) values[i * terms] = rounded_value[i];
      for (int i = 0; clear_partner && i < dim; i++) values[i * terms + 1] = T{};
    }
  }
};

}  // namespace ISA
