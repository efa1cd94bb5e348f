// Working memory for the kernels.
#pragma once

#include <vector>

#include "common.h"

namespace ISA {

// A scratch is a buffer that starts on a cache line and only grows. A program's ops share one, each
// in its turn, and grow it only while a step is planned.
class Scratch {
 public:
  // Makes room for `bytes`, which may move the buffer.
  void reserve(size_t bytes) {
    const size_t lines = (bytes + kCacheLine - 1) / kCacheLine;
    if (lines > lines_.size()) {
      lines_.resize(lines);
    }
  }

  // Returns the start of the buffer.
  float* floats() {
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  // A vector of these is aligned to the cache line.
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };

  std::vector<Line> lines_;
};

}  // namespace ISA
