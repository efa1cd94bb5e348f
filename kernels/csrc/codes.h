// How the codes of a matrix that is quantised in blocks are packed.
//
// A slab is 32 inputs of one panel. Each of the panel's two vectors of channels has as many vectors
// of words as a code has bits, and a word belongs to one channel. The first words hold the codes'
// low bits, and any others their high bits. A shift and a mask of each give a quad: four
// neighbouring codes, a byte each.
//
// E4M3 codes are stored as plain [input][channel] bytes.
#pragma once

#include "products.h"

namespace ISA {

constexpr int kSlabInputs = 32;
constexpr int kSlabQuads = kSlabInputs / 4;
constexpr uint32_t kEveryByte = 0x01010101;

// Calls body with the size of a code as a constant.
template <class Body>
INLINE void with_bits(int bits, Body body) {
  switch (bits) {
    case 2:
      return body(std::integral_constant<int, 2>{});
    case 3:
      return body(std::integral_constant<int, 3>{});
    case 4:
      return body(std::integral_constant<int, 4>{});
    case 5:
      return body(std::integral_constant<int, 5>{});
    case 6:
      return body(std::integral_constant<int, 6>{});
    default:
      return body(std::integral_constant<int, 8>{});
  }
}

// Returns how many of a code's bits are its low bits. It is a power of two, as is the rest.
constexpr int low_bits_of(int bits) {
  return bits == 8 ? 8 : bits >= 4 ? 4 : 2;
}

// Returns a quad of codes. `words(i)` gives word i, of one channel or of a vector of them.
template <int CodeBits, class Words>
INLINE auto extract_quad(Words words, int quad) {
  constexpr int kLow = low_bits_of(CodeBits);
  constexpr int kHigh = CodeBits - kLow;
  const auto low = words(quad * kLow / 8) >> (quad * kLow % 8) & ((1 << kLow) - 1) * kEveryByte;
  if constexpr (kHigh == 0) {
    return low;
  } else {
    const int place = quad * kHigh % 8;
    const auto high = words(kLow + quad * kHigh / 8);
    const auto moved = place < kLow ? high << (kLow - place) : high >> (place - kLow);
    return low | (moved & (((1 << kHigh) - 1) << kLow) * kEveryByte);
  }
}

// Writes one channel's words for a slab, which lie a vector apart. `codes` are a byte each.
template <int CodeBits>
INLINE void pack_codes(uint32_t* to, const uint8_t* codes) {
  constexpr int kLow = low_bits_of(CodeBits);
  constexpr int kHigh = CodeBits - kLow;
  uint32_t words[CodeBits] = {};
  UNROLL
  for (int quad = 0; quad < kSlabQuads; quad++) {
    const uint32_t four = read<uint32_t>(codes + 4 * quad);
    words[quad * kLow / 8] |= (four & ((1 << kLow) - 1) * kEveryByte) << quad * kLow % 8;
    if constexpr (kHigh > 0) {
      const uint32_t high = four >> kLow & ((1 << kHigh) - 1) * kEveryByte;
      words[kLow + quad * kHigh / 8] |= high << quad * kHigh % 8;
    }
  }
  UNROLL
  for (int i = 0; i < CodeBits; i++) {
    to[i * kLanes] = words[i];
  }
}

// Replaces each byte, which is below 16, with its entry in a table.
INLINE Bits look_up(const uint8_t* table, Bits codes) {
  return shuffle_bytes(repeated(table), codes);
}

// This is how many times too small `load_e4m3` makes a value.
constexpr float kE4M3Shortfall = 256;

// Loads kLanes E4M3 codes. Moving their bits makes a float16, subnormal numbers included.
INLINE Vec load_e4m3(const char* from) {
  typedef int8_t Narrow __attribute__((vector_size(kLanes)));
  typedef int16_t Signed __attribute__((vector_size(2 * kLanes)));
  const Shorts halves = (Shorts) __builtin_convertvector(read<Narrow>(from), Signed) << 7 & 0xbfff;
  Half staged[kLanes];
  std::memcpy(staged, &halves, sizeof halves);
  return load(staged);
}

}  // namespace ISA
