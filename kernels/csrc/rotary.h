// The ops that come before attention: they rotate queries and keys, and fill the KV cache.
#pragma once

#include "kv_cache.h"
#include "op.h"
#include "scalar_math.h"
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
      const scalar::Turn turn = scalar::turn(position * frequencies[i]);
      out[row][i] = float(turn.cos) * scale;
      out[row][half + i] = float(turn.sin) * scale;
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
    return 1 + beta * float(scalar::log(1 + position / period));
  }
};

// This says which keys a query sees and how it weighs them. Each 0 stands for the None of
// microengine_kernels/settings.py.
struct Scoring {
  int window = 0;
  float scale = 0;
  float softcap = 0;
  const float* sinks = nullptr;
  QueryScaling query_scaling = {};
};

// Normalises each head and rotates the queries and keys, in place. Then it writes the keys and
// values to the cache, and leaves each query scaled and in the cache's type. An int16 query takes
// the first half of its floats, and its scale the last one.
struct RotateAndStore : RowOp {
  Rows qkv;
  Rows rotary;
  KVCache cache;
  HeadNorms norms;
  Scoring scoring;
  int kv_heads;  // in `qkv`; 0 if another layer has filled the cache

  RotateAndStore(Rows qkv, Rows rotary, KVCache cache, HeadNorms norms, Scoring scoring,
                 int kv_heads)
      : qkv(qkv),
        rotary(rotary),
        cache(cache),
        norms(norms),
        scoring(scoring),
        kv_heads(kv_heads) {}

  int num_rows() const override {
    return step->num_tokens;
  }

  void run_row(int row) override {
    const int dim = cache.head_dim;
    const int query_heads = qkv.width / dim - 2 * kv_heads;
    const int query_width = query_heads * dim;
    if (norms.across_heads) {
      normalize(qkv[row], query_width, norms.query, norms.eps);
      normalize(qkv[row] + query_width, kv_heads * dim, norms.key, norms.eps);
    }
    float* head = qkv[row];
    for (int i = 0; i < query_heads + kv_heads; i++, head += dim) {
      if (norms.query && !norms.across_heads) {
        normalize(head, dim, i < query_heads ? norms.query : norms.key, norms.eps);
      }
      rotate(head, rotary[row], rotary.width);
    }
    if (norms.values) {
      for (int i = 0; i < kv_heads; i++, head += dim) {
        normalize(head, dim, /*weight=*/nullptr, norms.eps);
      }
    }
    cache.with_type([&](auto element) ALWAYS_INLINE {
      prepare_queries<decltype(element)>(row, query_width);
      if (kv_heads) {
        write_to_cache<decltype(element)>(qkv[row] + query_width, row);
      }
    });
  }

 private:
  template <class T>
  INLINE void prepare_queries(int row, int width) const {
    const int dim = cache.head_dim;
    float factor = scoring.scale ? scoring.scale : 1 / std::sqrt(float(dim));
    if (scoring.query_scaling.beta) {
      factor *= scoring.query_scaling.at(step->positions[row]);
    }
    for (float* query = qkv[row]; query < qkv[row] + width; query += dim) {
      if constexpr (std::is_integral_v<T>) {
        T rounded[kMaxHeadDim];
        query[dim - 1] = factor * round_to_int16(rounded, query, dim, kMostInt16, kMostKeyLength);
        std::memcpy(query, rounded, dim * sizeof(T));
      } else {
        for (int i = 0; i < dim; i++) {
          query[i] *= factor;
        }
      }
    }
  }

  // Writes one token's keys, which start at `key`, and the values that follow them, as type T.
  template <class T>
  INLINE void write_to_cache(const float* key, int row) const {
    constexpr int kTerms = kTermsPerLane<T>;
    const int slot = step->pages_for(scoring.window).slot_mapping[row];
    const int dim = cache.head_dim;
    const int block_size = cache.block_size;
    const int block = slot / block_size;
    const int offset = slot % block_size;

    const float* value = key + kv_heads * dim;
    for (int head = 0; head < kv_heads; head++, key += dim, value += dim) {
      T own_key[kMaxHeadDim];
      T own_value[kMaxHeadDim];
      if constexpr (std::is_integral_v<T>) {
        float* scales = cache.scales(block, head) + offset;
        scales[0] = round_to_int16(own_key, key, dim, kMostInt16, kMostKeyLength);
        scales[block_size] = round_to_int16(own_value, value, dim, kMostValue);
      } else {
        std::copy_n(key, dim, own_key);
        std::copy_n(value, dim, own_value);
      }

      T* keys = cache.keys<T>(block, head) + offset * kTerms;
      T* values = cache.values<T>(block, head) + offset / kTerms * kTerms * dim + offset % kTerms;
      for (int i = 0; i < dim; i += kTerms) {
        std::memcpy(keys + i * block_size, own_key + i, kTerms * sizeof(T));
      }
      for (int i = 0; i < dim; i++) {
        values[i * kTerms] = own_value[i];
      }
    }
  }
};

}  // namespace ISA
