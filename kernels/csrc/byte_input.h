// Rounds the inputs of a matrix with integer codes to bytes.
//
// The inputs of one span share a scale, and their products with the weights are summed as integers.
// A span is as long as the weights' own scales allow, up to a limit.
#pragma once

#include <numeric>

#include "matrix.h"

namespace ISA {

constexpr int kStripInputs = 256;                // that are unpacked and multiplied together
constexpr int kStripGroups = kStripInputs / 16;  // at most
constexpr int kMostSpan = 256;
constexpr int kLargestByte = 127;
constexpr int kMostDirectRows = 2;

// Returns how many of a group's quads can be summed before they are scaled, or 0 if this
// instruction set cannot multiply such codes as bytes.
constexpr int longest_run(int quads, int largest_code, int offset) {
  if (kByteProducts == ByteProducts::split) {
    const int fitting = INT16_MAX / (2 * kLargestByte * largest_code);
    return fitting >= quads ? quads : fitting >= quads / 2 ? quads / 2 : 0;
  }
  if (kByteProducts == ByteProducts::signed_codes) {
    return largest_code - offset <= INT8_MAX ? quads : 0;
  }
  return kByteProducts == ByteProducts::none ? 0 : quads;
}

// This is one row's inputs for one strip. T is int8_t, or int16_t if they are multiplied as pairs.
template <class T>
struct alignas(kCacheLine) StripInput {
  T values[kStripInputs];
  int16_t group_sums[kStripGroups][2];  // in pairs, or with a 0 if a span has only one group
  float scales[kStripGroups];           // for each span; NaN if an input is not finite
};

// This says how a format is multiplied.
struct BytePlan {
  int group;        // inputs that have one integer scale
  int span;         // inputs that have one float scale
  int num_passes;   // fine inputs have a second row, which holds what the first one lost
  int run;          // quads that are summed before they are scaled, or 0 to multiply pairs instead
  bool is_direct;   // whether the rows are so few that they take the codes as they are unpacked
  int kept_offset;  // what is still to be taken from the codes once they are unpacked

  BytePlan() = default;

  BytePlan(const Blocks& blocks, int num_rows)
      : group(blocks.group),
        span(std::gcd(blocks.block, kMostSpan)),
        num_passes(blocks.byte_inputs ? 1 : 2),
        run(longest_run(group / 4, blocks.largest_code(), blocks.offset)),
        is_direct(num_rows * num_passes <= kMostDirectRows),
        kept_offset((run ? kByteProducts != ByteProducts::signed_codes : is_direct) ? blocks.offset
                                                                                    : 0) {}

  // Returns the size of a `StripInput`.
  int input_bytes() const {
    return run ? sizeof(StripInput<int8_t>) : sizeof(StripInput<int16_t>);
  }

  // Rounds a strip of inputs, and leaves in `x` what that lost.
  void round(float* x, void* to) const {
    if (run) {
      round_as(x, *static_cast<StripInput<int8_t>*>(to));
    } else {
      round_as(x, *static_cast<StripInput<int16_t>*>(to));
    }
  }

 private:
  template <class T>
  INLINE void round_as(float* x, StripInput<T>& to) const {
    alignas(kCacheLine) int16_t whole[kStripInputs];
    for (int first = 0, index = 0; first < kStripInputs; first += span, index++) {
      Vec peaks{};
      Vec zeros{};
      for (int i = first; i < first + span; i += kLanes) {
        peaks = larger(magnitude(load(x + i)), peaks);
        zeros += load(x + i) * 0;
      }
      const float scale = std::max(max_lanes(peaks) / kLargestByte, kLeastScale) + sum_lanes(zeros);
      to.scales[index] = scale;
      const float inverse = 1 / scale;
      for (int i = first; i < first + span; i += kLanes) {
        const Vec rounded = (load(x + i) * inverse + kRounder) - kRounder;
        store(whole + i, rounded);
        store(x + i, mul_add(rounded, splat(-scale), load(x + i)));
      }
    }

    for (int i = 0; i < kStripInputs; i += 4) {
      constexpr bool kAsPairs = sizeof(T) == 2;  // a quad's even codes come first, then its odd
      to.values[i] = whole[i];
      to.values[i + 1] = whole[i + (kAsPairs ? 2 : 1)];
      to.values[i + 2] = whole[i + (kAsPairs ? 1 : 2)];
      to.values[i + 3] = whole[i + 3];
    }

    std::memset(to.group_sums, 0, sizeof to.group_sums);
    for (int first = 0, index = 0; first < kStripInputs; first += group, index++) {
      to.group_sums[span == group ? index : index / 2][index % 2] =
          sum_of_16(whole + first) + (group > 16 ? sum_of_16(whole + first + 16) : 0);
    }
  }

  static INLINE int16_t sum_of_16(const int16_t* x) {
    int16_t sum = 0;
    NO_UNROLL
    for (int i = 0; i < 16; i++) {
      sum += x[i];
    }
    return sum;
  }
};

}  // namespace ISA
