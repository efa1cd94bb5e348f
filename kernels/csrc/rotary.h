// The ops that come before attention: they rotate queries and keys, and fill the KV cache.
#pragma once

#include "kv_cache.h"
#include "op.h"
#include "vector_math.h"

namespace ISA {

// Writes the cosines of each token's angles, and then their sines. It runs once a step, for all
// layers.
struct Rotary : RowOp {
  Rows out;
  const float* frequencies;
  float scale;

  Rotary(Rows out, const float* frequencies, float scale)
      : out(out), frequencies(frequencies), scale(scale) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    const int half = out.width / 2;
    for (int i = 0; i < half; i++) {
      const float angle = step->positions[row] * frequencies[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  }
};

// Applies an optional RMS norm to each query and key and rotates it, in place. Then it writes the
// keys and values to the cache.
struct RotateAndStore : RowOp {
  Rows qkv;
  Rows rotary;
  KVCache cache;
  const float* query_norm;  // may be null
  const float* key_norm;    // may be null
  float eps;

  RotateAndStore(Rows qkv, Rows rotary, KVCache cache, const float* query_norm,
                 const float* key_norm, float eps)
      : qkv(qkv),
        rotary(rotary),
        cache(cache),
        query_norm(query_norm),
        key_norm(key_norm),
        eps(eps) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    const int dim = cache.head_dim;
    const int query_heads = qkv.width / dim - 2 * cache.kv_heads;
    for (int head = 0; head < query_heads + cache.kv_heads; head++) {
      const float* norm = head < query_heads ? query_norm : key_norm;
      rotate(qkv[row] + head * dim, rotary[row], norm);
    }
    cache.with_type([&](auto element) ALWAYS_INLINE {
      write_to_cache<decltype(element)>(qkv[row] + query_heads * dim, row);
    });
  }

 private:
  // Normalises and rotates one head. `angles` is the token's row of cosines and sines.
  INLINE void rotate(float* x, const float* angles, const float* norm) const {
    const int half = cache.head_dim / 2;
    const float scale = norm ? inverse_rms(x, cache.head_dim, eps) : 1;
    for (int i = 0; i < half; i += kLanes) {
      const int lanes = half - i;
      Vec low = load_first(x + i, lanes);
      Vec high = load_first(x + half + i, lanes);
      if (norm) {
        low = low * scale * load_first(norm + i, lanes);
        high = high * scale * load_first(norm + half + i, lanes);
      }

      const Vec cos = load_first(angles + i, lanes);
      const Vec sin = load_first(angles + half + i, lanes);
      store_first(x + i, low * cos - high * sin, lanes);
      store_first(x + half + i, high * cos + low * sin, lanes);
    }
  }

  // Writes one token's keys, which start at `key`, and the values that follow them, as type T.
  template <class T>
  INLINE void write_to_cache(const float* key, int row) const {
    constexpr int kTerms = kTermsPerLane<T>;
    const int slot = step->slot_mapping[row];
    const int dim = cache.head_dim;
    const int block_size = cache.block_size;
    const int block = slot / block_size;
    const int offset = slot % block_size;

    // The stale half of a pair of values gets weight 0, which would not cancel a NaN. So it is
    // cleared, unless the next row writes it.
    const bool starts_pair = kTerms == 2 && offset % 2 == 0;
    const bool clear_partner =
        starts_pair && (row + 1 == num_rows() || step->slot_mapping[row + 1] != slot + 1);

    const float* value = key + cache.kv_heads * dim;
    for (int head = 0; head < cache.kv_heads; head++) {
      T rounded_key[kMaxHeadDim];
      T rounded_value[kMaxHeadDim];
      for (int i = 0; i < dim; i += kLanes) {
        store(rounded_key + i, load_first(key + i, dim - i));
        store(rounded_value + i, load_first(value + i, dim - i));
      }

      T* keys = cache.keys<T>(block, head) + offset * kTerms;
      T* values = cache.values<T>(block, head) + offset / kTerms * kTerms * dim + offset % kTerms;
      for (int i = 0; i < dim; i += kTerms) {
        std::memcpy(keys + i * block_size, rounded_key + i, kTerms * sizeof(T));
      }
      for (int i = 0; i < dim; i++) {
        values[i * kTerms] = rounded_value[i];
      }
      if (clear_partner) {
        for (int i = 0; i < dim; i++) {
          values[i * kTerms + 1] = T{};
        }
      }

      key += dim;
      value += dim;
    }
  }
};

}  // namespace ISA
