// The innermost loop of a matmul whose weights have narrow codes, and whose inputs are bytes.
//
// A unit's codes are unpacked once, and stay in registers while all the rows go by. A group's sum
// is an exact integer, and each row's float sum takes in the groups in order.
#pragma once

#include "block_tile.h"

namespace ISA {

constexpr int kMostByteTiles = 48 / kTileRows;      // at once; their sums stay in L1
constexpr int kSidesAtOnce = kLanes == 16 ? 2 : 1;  // as there are registers for

// This is one side of a unit, ready to multiply.
template <Codes C, bool HasMins>
struct UnpackedSide {
  static constexpr int kGroups = kUnitInputs / Blocks::byte_group(C);
  static constexpr int kGroupQuads = kUnitQuads / kGroups;
  static constexpr bool kIsCentred = !HasMins || bits_of(C) > 4;

  Ints quads[kUnitQuads];
  Vec scales[kGroups];
  Vec bias;  // the weight that a code at the centre stands for

  // `block_scales` and `block_mins` are this side's, for the block that the unit is in.
  INLINE void load(const BlockPanel& panel, int unit, int side, Vec block_scales, Vec block_mins) {
    const SideOfUnit<C> words{panel.unit(unit), side};
    UNROLL
    for (int quad = 0; quad < kUnitQuads; quad++) {
      quads[quad] = words.quad(quad);
    }
    const int first = unit * kGroups * kPanel + side * kLanes;
    UNROLL
    for (int group = 0; group < kGroups; group++) {
      scales[group] = times_bytes(block_scales, panel.group_scales, first + group * kPanel);
    }
    if constexpr (HasMins) {
      bias = times_bytes(-block_mins, panel.group_mins, first);
      if constexpr (kIsCentred) {
        bias = mul_add(scales[0], splat(1 << (bits_of(C) - 1)), bias);
      }
    }
  }

  // Returns `sum` plus the products with one row's inputs.
  INLINE Vec add_to(Vec sum, const ByteUnit& __restrict x) const {
    UNROLL
    for (int group = 0; group < kGroups; group++) {
      Ints products = Ints{} + int32_t(kIsCentred ? x.starts[group] : 0);
      UNROLL
      for (int quad = group * kGroupQuads; quad < (group + 1) * kGroupQuads; quad++) {
        products = add_quad_products(quads[quad], Ints{} + int32_t(x.quads[quad]), products);
      }
      sum = mul_add(finish_quad_products(products) * scales[group], splat(x.step), sum);
    }
    return HasMins ? mul_add(bias, splat(x.total), sum) : sum;
  }

 private:
  // Multiplies by a vector of an array's int8 values, if there is an array.
  static INLINE Vec times_bytes(Vec factors, const int8_t* array, int first) {
    return array ? factors * __builtin_convertvector(load_bytes(array + first), Vec) : factors;
  }
};

// Multiplies some tiles by a panel, and writes two vectors of sums for each of their rows.
// A lone row has code of its own, in which its sums stay in registers too.
template <Codes C, bool HasMins, bool IsLone>
NOINLINE void byte_tiles(const TiledInput& in, int first_tile, int end_tile,
                         const BlockPanel& given, Vec (*out)[2]) {
  const BlockPanel panel = given;  // a copy, which no store can change
  const int units_per_block = panel.block / kUnitInputs;
  const int height = IsLone ? 1 : in.height;
  const int num_rows = IsLone ? 1 : std::min(in.num_rows, end_tile * height) - first_tile * height;
  const int64_t tile_stride = in.tile_words() / kLineFloats;
  const auto* first_x = reinterpret_cast<const ByteUnit*>(in.tile(first_tile));

  Vec lone_sums[1][2] = {};
  Vec(*sums)[2] = IsLone ? lone_sums : out;
  std::fill_n(sums[0], 2 * num_rows, Vec{});

  Vec block_scales[2] = {};
  Vec block_mins[2] = {};
  for (int unit = 0, block = 0; unit < panel.num_units; unit++) {
    panel.prefetch_unit<2 * bits_of(C) * sizeof(Bits)>(unit + kUnitsAhead);
    if (unit == block * units_per_block) {
      for (int side = 0; side < 2; side++) {
        block_scales[side] = panel.load_for_block(panel.block_scales, block, side);
        if constexpr (HasMins) {
          block_mins[side] = panel.load_for_block(panel.block_mins, block, side);
        }
      }
      block++;
    }

    UNROLL
    for (int first_side = 0; first_side < 2; first_side += kSidesAtOnce) {
      UnpackedSide<C, HasMins> sides[kSidesAtOnce];
      UNROLL
      for (int i = 0; i < kSidesAtOnce; i++) {
        const int side = first_side + i;
        sides[i].load(panel, unit, side, block_scales[side], block_mins[side]);
      }

      const ByteUnit* tile = first_x;
      for (int row = 0; row < num_rows; tile += tile_stride) {
        const int rows_in_tile = std::min(height, num_rows - row);
        const ByteUnit* x = tile + unit * rows_in_tile;
        NO_UNROLL
        for (const int end = row + rows_in_tile; row < end; row++, x++) {
          UNROLL
          for (int i = 0; i < kSidesAtOnce; i++) {
            Vec& sum = sums[row][first_side + i];
            sum = sides[i].add_to(sum, *x);
          }
        }
      }
    }
  }
  if constexpr (IsLone) {
    out[0][0] = sums[0][0];
    out[0][1] = sums[0][1];
  }
}

// Returns the `byte_tiles` for a format and a number of rows.
inline auto byte_tiles_for(const Blocks& blocks, int num_rows) {
  auto chosen = byte_tiles<Codes::bits4, false, false>;
  with_integer_codes(blocks.codes, [&](auto kind) {
    constexpr Codes C = decltype(kind)::value;
    if constexpr (C == Codes::bits4 || C == Codes::bits5) {
      if (blocks.block_mins) {
        chosen = num_rows == 1 ? byte_tiles<C, true, true> : byte_tiles<C, true, false>;
        return;
      }
    }
    if constexpr (C != Codes::bits8) {
      chosen = num_rows == 1 ? byte_tiles<C, false, true> : byte_tiles<C, false, false>;
    }
  });
  return chosen;
}

}  // namespace ISA
