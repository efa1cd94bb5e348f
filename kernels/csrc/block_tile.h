// The innermost loops of a matmul whose weights are quantised in blocks.
//
// Within a block, the sum of input times code times group scale is an exact integer, so it can be
// taken in any order. A few rows take it straight from the packed codes, and more rows share a copy
// that is widened to 16 bits. Either way a row's float sum starts with the groups' minimums, and
// then takes in the blocks in order.
#pragma once

#include "block_panel.h"
#include "tile.h"
#include "tiled_input.h"

namespace ISA {

constexpr int kMostDirectRows = kTileRows / 3;  // each needs three pairs of registers
constexpr int kHalfUnitPairs = kUnitPairs / 2;  // the smallest group
constexpr int kUnitsAhead = 2 * kStreams;       // how far ahead a few rows prefetch

// This is the rows of one tile, and each row's sums over the groups of its inputs.
struct BlockRows {
  const float* words;
  const float* group_sums;
  int sums_stride;

  BlockRows(const TiledInput& in, int tile)
      : words(in.tile(tile)),
        group_sums(in.group_sums(tile * in.height)),
        sums_stride(in.num_group_sums) {}
};

// Starts each row's sums at minus the sum, over the groups, of minimum times input.
template <int Height>
NOINLINE void start_with_minimums(BlockRows rows, const BlockPanel& panel, Vec (*out)[2]) {
  Vec sums[Height][2] = {};
  const int groups_per_block = panel.block / panel.group;
  for (int block = 0, group = 0; panel.block_mins && block < panel.num_blocks; block++) {
    const Vec block_mins[] = {-panel.load_for_block(panel.block_mins, block, 0),
                              -panel.load_for_block(panel.block_mins, block, 1)};
    for (const int end = std::min(panel.num_groups, group + groups_per_block); group < end;
         group++) {
      Vec mins[] = {block_mins[0], block_mins[1]};
      if (panel.group_mins) {
        const int8_t* given = panel.group_mins + group * kPanel;
        prefetch(given + panel.num_groups * kPanel);  // the next panel's
        mins[0] *= __builtin_convertvector(load_bytes(given), Vec);
        mins[1] *= __builtin_convertvector(load_bytes(given + kLanes), Vec);
      }
      UNROLL
      for (int row = 0; row < Height; row++) {
        const Vec total = splat(rows.group_sums[row * rows.sums_stride + group]);
        sums[row][0] = mul_add(mins[0], total, sums[row][0]);
        sums[row][1] = mul_add(mins[1], total, sums[row][1]);
      }
    }
  }
  UNROLL
  for (int row = 0; row < Height; row++) {
    out[row][0] = sums[row][0];
    out[row][1] = sums[row][1];
  }
}

// Adds a block's sums, times its scales, to the rows' totals, and clears them.
template <int Height, class V>
INLINE void end_block(V (&sums)[Height][2], const BlockPanel& panel, int block, Vec (*out)[2]) {
  UNROLL
  for (int side = 0; side < 2; side++) {
    const Vec scales = panel.load_for_block(panel.block_scales, block, side);
    UNROLL
    for (int row = 0; row < Height; row++) {
      const Vec sum = __builtin_convertvector(sums[row][side], Vec);
      out[row][side] = mul_add(sum, scales, out[row][side]);
      sums[row][side] = V{};
    }
  }
}

// Adds the products of a few rows with a panel's packed codes to `out`.
template <Codes C, int Height>
NOINLINE void direct_tile(BlockRows rows, const BlockPanel& given, Vec (*out)[2]) {
  const BlockPanel panel = given;  // a copy, which no store can change
  const int subgroups_per_block = panel.block / panel.subgroup();
  int subgroup = 0;
  int block = 0;
  int block_end = subgroups_per_block;
  Ints partial[Height][2] = {};
  Ints sums[Height][2] = {};

  const auto end_subgroup = [&]() ALWAYS_INLINE {
    UNROLL
    for (int side = 0; side < 2; side++) {
      UNROLL
      for (int row = 0; row < Height; row++) {
        Bits sum = (Bits)partial[row][side];
        if (panel.offset) {
          sum += read<uint32_t>(rows.group_sums + row * rows.sums_stride + subgroup);
        }
        if (panel.group_scales) {
          sum *= (Bits)load_bytes(panel.group_scales + subgroup * kPanel + side * kLanes);
        }
        sums[row][side] += (Ints)sum;
        partial[row][side] = Ints{};
      }
    }
    if (++subgroup == block_end) {
      end_block(sums, panel, block++, out);
      block_end += subgroups_per_block;
    }
  };

  const float* x = rows.words;
  for (int index = 0; index < panel.num_units; index++, x += Height * kLineFloats) {
    panel.prefetch_unit<2 * bits_of(C) * sizeof(Bits)>(index + kUnitsAhead);
    const char* unit = panel.unit(index);
    UNROLL
    for (int pair = 0; pair < kUnitPairs; pair++) {
      add_pairs(partial, x + pair, SideOfUnit<C>{unit, 0}.pair(pair),
                SideOfUnit<C>{unit, 1}.pair(pair));
      if (pair == kHalfUnitPairs - 1 && panel.group < kUnitInputs) {
        end_subgroup();
      }
    }
    end_subgroup();
  }
  if (block < panel.num_blocks) {  // the last is short
    end_block(sums, panel, block, out);
  }
}

// Writes each code, less the offset and times its group's scale, as a 16-bit integer.
template <Codes C>
NOINLINE void widen_panel(const BlockPanel& given, Ints* kept) {
  typedef int16_t Pairs __attribute__((vector_size(sizeof(Ints))));
  const BlockPanel panel = given;
  const Pairs offset = Pairs{} + int16_t(panel.offset);
  const int groups_per_unit = kUnitInputs / panel.subgroup();
  for (int index = 0; index < panel.num_units; index++) {
    const char* unit = panel.unit(index);
    Pairs scales[] = {Pairs{} + 1, Pairs{} + 1};
    UNROLL
    for (int pair = 0; pair < kUnitPairs; pair++) {
      UNROLL
      for (int side = 0; side < 2; side++) {
        if (pair % kHalfUnitPairs == 0 && panel.group_scales) {
          const int group = index * groups_per_unit + pair * groups_per_unit / kUnitPairs;
          const Bits wide = (Bits)load_bytes(panel.group_scales + group * kPanel + side * kLanes);
          scales[side] = (Pairs)((wide & 0xffff) | wide << 16);
        }
        const Pairs codes = (Pairs)SideOfUnit<C>{unit, side}.pair(pair);
        *kept++ = (Ints)((codes - offset) * scales[side]);
      }
    }
  }
}

// Adds the products of a tile with a panel that has been widened to `out`. With `fetches`, it also
// prefetches the next panel's codes.
template <int Height>
NOINLINE void widened_tile(BlockRows rows, const BlockPanel& given, const Ints* kept, bool fetches,
                           Vec (*out)[2]) {
  const BlockPanel panel = given;
  const int halves_per_block = panel.block / (2 * kHalfUnitPairs);
  const float* x = rows.words;
  Ints sums[Height][2] = {};
  for (int block = 0, half = 0; block < panel.num_blocks; block++) {
    for (const int end = std::min(2 * panel.num_units, half + halves_per_block); half < end;
         half++) {
      if (fetches) {
        const char* ahead =
            panel.unit(panel.num_units + half / 2) + half % 2 * panel.unit_bytes / 2;
        for (int i = 0; i < panel.unit_bytes / 2; i += kCacheLine) {
          prefetch(ahead + i);
        }
      }
      NO_UNROLL
      for (int pair = 0; pair < kHalfUnitPairs; pair++, x++, kept += 2) {
        add_pairs(sums, x, kept[0], kept[1]);
      }
      x += half % 2 * (Height - 1) * kLineFloats;  // past the other rows' lines
    }
    end_block(sums, panel, block, out);
  }
}

// Adds the products of a tile of floats with a panel of E4M3 codes to `out`.
template <int Height>
NOINLINE void e4m3_tile(BlockRows rows, const BlockPanel& given, Vec (*out)[2]) {
  constexpr int kLineBytes = kLineFloats * kPanel;  // of the codes that one line of inputs meets
  const BlockPanel panel = given;
  const int lines_per_block = panel.block / kLineFloats;
  const float* x = rows.words;
  Vec sums[Height][2] = {};
  for (int block = 0, line = 0; block < panel.num_blocks; block++) {
    for (const int end = std::min(2 * panel.num_units, line + lines_per_block); line < end;
         line++) {
      const char* codes = panel.unit(line / 2) + line % 2 * kLineBytes;
      const char* ahead = panel.unit(line / 2 + kUnitsAhead) + line % 2 * kLineBytes;
      NO_UNROLL
      for (int i = 0; i < kLineFloats; i++, codes += kPanel) {
        prefetch(ahead + i * kPanel);
        add_float_products<float>(sums, x + i, load_e4m3(codes), load_e4m3(codes + kLanes));
      }
      x += Height * kLineFloats;
    }
    end_block(sums, panel, block, out);
  }
}

}  // namespace ISA
