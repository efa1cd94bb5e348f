// The innermost loop of a matmul whose weights have integer codes, and whose inputs are bytes.
//
// Over a span, the sum of input times code times group scale is an exact integer, and so is that of
// input times group minimum. A row's float sum takes in the spans in order, each one's minimums
// first. That is the whole definition, so an instruction set may find the integers as it likes.
#pragma once

#include "strip.h"

namespace ISA {

// Adds the products of one of a slab's groups to the rows' sums, `Run` quads at a time.
template <int Run, int Height, class Weights, class T>
INLINE void add_group(Ints (&sums)[Height][2], const Weights& strip, int slab, int part,
                      const StripInput<T>* x) {
  constexpr int kQuads = kSlabQuads / Weights::kGroups;
  if constexpr (Weights::kHasPairs) {
    UNROLL
    for (int i = 0, pair = 2 * part * kQuads; i < 2 * kQuads; i++, pair++) {
      add_to_rows<sizeof *x>(sums, x->values + slab * kSlabInputs + 2 * pair, strip.quad(pair, 0),
                             strip.quad(pair, 1));
    }
    return;
  }
  UNROLL
  for (int run = 0; run < kQuads / Run; run++) {
    Ints partial[Height][2] = {};
    UNROLL
    for (int i = 0, quad = part * kQuads + run * Run; i < Run; i++, quad++) {
      const Ints left = strip.quad(quad, 0);
      const Ints right = strip.quad(quad, 1);
      UNROLL
      for (int row = 0; row < Height; row++) {
        const T* inputs = x[row].values + slab * kSlabInputs + 4 * quad;
        partial[row][0] = add_quad_products(left, inputs, partial[row][0]);
        partial[row][1] = add_quad_products(right, inputs, partial[row][1]);
      }
    }
    UNROLL
    for (int side = 0; side < 2; side++) {
      const Ints scale = strip.group_scale(slab * Weights::kGroups + part, side);
      UNROLL
      for (int row = 0; row < Height; row++) {
        sums[row][side] = add_scaled_quads<T>(partial[row][side], scale, sums[row][side]);
      }
    }
  }
}

// Adds a span's sums, times the weights' scales and the inputs', to the totals, and clears them.
template <int Height, class Input>
INLINE void add_to_totals(Ints (&sums)[Height][2], Vec left, Vec right, const Input* x, int span,
                          Vec (*totals)[2]) {
  UNROLL
  for (int row = 0; row < Height; row++) {
    const Vec of_row = splat(x[row].scales[span]);
    totals[row][0] = mul_add(to_floats(sums[row][0]), left * of_row, totals[row][0]);
    totals[row][1] = mul_add(to_floats(sums[row][1]), right * of_row, totals[row][1]);
    sums[row][0] = sums[row][1] = Ints{};
  }
}

// Adds the products of a strip with `Height` rows to their totals.
template <int Run, int Height, class Weights, class Input>
INLINE void byte_tile(Weights strip, BytePlan plan, bool has_mins, const Input* x,
                      Vec (*totals)[2]) {
  const int groups_per_span = plan.span * Weights::kGroups / kSlabInputs;
  const int num_groups = strip.num_slabs * Weights::kGroups;
  Ints sums[Height][2] = {};
  int span = 0;
  int span_end = 0;
  int next_sums = 0;
  NO_UNROLL
  for (int slab = 0; slab < strip.num_slabs; slab++) {
    strip.seek(slab);
    UNROLL
    for (int part = 0; part < Weights::kGroups; part++) {
      const int group = slab * Weights::kGroups + part;
      if (group == span_end) {
        strip.begin_span(span);
        span_end = std::min(num_groups, group + groups_per_span);
        const int end = has_mins || plan.kept_offset ? span_end : group;
        for (int i = group; i < end; i += 2) {
          add_to_rows<sizeof *x>(sums, x->group_sums[next_sums++], strip.correction(i >> 1, 0),
                                 strip.correction(i >> 1, 1));
        }
        if (has_mins) {
          add_to_totals(sums, strip.minimum(0), strip.minimum(1), x, span, totals);
        }
      }
      add_group<Run>(sums, strip, slab, part, x);
      if (group + 1 == span_end) {
        add_to_totals(sums, strip.scale(0), strip.scale(1), x, span++, totals);
      }
    }
  }
}

// Adds the products of some rows with an unpacked strip to their totals.
template <int Groups, int Run, class T>
NOINLINE void multiply_unpacked(const Strip& strip, BytePlan plan, bool has_mins,
                                const StripInput<T>* x, int num_rows, Vec (*totals)[2]) {
  constexpr int kHeight = sizeof(T) == 1 ? kTileRows / 2 : kTileRows;  // runs take registers too
  for (int row = 0; row < num_rows; row += kHeight) {
    with_height<kHeight>(num_rows - row, [&](auto height) ALWAYS_INLINE {
      byte_tile<Run, height()>(UnpackedStrip<Groups, T>(strip), plan, has_mins, x + row,
                               totals + row);
    });
  }
}

// Adds the products of some rows with a panel to their totals. `inputs` are the first row's for the
// first strip, and those for each later strip are `stride` bytes further on.
template <int CodeBits, bool HasTable, int Groups, int Run, class T>
NOINLINE void multiply_panel(const BlockPanel& given, BytePlan plan, const char* inputs,
                             int64_t stride, int num_rows, Vec (*totals)[2]) {
  const BlockPanel panel = given;  // a copy, which no store can change
  Strip strip;
  for (int first = 0; first < panel.num_slabs * kSlabInputs;
       first += kStripInputs, inputs += stride) {
    const auto* x = reinterpret_cast<const StripInput<T>*>(inputs);
    if (plan.is_direct) {
      with_height<kMostDirectRows>(num_rows, [&](auto height) ALWAYS_INLINE {
        const PackedStrip<CodeBits, HasTable, Groups, T> packed(panel, plan, first);
        byte_tile<Run, height()>(packed, plan, panel.block_mins, x, totals);
      });
    } else {
      strip.unpack<CodeBits, HasTable, Groups, T>(given, plan, first);
      multiply_unpacked<Groups, Run>(strip, plan, panel.block_mins, x, num_rows, totals);
    }
  }
}

// Returns the `multiply_panel` for a kind of code. It compiles only the runs that can occur.
template <int CodeBits, bool HasTable, int Groups>
auto multiplier_for(int run) {
  constexpr int kQuads = kSlabQuads / Groups;
  constexpr int kLongest = longest_run(kQuads, HasTable ? 1 : (1 << CodeBits) - 1, 128);
  constexpr int kShortest = longest_run(kQuads, HasTable ? 255 : (1 << CodeBits) - 1, 0);
  if constexpr (HasTable && kByteProducts == ByteProducts::split) {
    if (run == kQuads / 2) {
      return multiply_panel<CodeBits, HasTable, Groups, kQuads / 2, int8_t>;
    }
  }
  if constexpr (kShortest == 0) {
    if (kLongest == 0 || run == 0) {
      return multiply_panel<CodeBits, HasTable, Groups, kQuads, int16_t>;
    }
  }
  using T = std::conditional_t<kLongest == 0, int16_t, int8_t>;
  return multiply_panel < CodeBits, HasTable, Groups, kLongest ? kLongest : kQuads, T > ;
}

// Returns the one for a format.
inline auto multiplier_for(const Blocks& blocks, BytePlan plan) {
  decltype(multiplier_for<4, false, 1>(0)) chosen = nullptr;
  with_bits(blocks.bits, [&](auto size) {
    with_flag(blocks.has_table, [&](auto has_table) {
      constexpr int kBits = decltype(size)::value;
      constexpr bool kHasTable = has_table() && kBits <= 4;
      chosen = plan.group == kSlabInputs ? multiplier_for<kBits, kHasTable, 1>(plan.run)
                                         : multiplier_for<kBits, kHasTable, 2>(plan.run);
    });
  });
  return chosen;
}

}  // namespace ISA
