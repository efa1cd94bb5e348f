// The layout of the paged KV cache.
#pragma once

#include "products.h"

namespace ISA {

constexpr int kMaxHeadDim = 512;

// Vector loads may run past a row of the cache, and the surplus lanes are dropped. The allocation
// has this many spare elements at its end for that.
constexpr int kCacheSlack = 4 * kLanes;

// A product of two int16 vectors that are this long stays below 2^31.
constexpr float kMostKeyLength = 46000;
// Values leave their softmax weights room to add up to this much.
constexpr float kMostValue = 4095;
constexpr float kMostWeightSum = 523000;

// This is a view of one layer's cache, as [block][kv head] pages. In float32, a page is keys
// [head_dim][block_size], with tokens across the lanes, and then values [block_size][head_dim].
//
// In int16, neighbouring terms of each sum share a lane: keys are [head_dim / 2][block_size][2],
// and values are [block_size / 2][head_dim][2]. Then come the keys' float scales, and the values'.
struct KVCache {
  void* data;
  DType dtype;
  int num_blocks;
  int kv_heads;
  int block_size;
  int head_dim;

  // Returns the number of elements in a page's keys, which is also that in its values.
  int64_t half_page() const {
    return int64_t(block_size) * head_dim;
  }

  // Returns the start of a page's keys.
  template <class T>
  T* keys(int block, int head) const {
    const int for_scales = std::is_integral_v<T> ? 2 * block_size * sizeof(float) / sizeof(T) : 0;
    const int64_t page = int64_t(block) * kv_heads + head;
    return static_cast<T*>(data) + page * (2 * half_page() + for_scales);
  }

  // Returns the start of a page's values.
  template <class T>
  T* values(int block, int head) const {
    return keys<T>(block, head) + half_page();
  }

  // Returns the scales of an int16 page's keys. Those of its values follow.
  float* scales(int block, int head) const {
    return reinterpret_cast<float*>(values<int16_t>(block, head) + half_page());
  }

  // Calls body with a value of the element type.
  template <class Body>
  INLINE void with_type(Body body) const {
    dtype == DType::float32 ? body(float{}) : body(int16_t{});
  }
};

}  // namespace ISA
