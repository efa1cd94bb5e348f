// The layout of the paged KV cache.
#pragma once

#include "products.h"

namespace ISA {

constexpr int kMaxHeadDim = 512;

// Vector loads may run past a row of the cache, and the surplus lanes are dropped. The allocation
// has this many spare elements at its end for that.
constexpr int kCacheSlack = 4 * kLanes;

// This is a view of one layer's cache, as [block][kv head] pages. A page is keys
// [head_dim][block_size], with tokens across the lanes, and then values [block_size][head_dim].
//
// In bfloat16, neighbouring terms of each sum share a lane: keys are [head_dim / 2][block_size][2],
// and values are [block_size / 2][head_dim][2].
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
    const int64_t page = int64_t(block) * kv_heads + head;
    return static_cast<T*>(data) + page * 2 * half_page();
  }

  // Returns the start of a page's values.
  template <class T>
  T* values(int block, int head) const {
    return keys<T>(block, head) + half_page();
  }

  // Calls body with a value of the element type.
  template <class Body>
  INLINE void with_type(Body body) const {
    if (dtype == DType::float32) {
      body(float{});
    } else if (dtype == DType::float16) {
      body(Half{});
    } else if constexpr (kHasBFloatDot) {
      body(BFloat{});
    }
  }
};

}  // namespace ISA
