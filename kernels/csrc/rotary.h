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
  const int32_t* axes;  // the row of `rope_positions` that each frequency follows; may be null
  float scale;

  Rotary(Rows out, const float* frequencies, const int32_t* axes, float scale)
      : out(out), frequencies(frequencies), axes(axes), scale(scale) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    const int half = out.width / 2;
    for (int i = 0; i < half; i++) {
      const float position =
          axes ? step->rope_positions[axes[i] * step->num_tokens + row] : step->positions[row];
      const float angle = position * frequencies[i];
      out[row][i] = std::cos(angle) * scale;
      out[row][half + i] = std::sin(angle) * scale;
    }
  }
};

// Scales `width` values to a root mean square of 1 and applies a weight, which may be null.
INLINE void normalize(float* x, int width, const float* weight, float eps) {
  const float scale = inverse_rms(x, width, eps);
  for (int i = 0; i < width; i += kLanes) {
    const Vec scaled = load_first(x + i, width - i) * scale;
    store_first(x + i, weight ? scaled * load_first(weight + i, width - i) : scaled, width - i);
  }
}

// Turns the first `width` values of `x` in place. `angles` is a row of cosines and sines.
INLINE void rotate(float* x, const float* angles, int width) {
  const int half = width / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int lanes = half - i;
    const Vec low = load_first(x + i, lanes);
    const Vec high = load_first(x + half + i, lanes);
    const Vec cos = load_first(angles + i, lanes);
    const Vec sin = load_first(angles + half + i, lanes);
    store_first(x + i, low * cos - high * sin, lanes);
    store_first(x + half + i, high * cos + low * sin, lanes);
  }
}

// These are the RMS norms of each head. Without weights there are none.
struct HeadNorms {
  const float* query = nullptr;
  const float* key = nullptr;
  bool values = false;  // whether values have one too, with no weight
  float eps = 0;
  bool across_heads = false;  // whether all query heads share one norm, and all key heads another
};

// Queries grow with the logarithm of their position, in steps. With a `beta` of 0 they do not.
struct QueryScaling {
  float beta = 0;
  int period = 1;

  // Returns the factor of the queries at a position.
  float at(int position) const {
    return 1 + beta * std::log(float(1 + position / period));
  }
};

// Normalises each head and rotates the queries and keys, in place. Then it writes the keys and
// values to the cache.
struct RotateAndStore : RowOp {
  Rows qkv;
  Rows rotary;
  KVCache cache;
  HeadNorms norms;
  QueryScaling scaling;
  int window;

  RotateAndStore(Rows qkv, Rows rotary, KVCache cache, HeadNorms norms, QueryScaling scaling,
                 int window)
      : qkv(qkv), rotary(rotary), cache(cache), norms(norms), scaling(scaling), window(window) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    const int dim = cache.head_dim;
    const int query_heads = qkv.width / dim - 2 * cache.kv_heads;
    const int query_width = query_heads * dim;
    if (norms.across_heads) {
      normalize(qkv[row], query_width, norms.query, norms.eps);
      normalize(qkv[row] + query_width, cache.kv_heads * dim, norms.key, norms.eps);
    }
    float* head = qkv[row];
    for (int i = 0; i < query_heads + cache.kv_heads; i++, head += dim) {
      if (norms.query && !norms.across_heads) {
        normalize(head, dim, i < query_heads ? norms.query : norms.key, norms.eps);
      }
      rotate(head, rotary[row], rotary.width);
    }
    if (norms.values) {
      for (int i = 0; i < cache.kv_heads; i++, head += dim) {
        normalize(head, dim, /*weight=*/nullptr, norms.eps);
      }
    }
    if (scaling.beta) {
      const float factor = scaling.at(step->positions[row]);
      for (int i = 0; i < query_width; i++) {
        qkv[row][i] *= factor;
      }
    }
    cache.with_type([&](auto element) ALWAYS_INLINE {
      write_to_cache<decltype(element)>(qkv[row] + query_width, row);
    });
  }

 private:
  // Writes one token's keys, which start at `key`, and the values that follow them, as type T.
  template <class T>
  INLINE void write_to_cache(const float* key, int row) const {
    constexpr int kTerms = kTermsPerLane<T>;
    const int32_t* slots = step->pages_for(window).slot_mapping;
    const int slot = slots[row];
    const int dim = cache.head_dim;
    const int block_size = cache.block_size;
    const int block = slot / block_size;
    const int offset = slot % block_size;

    // The stale half of a pair of values gets weight 0, which would not cancel a NaN. So it is
    // cleared, unless the next row writes it.
    const bool starts_pair = kTerms == 2 && offset % 2 == 0;
    const bool clear_partner = starts_pair && (row + 1 == num_rows() || slots[row + 1] != slot + 1);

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
