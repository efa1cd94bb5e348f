// out = [norm](x) @ W^T, with bias, SiLU gate and residual fused in.
// Each output is one accumulator that walks the inputs in order, whatever the tiling.
#pragma once

#include "matrix.h"

namespace ISA {

// Activations as [tile][line][row][16 words], which a tile reads as one stream at fixed offsets.
// Tiles are of nearly equal height, because a short one cannot hide the latency of its sums.
struct TiledInput {
  bool integer, paired;  // a word holds one float, or a pair of bfloat16 or of int16
  int lines, rows = 0, tiles = 0, height = 0;

  explicit TiledInput(const Matrix& matrix)
      : integer(matrix.dtype == DType::int8), paired(integer || (kHasBFloatDot && matrix.dtype == DType::bfloat16)),
        lines(matrix.depth() / (paired ? 2 : 1) / kLineFloats) {}

  void resize(int count) {
    rows = count;
    tiles = ceil_div(rows, kTileRows);
    height = rows ? ceil_div(rows, tiles) : 0;
  }
  int64_t tile_words() const { return int64_t(lines) * kTileRows * kLineFloats; }
  int rows_in(int tile) const { return std::min(height, rows - tile * height); }
};

struct TileRows : RowOp {
  Rows in;
  const float* norm;
  float eps;
  TiledInput layout;
  Scratch& scratch;
  std::vector<float> units;  // what 1 stands for in each row of integers

  TileRows(Rows in, const float* norm, float eps, const Matrix& matrix, Scratch& scratch)
      : in(in), norm(norm), eps(eps), layout(matrix), scratch(scratch) {}

  int count() const override { return in.count(*step); }
  float* tile(int index) const { return scratch.as<float>() + index * layout.tile_words(); }

  void plan() override {
    layout.resize(count());
    if (layout.integer) units.resize(count());
    scratch.reserve(layout.tiles * layout.tile_words() * 4);
    RowOp::plan();
  }

  void run_row(int row) override {
    const float* x = in[row];
    const int width = in.width, index = row / layout.height;
    const float scale = norm ? inverse_rms(x, width, eps) : 1;
    const auto value = [&](int i) {
      const Vec raw = load_first(x + i, width - i);
      return norm ? raw * scale * load_first(norm + i, width - i) : raw;
    };
    const auto write = [&](auto* to, auto value) {
      constexpr int per_line = kCacheLine / sizeof(*to);
      for (int line = 0; line < layout.lines; line++, to += layout.rows_in(index) * per_line) {
        for (int i = 0; i < per_line; i += kLanes) store(to + i, value(line * per_line + i));
      }
    };
    float* first_line = tile(index) + row % layout.height * kLineFloats;
    if (layout.integer) {
      Vec peaks{}, sums{};
      for (int i = 0; i < width; i += kLanes) {
        const Vec size = (Vec)((Bits)value(i) & 0x7fffffff);
        peaks = larger(size, peaks), sums += size;
      }
      // As fine as 16 bits allow, unless a sum of products with weights of 127 could then pass 2^31. NaN stays NaN.
      const float unit = units[row] = std::max(sum_lanes(sums) / 16e6f, max_lanes(peaks) / 32760);
      const float inverse = unit > 0 ? 1 / unit : 0;
      write(reinterpret_cast<int16_t*>(first_line), [&](int i) { return value(i) * inverse; });
    } else if (layout.paired) {
      write(reinterpret_cast<Factor<BFloat>*>(first_line), value);
    } else {
      write(first_line, value);
    }
  }
};

// The sums of one tile against one panel. While it works it prefetches from `ahead`, moving on by
// `pace` bytes for each step along the panel.
template <class W, int Height>
__attribute__((noinline)) void multiply_tile(const float* x, const W* w, int lines, const char* ahead, int pace,
                                             Vec (*sums)[2]) {
  constexpr bool bfloat = std::is_same_v<W, BFloat>;
  constexpr int words = 2 / kTermsPerLane<W>;  // of one row, for each pair of inputs
  Vec acc[Height][2] = {};
  const auto accumulate = [&](const float* column, Vec left, Vec right) __attribute__((always_inline)) {
    UNROLL for (int row = 0; row < Height; row++) {
      const Vec value = splat(column[row * kLineFloats]);
      acc[row][0] = add_products<W>(left, value, acc[row][0]);
      acc[row][1] = add_products<W>(right, value, acc[row][1]);
    }
  };
  for (int line = 0; line < lines; line++, x += (Height - 1) * kLineFloats) {
    _Pragma("GCC unroll 1") for (int word = 0; word < kLineFloats; word += words) {
      // One or two rows leave the hardware's prefetcher little to add to, and asking for every line slows it.
      constexpr int spacing = Height > 2 ? kCacheLine : 2 * kCacheLine;
      UNROLL for (int i = 0; i < int(2 * kPanel * sizeof(W)); i += spacing) __builtin_prefetch(ahead + i, 0, 2);
      if constexpr (!bfloat) {
        accumulate(x, load(w), load(w + kLanes));
        accumulate(x + 1, load(w + kPanel), load(w + kPanel + kLanes));
      } else if constexpr (kHasBFloatDot) {
        accumulate(x, load_terms(w), load_terms(w + kPanel));
      } else {
        accumulate(x, (Vec)(read<Bits>(w) << 16), (Vec)(read<Bits>(w + kPanel) << 16));
        accumulate(x + 1, (Vec)(read<Bits>(w) & 0xffff0000), (Vec)(read<Bits>(w + kPanel) & 0xffff0000));
      }
      x += words, w += 2 * kPanel, ahead += pace;
    }
  }
  UNROLL for (int row = 0; row < Height; row++) sums[row][0] = acc[row][0], sums[row][1] = acc[row][1];
}

template <int Height>
__attribute__((noinline)) void multiply_tile_int8(const float* x, const int8_t* w, int lines, const char* ahead, int pace,
                                                  Vec (*sums)[2]) {
  Ints acc[Height][2] = {};
  for (int line = 0; line < lines; line++, x += (Height - 1) * kLineFloats) {
    _Pragma("GCC unroll 1") for (int word = 0; word < kLineFloats; word++, x++, w += 2 * kPanel, ahead += pace) {
      __builtin_prefetch(ahead, 0, 2);
      const Ints left = load_pairs(w), right = load_pairs(w + kPanel);
      UNROLL for (int row = 0; row < Height; row++) {
        const Ints pair = Ints{} + read<int32_t>(x + row * kLineFloats);
        acc[row][0] = add_pair_products(left, pair, acc[row][0]);
        acc[row][1] = add_pair_products(right, pair, acc[row][1]);
      }
    }
  }
  UNROLL for (int row = 0; row < Height; row++) {
    sums[row][0] = __builtin_convertvector(acc[row][0], Vec), sums[row][1] = __builtin_convertvector(acc[row][1], Vec);
  }
}

// A task is a block of tiles, small enough to stay in L2, against a range of panels.
struct Multiply : Op {
  static constexpr int kBlockBytes = 256 << 10, kMinBlockTiles = 4, kPrefetchBytes = 4 << 10;

  Rows out;
  const TileRows& in;
  Matrix matrix;
  const float* bias;  // by column; may be null
  bool add;
  int blocks = 0, ranges = 0;

  Multiply(Rows out, const TileRows& in, Matrix matrix, const float* bias, bool add)
      : out(out), in(in), matrix(matrix), bias(bias), add(add) {}

  void plan() override {
    const int tiles = in.layout.tiles;
    blocks = ceil_div(tiles, std::max<int>(kMinBlockTiles, kBlockBytes / (in.layout.tile_words() * 4)));
    // One tile is bound by memory and wants long streams. More are bound by compute, and small tasks even them out.
    const int wanted = step->threads * (tiles > 1 && step->threads > 1 ? 8 : 1);
    ranges = std::min(matrix.panels(), wanted);
    tasks = blocks * ranges;
  }

  int first_panel(int range) const { return int64_t(matrix.panels()) * range / ranges; }
  int first_tile(int block) const { return int64_t(in.layout.tiles) * block / blocks; }

  void warm(int task) override {
    const char* weights = matrix.panel(first_panel(task % ranges));
    for (int i = 0; i < 4 * kPrefetchBytes; i += kCacheLine) __builtin_prefetch(weights + i, 0, 2);
  }

  void run(int task, int) override {
    matrix.with_type([&](auto element) { multiply<decltype(element)>(task / ranges, task % ranges); });
  }

  template <class W>
  void multiply(int block, int range) {
    const TiledInput& layout = in.layout;
    const int first = first_tile(block), tiles = first_tile(block + 1) - first;
    const int pace = ceil_div(2 * kPanel * sizeof(W), tiles);
    const int64_t bytes = matrix.panel_bytes();
    for (int panel = first_panel(range), end = first_panel(range + 1); panel < end; panel++) {
      const char* weights = matrix.panel(panel);
      for (int i = 0; i < tiles; i++) {
        // Several tiles each fetch their share of the next panel, so that memory is never idle.
        const char* ahead = weights + (tiles == 1 ? kPrefetchBytes : bytes + bytes * i / tiles);
        const int tile = first + i, height = layout.rows_in(tile);
        Vec sums[kTileRows][2];
        with_rows(height, [&](auto rows) {
          const W* w = reinterpret_cast<const W*>(weights);
          if constexpr (std::is_same_v<W, int8_t>) {
            multiply_tile_int8<rows()>(in.tile(tile), w, layout.lines, ahead, pace, sums);
            for (int row = 0; row < height; row++) {
              const float *scales = matrix.scales + panel * kPanel, unit = in.units[tile * layout.height + row];
              sums[row][0] *= load(scales) * unit, sums[row][1] *= load(scales + kLanes) * unit;
            }
          } else {
            multiply_tile<W, rows()>(in.tile(tile), w, layout.lines, ahead, pace, sums);
          }
        });
        for (int row = 0; row < height; row++) finish(out[tile * layout.height + row], panel, sums[row]);
      }
    }
  }

  INLINE void finish(float* row, int panel, const Vec (&sums)[2]) const {
    Vec left = sums[0], right = sums[1];
    if (bias) left += load(bias + panel * kPanel), right += load(bias + panel * kPanel + kLanes);
    const auto put = [&](float* to, Vec value) { store(to, add ? load(to) + value : value); };
    if (matrix.gated) return put(row + panel * kLanes, silu(left) * right);
    put(row + panel * kPanel, left);
    put(row + panel * kPanel + kLanes, right);
  }
};

}  // namespace ISA
