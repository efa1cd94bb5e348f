// Rounds a matmul's inputs to bytes. Each unit of 32 has a step of its own, and takes a cache line.
#pragma once

#include "matrix.h"

namespace ISA {

struct alignas(kCacheLine) ByteUnit {
  uint32_t quads[kUnitQuads];
  uint32_t
      starts[2];  // what each group's sum starts from: minus the codes' centre times its inputs
  float step;     // what 1 stands for, or NaN if any input is not finite
  float total;    // of the rounded inputs

  // Rounds the inputs from `first` on. `values(i)` gives the vector that starts at input i.
  template <class Values>
  INLINE void fill(const Values& values, int first, const Blocks& blocks) {
    constexpr int kVectors = kUnitInputs / kLanes;
    constexpr float kLargestByte = 127;
    constexpr float kLeastStep = 1e-30f;  // whose inverse is still finite

    Vec given[kVectors];
    Vec peaks{};
    Vec zeros{};
    UNROLL
    for (int i = 0; i < kVectors; i++) {
      given[i] = values(first + i * kLanes);
      peaks = larger((Vec)((Bits)given[i] & kMagnitudeMask), peaks);
      zeros += given[i] * 0;
    }
    step = std::max(max_lanes(peaks) / kLargestByte, kLeastStep) + sum_lanes(zeros);

    Ints whole[kVectors];
    const float inverse = 1 / step;
    UNROLL
    for (int i = 0; i < kVectors; i++) {
      whole[i] = (Ints)(given[i] * inverse + kRounder) - (Ints)splat(kRounder);
    }
    store_bytes(whole, blocks);
  }

 private:
  // Sets the other fields from the rounded inputs.
  INLINE void store_bytes([[maybe_unused]] const Ints* whole,
                          [[maybe_unused]] const Blocks& blocks) {
#if defined(__AVX2__)
    const auto eight = [whole](int index) ALWAYS_INLINE {
      return read<__m256i>(reinterpret_cast<const __m256i*>(whole) + index);
    };
    // Packing deals runs of four to the two halves of a register.
    const __m256i dealt = _mm256_packs_epi16(_mm256_packs_epi32(eight(0), eight(1)),
                                             _mm256_packs_epi32(eight(2), eight(3)));
    const __m256i bytes =
        _mm256_permutevar8x32_epi32(dealt, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    make_quads(quads, reinterpret_cast<const uint8_t*>(&bytes));

    // Sum each half of the unit as a split lane does, and then both if they are one group.
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), read<__m256i>(quads));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, _MM_SHUFFLE(1, 0, 3, 2)));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, _MM_SHUFFLE(2, 3, 0, 1)));
    const __m256i both = _mm256_add_epi16(sums, _mm256_permute2x128_si256(sums, sums, 1));
    total = step * _mm256_extract_epi32(_mm256_madd_epi16(both, _mm256_set1_epi16(1)), 0);

    const __m256i own = blocks.group == kUnitInputs ? both : sums;
    const __m256i factor = _mm256_set1_epi16(-blocks.centre());
    const __m256i products =
        kByteSumsAreSplit ? _mm256_mullo_epi16(own, factor) : _mm256_madd_epi16(own, factor);
    starts[0] = _mm256_extract_epi32(products, 0);
    starts[1] = _mm256_extract_epi32(products, 4);
#endif
  }
};

}  // namespace ISA
