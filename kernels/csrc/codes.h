// How the codes of a matrix that is quantised in blocks are packed, and turned into integers.
//
// A unit is 32 inputs of one panel. Each of the panel's two vectors of channels has as many vectors
// of words as a code has bits, and a word belongs to one channel. The first four words hold the
// codes' low four bits, and any others their high bits. Codes of 8 bits stay whole.
//
// A shift and a mask give a quad of codes, a byte each. Of every eight inputs, one quad holds
// 0, 4, 1 and 5, and the next 2, 6, 3 and 7. So another mask gives two neighbours as 16-bit
// integers.
//
// E4M3 codes are stored as plain [input][channel] bytes.
#pragma once

#include "products.h"

namespace ISA {

constexpr int kUnitInputs = 32;
constexpr int kUnitPairs = kUnitInputs / 2;
constexpr int kUnitQuads = kUnitInputs / 4;

// This says what a code is: an unsigned integer of some bits, or a small float.
enum class Codes {
  bits4,
  bits5,
  bits6,
  bits8,
  e2m1,
  e4m3
};

// Returns the size of a code.
constexpr int bits_of(Codes codes) {
  constexpr int kBits[] = {4, 5, 6, 8, 4, 8};
  return kBits[int(codes)];
}

// Calls body with the kind of code as a constant. E4M3 is not among them, since it is no integer.
template <class Body>
INLINE void with_integer_codes(Codes codes, Body body) {
  if (codes == Codes::bits4) {
    body(std::integral_constant<Codes, Codes::bits4>{});
  } else if (codes == Codes::bits5) {
    body(std::integral_constant<Codes, Codes::bits5>{});
  } else if (codes == Codes::bits6) {
    body(std::integral_constant<Codes, Codes::bits6>{});
  } else if (codes == Codes::bits8) {
    body(std::integral_constant<Codes, Codes::bits8>{});
  } else {
    body(std::integral_constant<Codes, Codes::e2m1>{});
  }
}

// An E2M1 code stands for its entry here, less the offset. That is twice its value.
constexpr int kE2M1Offset = 12;
alignas(16) constexpr uint8_t kE2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};

// Replaces each byte with its entry in kE2M1.
INLINE Bits look_up_e2m1(Bits codes) {
#if defined(__AVX512F__)
  const __m512i table = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(kE2M1));
  return (Bits)_mm512_shuffle_epi8(table, (__m512i)codes);
#elif defined(__AVX2__)
  const __m256i table = _mm256_broadcastsi128_si256(read<__m128i>(kE2M1));
  return (Bits)_mm256_shuffle_epi8(table, (__m256i)codes);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8(vld1q_u8(kE2M1), (uint8x16_t)codes);
#else
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(Bits))));
  Bytes bytes = (Bytes)codes;
  for (size_t i = 0; i < sizeof bytes; i++) {
    bytes[i] = kE2M1[bytes[i]];
  }
  return (Bits)bytes;
#endif
}

constexpr uint32_t kEveryByte = 0x01010101;
constexpr uint32_t kEveryOtherByte = 0x00010001;

// Returns a quad's codes, from `skipped` bits on, in the bytes where `ones` has a 1. `words(i)`
// gives word i, of one channel or of a vector of them.
template <Codes C, class Words>
INLINE auto extract(Words words, int quad, int skipped, uint32_t ones) {
  constexpr int kHighBits = bits_of(C) - 4;
  if constexpr (C == Codes::bits8) {
    return words(quad) >> skipped & 255 * ones;
  } else {
    const auto low = words(quad / 2) >> (quad % 2 * 4 + skipped) & 15 * ones;
    if constexpr (kHighBits == 0) {
      return low;
    } else {
      const int place = quad * kHighBits % 8 + skipped;
      const auto high = words(4 + quad * kHighBits / 8);
      const auto moved = place < 4 ? high << (4 - place) : high >> (place - 4);
      return low | (moved & ((1 << kHighBits) - 1) * 16 * ones);
    }
  }
}

// Returns the codes of two neighbouring inputs, in the halves of a word.
template <Codes C, class Words>
INLINE auto extract_pair(Words words, int pair) {
  return extract<C>(words, pair / 4 * 2 + pair % 2, pair % 4 / 2 * 8, kEveryOtherByte);
}

// This gives the words of a unit, for the left or right half of a panel.
template <Codes C>
struct SideOfUnit {
  const char* unit;
  int side;

  INLINE Bits operator()(int index) const {
    return read<Bits>(unit + (side * bits_of(C) + index) * sizeof(Bits));
  }

  // Returns what a pair of codes stands for, plus the offset.
  INLINE Ints pair(int index) const {
    const Bits codes = extract_pair<C>(*this, index);
    return (Ints)(C == Codes::e2m1 ? look_up_e2m1(codes) & 255 * kEveryOtherByte : codes);
  }

  // Returns the same for a quad.
  INLINE Ints quad(int index) const {
    const Bits codes = extract<C>(*this, index, 0, kEveryByte);
    return (Ints)(C == Codes::e2m1 ? look_up_e2m1(codes) : codes);
  }
};

// This is how many times too small `load_e4m3` makes a value.
constexpr float kE4M3Shortfall = 256;

// Loads kLanes E4M3 codes. Moving their bits makes a float16, subnormal numbers included.
INLINE Vec load_e4m3(const char* from) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  typedef int16_t Signed __attribute__((vector_size(2 * kLanes)));
  const Shorts halves = (Shorts) __builtin_convertvector(read<Bytes>(from), Signed) << 7 & 0xbfff;
  Half staged[kLanes];
  std::memcpy(staged, &halves, sizeof halves);
  return load(staged);
}

// Loads kLanes int8 values as 32-bit integers.
INLINE Ints load_bytes(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

// Reorders the inputs of a unit, a byte each, into quads.
INLINE void make_quads(uint32_t (&quads)[kUnitQuads], const uint8_t* inputs) {
  static constexpr uint8_t kOrder[16] = {0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15};
#if defined(__AVX2__)
  const __m256i order = _mm256_broadcastsi128_si256(read<__m128i>(kOrder));
  const __m256i ordered = _mm256_shuffle_epi8(read<__m256i>(inputs), order);
#else
  uint8_t ordered[kUnitInputs];
  for (int i = 0; i < kUnitInputs; i++) {
    ordered[i] = inputs[i / 16 * 16 + kOrder[i % 16]];
  }
#endif
  std::memcpy(quads, &ordered, sizeof quads);
}

// Writes one channel's words for a unit, which lie a vector apart.
template <Codes C>
INLINE void pack_codes(uint32_t* to, const uint8_t* codes) {
  constexpr int kHighBits = bits_of(C) - 4;
  uint32_t quads[kUnitQuads];
  make_quads(quads, codes);

  uint32_t words[bits_of(C)] = {};
  UNROLL
  for (int quad = 0; quad < kUnitQuads; quad++) {
    if constexpr (C == Codes::bits8) {
      words[quad] = quads[quad];
    } else {
      words[quad / 2] |= (quads[quad] & 15 * kEveryByte) << quad % 2 * 4;
      if constexpr (kHighBits > 0) {
        const uint32_t high = quads[quad] >> 4 & ((1 << kHighBits) - 1) * kEveryByte;
        words[4 + quad * kHighBits / 8] |= high << quad * kHighBits % 8;
      }
    }
  }
  for (int i = 0; i < bits_of(C); i++) {
    to[i * kLanes] = words[i];
  }
}

}  // namespace ISA
