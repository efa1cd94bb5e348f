// A strip is 256 inputs of one panel, in any format with integer codes. A few rows read it as it is
// packed, and more rows share a copy that has been unpacked. Both have the same methods, whose
// `side` is one of the panel's two vectors of channels.
#pragma once

#include "block_panel.h"
#include "byte_input.h"

namespace ISA {

inline const std::vector<int8_t> kOnes(2 * kPanel, 1);  // a pair of groups that have no scales

// This is a view of a strip. With `Groups`, a slab has that many. Its codes are for inputs of type
// T.
template <int CodeBits, bool HasTable, int Groups, class T>
class PackedStrip {
 public:
  static constexpr int kGroups = Groups;
  static constexpr bool kHasPairs = false;

  const int num_slabs;

  INLINE PackedStrip(const BlockPanel& panel, BytePlan plan, int first)
      : num_slabs(std::min(kStripInputs / kSlabInputs, panel.num_slabs - first / kSlabInputs)),
        panel_(panel),
        first_(first),
        span_(plan.span),
        block_(first / panel.block),
        factor_(panel.block_mins ? 1 : -plan.kept_offset),
        group_scales_(panel.group_scales, first),
        corrections_(panel.block_mins ? panel.group_mins : panel.group_scales, first) {}

  // Moves on to a slab, and starts to fetch a later one.
  INLINE void seek(int slab) {
    const int index = first_ / kSlabInputs + slab;
    codes_ = panel_.slab(index);
    UNROLL
    for (size_t i = 0; i < 2 * CodeBits * sizeof(Bits); i += kCacheLine) {
      prefetch(codes_ + kSlabsAhead * 2 * CodeBits * sizeof(Bits) + i);
    }
  }

  // Returns a quad of this slab's codes.
  INLINE Ints quad(int index, int side) const {
    const auto word = [&](int i) ALWAYS_INLINE {
      return read<Bits>(codes_ + (side * CodeBits + i) * sizeof(Bits));
    };
    const Bits bare = extract_quad<CodeBits>(word, index);
    const Bits codes = HasTable ? look_up(panel_.table, bare) : bare;
    if constexpr (kByteProducts == ByteProducts::signed_codes && sizeof(T) == 1) {
      return (Ints)((Bytes)codes - uint8_t(panel_.offset));
    }
    return (Ints)codes;
  }

  // Returns a group's scale, twice.
  INLINE Ints group_scale(int group, int side) const {
    return twice(group_scales_.pair(group / 2, side), group % 2);
  }

  // Returns what multiplies a pair of groups' sums of inputs: their minimums, or else their
  // offsets.
  INLINE Ints correction(int pair, int side) const {
    return (Ints)((Pairs)corrections_.pair(pair, side) * factor_);
  }

  // Moves on to the next span.
  INLINE void begin_span(int span) {
    block_ += first_ + span * span_ >= (block_ + 1) * panel_.block;
  }

  INLINE Vec scale(int side) const {
    return panel_.load_for_block(panel_.block_scales, block_, side);
  }

  // Returns this span's minimum, negated.
  INLINE Vec minimum(int side) const {
    return -panel_.load_for_block(panel_.block_mins, block_, side);
  }

 private:
  // This is a strip's part of an array of groups. Where there is no array, it reads ones.
  struct GroupArray {
    static constexpr int kAhead = 512;  // bytes

    const int8_t* start;
    int stride;

    INLINE GroupArray(const int8_t* array, int first)
        : start(array ? array + first / kSlabInputs * Groups * kPanel : kOnes.data()),
          stride(array ? 2 * kPanel : 0) {
      for (int i = 0; array && i < kStripInputs / kSlabInputs * Groups * kPanel; i += kCacheLine) {
        prefetch(start + kAhead + i);
      }
    }

    INLINE Ints pair(int index, int side) const {
      return load_pairs(start + index * stride + side * kPanel);
    }
  };

  const BlockPanel& panel_;
  const int first_;
  const int span_;
  int block_;
  const int16_t factor_;
  const GroupArray group_scales_;
  const GroupArray corrections_;
  const char* codes_ = nullptr;
};

// This is the memory of an unpacked strip. It stays in L1 while the rows go by.
struct Strip {
  // Quads of codes, or else pairs of whole weights: each code less the offset, times its scale.
  Ints terms[kStripInputs / 2][2];
  Ints group_scales[kStripGroups][2];
  Ints corrections[kStripGroups / 2][2];
  Vec scales[kStripGroups][2];
  Vec minimums[kStripGroups][2];
  int num_slabs;

  template <int CodeBits, bool HasTable, int Groups, class T>
  NOINLINE void unpack(const BlockPanel& given, BytePlan plan, int first) {
    const BlockPanel panel = given;  // a copy, which no store can change
    PackedStrip<CodeBits, HasTable, Groups, T> packed(panel, plan, first);
    num_slabs = packed.num_slabs;
    for (int slab = 0; slab < packed.num_slabs; slab++) {
      packed.seek(slab);
      UNROLL
      for (int side = 0; side < 2; side++) {
        Ints quads[kSlabQuads];
        UNROLL
        for (int quad = 0; quad < kSlabQuads; quad++) {
          quads[quad] = packed.quad(quad, side);
        }
        UNROLL
        for (int part = 0; part < Groups; part++) {
          const int group = slab * Groups + part;
          keep<T, kSlabQuads / Groups>(quads + part * kSlabQuads / Groups, group, side,
                                       packed.group_scale(group, side), panel.offset);
        }
      }
    }

    const bool has_corrections = panel.block_mins || plan.kept_offset;
    for (int pair = 0; has_corrections && 2 * pair < packed.num_slabs * Groups; pair++) {
      corrections[pair][0] = packed.correction(pair, 0);
      corrections[pair][1] = packed.correction(pair, 1);
    }
    for (int span = 0; span * plan.span < packed.num_slabs * kSlabInputs; span++) {
      packed.begin_span(span);
      UNROLL
      for (int side = 0; side < 2; side++) {
        scales[span][side] = packed.scale(side);
        minimums[span][side] = panel.block_mins ? packed.minimum(side) : Vec{};
      }
    }
  }

 private:
  // Stores one side of a group.
  template <class T, int Quads>
  INLINE void keep(const Ints* quads, int group, int side, Ints scale, int16_t offset) {
    group_scales[group][side] = scale;
    UNROLL
    for (int i = 0, quad = group * Quads; i < Quads; i++, quad++) {
      if constexpr (sizeof(T) == 1) {
        terms[quad][side] = quads[i];
      } else {
        terms[2 * quad][side] =
            (Ints)(((Pairs)alternate_bytes(quads[i], 0) - offset) * (Pairs)scale);
        terms[2 * quad + 1][side] =
            (Ints)(((Pairs)alternate_bytes(quads[i], 1) - offset) * (Pairs)scale);
      }
    }
  }
};

// This is a view of an unpacked strip.
template <int Groups, class T>
class UnpackedStrip {
 public:
  static constexpr int kGroups = Groups;
  static constexpr bool kHasPairs = sizeof(T) == 2;

  const int num_slabs;

  explicit UnpackedStrip(const Strip& strip) : num_slabs(strip.num_slabs), strip_(strip) {}

  INLINE void seek(int slab) {
    terms_ = strip_.terms + slab * kSlabQuads * sizeof(T);
  }

  // With `kHasPairs`, there are twice as many, and each is a pair.
  INLINE Ints quad(int index, int side) const {
    return in_order(terms_[index][side]);
  }

  INLINE Ints group_scale(int group, int side) const {
    return strip_.group_scales[group][side];
  }

  INLINE Ints correction(int pair, int side) const {
    return strip_.corrections[pair][side];
  }

  INLINE void begin_span(int span) {
    span_ = span;
  }

  INLINE Vec scale(int side) const {
    return strip_.scales[span_][side];
  }

  INLINE Vec minimum(int side) const {
    return strip_.minimums[span_][side];
  }

 private:
  const Strip& strip_;
  const Ints (*terms_)[2] = nullptr;
  int span_ = 0;
};

}  // namespace ISA
