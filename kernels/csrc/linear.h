// The second half of a linear layer: out = x @ W^T, with bias, SiLU gate and residual fused in.
// Each output is one accumulator that walks the inputs in order, whatever the tiling.
#pragma once

#include "tile.h"
#include "tiled_input.h"

namespace ISA {

// Multiplies tiled rows by a matrix. A task is a block of tiles, small enough to stay in L2,
// against a range of panels.
struct Multiply : Op {
  static constexpr int kBlockBytes = 256 << 10;
  static constexpr int kMinBlockTiles = 4;
  static constexpr int kPrefetchBytes = 1 << 10;

  // A few tiles are bound by memory and want long streams, so each thread gets one range. More are
  // bound by compute, and small tasks even them out.
  static constexpr int kMostMemoryBoundTiles = 4;
  static constexpr int kComputeBoundRangesPerThread = 8;

  Rows out;
  const TileRows& in;
  Matrix matrix;
  const float* bias;  // by column; may be null
  bool add_to_out;
  int num_blocks = 0;
  int num_ranges = 0;

  Multiply(Rows out, const TileRows& in, Matrix matrix, const float* bias, bool add_to_out)
      : out(out), in(in), matrix(matrix), bias(bias), add_to_out(add_to_out) {}

  void plan() override {
    const int num_tiles = in.layout.num_tiles;
    const int tiles_per_block = std::max<int>(kMinBlockTiles, kBlockBytes / in.layout.tile_bytes());
    num_blocks = ceil_div(num_tiles, tiles_per_block);

    int wanted_ranges = step->num_threads;
    if (num_tiles > kMostMemoryBoundTiles && step->num_threads > 1) {
      wanted_ranges *= kComputeBoundRangesPerThread;
    }
    num_ranges = std::min(matrix.num_panels(), wanted_ranges);
    num_tasks = num_blocks * num_ranges;

    const size_t kept_bytes = step->num_threads * kept_vectors() * sizeof(Ints);
    in.scratch.reserve(num_tiles * in.layout.tile_bytes() + kept_bytes);
  }

  void warm(int task) override {
    const char* weights = matrix.panel(first_panel(task % num_ranges));
    const int64_t stream_bytes = matrix.stream_bytes();
    for (int64_t i = 0; i < 2 * kPrefetchBytes; i += kCacheLine) {
      for (int stream = 0; stream < kStreams; stream++) {
        prefetch(weights + stream * stream_bytes + i);
      }
    }
  }

  void run(int task, int thread) override {
    matrix.with_type([&](auto element) {
      multiply<decltype(element)>(task / num_ranges, task % num_ranges, thread);
    });
  }

 private:
  // Returns how many vectors hold a panel as 16-bit integers. Each thread has room for that in the
  // scratch, after the tiles.
  int64_t kept_vectors() const {
    return in.layout.integer ? matrix.depth() : 0;
  }

  // Returns the panel at which a range starts.
  int first_panel(int range) const {
    return int64_t(matrix.num_panels()) * range / num_ranges;
  }

  // Returns the tile at which a block starts.
  int first_tile(int block) const {
    return int64_t(in.layout.num_tiles) * block / num_blocks;
  }

  // Multiplies each tile of a block by each panel of a range. W is the type of the weights.
  template <class W>
  void multiply(int block, int range, int thread) {
    const TiledInput& layout = in.layout;
    const int block_start = first_tile(block);
    const int num_tiles = first_tile(block + 1) - block_start;
    const int64_t panel_bytes = matrix.panel_bytes();
    Ints* kept = reinterpret_cast<Ints*>(in.tile(layout.num_tiles)) + thread * kept_vectors();
    Panel view{
        .stream_bytes = matrix.stream_bytes(),
        .num_rounds = matrix.num_rounds(),
        .ahead_bytes_per_round = ceil_div(matrix.slice_bytes(), num_tiles),
    };

    const int end_panel = first_panel(range + 1);
    for (int panel = first_panel(range); panel < end_panel; panel++) {
      view.weights = matrix.panel(panel);
      view.scales = layout.integer ? matrix.scales + panel * kPanel : nullptr;
      for (int i = 0; i < num_tiles; i++) {
        // Several tiles each fetch their share of the next panel, so that memory is never idle.
        view.ahead = view.weights +
                     (num_tiles == 1 ? kPrefetchBytes : panel_bytes + panel_bytes * i / num_tiles);

        const int tile = block_start + i;
        const int height = layout.rows_in(tile);
        Vec sums[kTileRows][2];
        with_height(height, [&](auto rows) {
          if constexpr (kIntegerSums<W>) {
            if (num_tiles == 1) {
              integer_tile<W, rows(), /*Keep=*/false>(in.tile(tile), view, kept, sums);
            } else if (i == 0) {
              integer_tile<W, rows(), /*Keep=*/true>(in.tile(tile), view, kept, sums);
            } else {
              integer_tile<Ints, rows(), /*Keep=*/false>(in.tile(tile), view, kept, sums);
            }
            for (int row = 0; row < height; row++) {
              const float unit = in.units[tile * layout.height + row];
              sums[row][0] *= load(view.scales) * unit;
              sums[row][1] *= load(view.scales + kLanes) * unit;
            }
          } else {
            float_tile<W, rows()>(in.tile(tile), view, sums);
          }
        });
        for (int row = 0; row < height; row++) {
          finish(out[tile * layout.height + row], panel, sums[row]);
        }
      }
    }
  }

  // Applies the bias and the gate to one row's sums for a panel, and writes them to that row.
  INLINE void finish(float* row, int panel, const Vec (&sums)[2]) const {
    Vec left = sums[0];
    Vec right = sums[1];
    if (bias) {
      left += load(bias + panel * kPanel);
      right += load(bias + panel * kPanel + kLanes);
    }

    if (matrix.gated) {
      write(row + panel * kLanes, silu(left) * right);
    } else {
      write(row + panel * kPanel, left);
      write(row + panel * kPanel + kLanes, right);
    }
  }

  // Stores a vector of outputs, or adds it to the residual that is there.
  INLINE void write(float* to, Vec value) const {
    store(to, add_to_out ? load(to) + value : value);
  }
};

}  // namespace ISA
