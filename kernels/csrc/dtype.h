// The element types of weights, caches and logits.
#pragma once

#include <cstdint>

#include "common.h"

namespace ISA {

// These hold the bits of a float16 and of a bfloat16. They are types of their own, so that `load`
// and `store` can be overloaded on them.
enum class Half : uint16_t {
};
enum class BFloat : uint16_t {
};

// Names an element type at run time, as torch spells it.
enum class DType {
  float32,
  float16,
  bfloat16,
  int16,  // keys and values that have a scale for each head
  int8,
  uint8  // the codes of a matrix that is quantised in blocks
};

// Returns the size of one element.
constexpr int element_bytes(DType dtype) {
  if (dtype == DType::float32) {
    return 4;
  }
  if (dtype == DType::int8 || dtype == DType::uint8) {
    return 1;
  }
  return 2;
}

// Calls body with a value of the floating-point type that `dtype` names.
template <class Body>
INLINE void with_dtype(DType dtype, Body body) {
  if (dtype == DType::float32) {
    body(float{});
  } else if (dtype == DType::float16) {
    body(Half{});
  } else {
    body(BFloat{});
  }
}

}  // namespace ISA
