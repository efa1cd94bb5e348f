// Multiplies tiled rows by a matrix, with the bias, the gate and the residual fused in.
// Each output is one accumulator that walks the inputs in order, whatever the tiling.
#pragma once

#include "tile.h"
#include "tiled_input.h"

namespace ISA {

// This is the indices from `first` up to `end`.
struct Range {
  int first;
  int end;

  // Returns one of `num_parts` nearly equal parts of the indices below `count`.
  static Range part(int count, int index, int num_parts) {
    return {
        .first = int(int64_t(count) * index / num_parts),
        .end = int(int64_t(count) * (index + 1) / num_parts),
    };
  }

  // Returns the number of indices.
  int size() const {
    return end - first;
  }
};

// A matmul computes in @ matrix^T + bias, which replaces `out` or is added to it.
struct Matmul {
  static constexpr int kBlockBytes = 256 << 10;
  static constexpr int kMinBlockTiles = 4;
  static constexpr int kPrefetchBytes = 1 << 10;

  Matrix matrix;
  Gate gate;
  bool add_to_out = false;

  // Returns how many tiles are few enough to stay in L2 while the weights go by.
  int tiles_per_block() const {
    const int64_t tile_bytes = TiledInput(matrix, 0).tile_words() * sizeof(float);
    return std::max<int>(kMinBlockTiles, kBlockBytes / tile_bytes);
  }

  // Returns the room that a thread needs to hold one panel as 16-bit integers, in words.
  int64_t kept_words() const {
    return matrix.integer_sums() ? int64_t(matrix.depth()) * kLanes : 0;
  }

  // Starts to fetch the beginning of a panel.
  void warm(int panel) const {
    const char* weights = matrix.panel(panel);
    const int64_t stream_bytes = matrix.stream_bytes();
    for (int64_t i = 0; i < 2 * kPrefetchBytes; i += kCacheLine) {
      for (int stream = 0; stream < kStreams; stream++) {
        prefetch(weights + stream * stream_bytes + i);
      }
    }
  }

  // Multiplies some tiles by some panels. `kept` is the thread's own room of `kept_words`.
  NOINLINE void run(Rows out, const TiledInput& in, Range tiles, Range panels, float* kept) const {
    matrix.with_type([&](auto element) {
      run_as<decltype(element)>(out, in, tiles, panels, reinterpret_cast<Ints*>(kept));
    });
  }

 private:
  // Does the work of `run`, for weights of type W.
  template <class W>
  void run_as(Rows out, const TiledInput& in, Range tiles, Range panels, Ints* kept) const {
    const int num_tiles = tiles.size();
    const int64_t panel_bytes = matrix.panel_bytes();
    Panel view{
        .stream_bytes = matrix.stream_bytes(),
        .num_rounds = matrix.num_rounds(),
        .ahead_bytes_per_round = ceil_div(matrix.slice_bytes(), num_tiles),
    };

    for (int panel = panels.first; panel < panels.end; panel++) {
      view.weights = matrix.panel(panel);
      view.scales = in.integer ? matrix.scales + panel * kPanel : nullptr;
      for (int i = 0; i < num_tiles; i++) {
        // Several tiles each fetch their share of the next panel, so that memory is never idle.
        view.ahead = view.weights +
                     (num_tiles == 1 ? kPrefetchBytes : panel_bytes + panel_bytes * i / num_tiles);

        const int tile = tiles.first + i;
        const int height = in.rows_in(tile);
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
              const float unit = in.units()[tile * in.height + row];
              sums[row][0] *= load(view.scales) * unit;
              sums[row][1] *= load(view.scales + kLanes) * unit;
            }
          } else {
            float_tile<W, rows()>(in.tile(tile), view, sums);
          }
        });
        for (int row = 0; row < height; row++) {
          finish(out[tile * in.height + row], panel, sums[row]);
        }
      }
    }
  }

  // Applies the bias and the gate to one row's sums for a panel, and writes them to that row.
  INLINE void finish(float* row, int panel, const Vec (&sums)[2]) const {
    Vec left = sums[0];
    Vec right = sums[1];
    if (matrix.bias) {
      left += load(matrix.bias + panel * kPanel);
      right += load(matrix.bias + panel * kPanel + kLanes);
    }

    if (matrix.gated) {
      write(row + panel * kLanes, gate(left, right));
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
