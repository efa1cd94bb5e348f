// out = [norm](x) @ W^T, with bias, SiLU gate and residual fused in.
// Each output is one accumulator that walks the inputs in order, whatever the tiling.
#pragma once

#include "matrix.h"
#include "tile.h"

namespace ISA {

// Activations as [tile][line][row][16 words], which a tile reads as one stream at fixed offsets.
// Tiles are of nearly equal height, because a short one cannot hide the latency of its sums.
struct TiledInput {
  bool integer, paired;  // a word holds one float, or a pair of bfloat16 or of int16
  int lines, rows = 0, tiles = 0, height = 0;

  explicit TiledInput(const Matrix& matrix)
      : integer(matrix.integer_sums()), paired(integer || (kHasBFloatDot && matrix.dtype == DType::bfloat16)),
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
  bool int8;
  Scratch& scratch;
  std::vector<float> units;  // what 1 stands for in each row of integers

  TileRows(Rows in, const float* norm, float eps, const Matrix& matrix, Scratch& scratch)
      : in(in), norm(norm), eps(eps), layout(matrix), int8(matrix.dtype == DType::int8), scratch(scratch) {}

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
        peaks = larger(size, peaks), sums = int8 ? sums + size : mul_add(size, size, sums);
      }
      // As fine as 16 bits allow, unless a sum could then pass 2^31: with weights of 127 in int8, and else with a
      // channel of length 2^15. NaN stays NaN.
      const float bound = int8 ? sum_lanes(sums) / 16e6f : std::sqrt(sum_lanes(sums)) / 64000;
      const float unit = units[row] = std::max(bound, max_lanes(peaks) / 32760);
      const float inverse = unit > 0 ? 1 / unit : 0;
      write(reinterpret_cast<int16_t*>(first_line), [&](int i) { return value(i) * inverse; });
    } else if (layout.paired) {
      write(reinterpret_cast<Factor<BFloat>*>(first_line), value);
    } else {
      write(first_line, value);
    }
  }
};

// A task is a block of tiles, small enough to stay in L2, against a range of panels.
struct Multiply : Op {
  static constexpr int kBlockBytes = 256 << 10, kMinBlockTiles = 4, kPrefetchBytes = 1 << 10;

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
    // A few tiles are bound by memory and want long streams. More are bound by compute, and small tasks even them out.
    const int wanted = step->threads * (tiles > 4 && step->threads > 1 ? 8 : 1);
    ranges = std::min(matrix.panels(), wanted);
    tasks = blocks * ranges;
    in.scratch.reserve(tiles * in.layout.tile_words() * 4 + step->threads * kept_vectors() * sizeof(Ints));
  }

  // For each thread, after the tiles: a panel as 16-bit integers.
  int64_t kept_vectors() const { return in.layout.integer ? matrix.depth() : 0; }

  int first_panel(int range) const { return int64_t(matrix.panels()) * range / ranges; }
  int first_tile(int block) const { return int64_t(in.layout.tiles) * block / blocks; }

  void warm(int task) override {
    const char* weights = matrix.panel(first_panel(task % ranges));
    for (int64_t i = 0, stream = matrix.stream_bytes(); i < 2 * kPrefetchBytes; i += kCacheLine) {
      for (int s = 0; s < kStreams; s++) __builtin_prefetch(weights + s * stream + i, 0, 2);
    }
  }

  void run(int task, int thread) override {
    matrix.with_type([&](auto element) { multiply<decltype(element)>(task / ranges, task % ranges, thread); });
  }

  template <class W>
  void multiply(int block, int range, int thread) {
    const TiledInput& layout = in.layout;
    const int first = first_tile(block), tiles = first_tile(block + 1) - first;
    const int64_t bytes = matrix.panel_bytes();
    Ints* kept = reinterpret_cast<Ints*>(in.tile(layout.tiles)) + thread * kept_vectors();
    Panel view{nullptr, nullptr, nullptr, matrix.stream_bytes(), matrix.depth() / 2 / kStreams, ceil_div(matrix.step_bytes(), tiles)};
    for (int panel = first_panel(range), end = first_panel(range + 1); panel < end; panel++) {
      view.weights = matrix.panel(panel), view.scales = layout.integer ? matrix.scales + panel * kPanel : nullptr;
      for (int i = 0; i < tiles; i++) {
        // Several tiles each fetch their share of the next panel, so that memory is never idle.
        view.ahead = view.weights + (tiles == 1 ? kPrefetchBytes : bytes + bytes * i / tiles);
        const int tile = first + i, height = layout.rows_in(tile);
        Vec sums[kTileRows][2];
        with_rows(height, [&](auto rows) {
          if constexpr (std::is_same_v<W, int8_t> || (kBFloatAsIntegers && std::is_same_v<W, BFloat>)) {
            if (tiles == 1) integer_tile<W, rows(), false>(in.tile(tile), view, kept, sums);
            else if (i == 0) integer_tile<W, rows(), true>(in.tile(tile), view, kept, sums);
            else integer_tile<Ints, rows(), false>(in.tile(tile), view, kept, sums);
            for (int row = 0; row < height; row++) {
              const float unit = in.units[tile * layout.height + row];
              sums[row][0] *= load(view.scales) * unit, sums[row][1] *= load(view.scales + kLanes) * unit;
            }
          } else {
            float_tile<W, rows()>(in.tile(tile), view, sums);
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
