// Multiplies tiled rows by a matrix, with adapters, the bias, the gate and the residual fused in.
// Each output is one accumulator that walks the inputs in order, whatever the tiling.
#pragma once

#include "byte_tile.h"
#include "lora.h"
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
  static constexpr int kMostByteRows = 144;  // that share an unpacked strip; their sums stay in L1

  Matrix matrix;
  Gate gate;
  bool add_to_out = false;
  const LoraTerms* loras = nullptr;  // what adapters add to the products, if the layer has any

  // Returns how many tiles are few enough to stay in L2 while the weights go by.
  int tiles_per_block() const {
    const TiledInput in(matrix, 0);
    if (in.in_bytes) {
      return kMostByteRows / in.plan.num_passes / kTileRows;
    }
    return std::max<int>(kMinBlockTiles, kBlockBytes / (in.tile_words() * sizeof(float)));
  }

  // Starts to fetch the beginning of a panel.
  void warm(int panel) const {
    if (matrix.has_blocks()) {
      const BlockPanel view(matrix, panel);
      for (int slab = 0; slab < kSlabsAhead; slab++) {
        view.prefetch_slab<8 * sizeof(Bits)>(slab);
      }
      return;
    }
    const char* weights = matrix.panel(panel);
    const int64_t stream_bytes = matrix.stream_bytes();
    for (int64_t i = 0; i < 2 * kPrefetchBytes; i += kCacheLine) {
      for (int stream = 0; stream < kStreams; stream++) {
        prefetch(weights + stream * stream_bytes + i);
      }
    }
  }

  // Multiplies a block of tiles by some panels.
  NOINLINE void run(Rows out, const TiledInput& in, Range tiles, Range panels) const {
    if (in.in_bytes) {
      run_on_bytes(out, in, tiles, panels);
    } else if (matrix.has_blocks()) {
      run_on_e4m3(out, in, tiles, panels);
    } else {
      matrix.with_type([&](auto element) {
        run_as<decltype(element)>(out, in, tiles, panels);
      });
    }
  }

 private:
  // Does the work of `run`, for weights of type W.
  template <class W>
  void run_as(Rows out, const TiledInput& in, Range tiles, Range panels) const {
    const int num_tiles = tiles.size();
    const int64_t panel_bytes = matrix.panel_bytes();
    Panel view{
        .stream_bytes = matrix.stream_bytes(),
        .num_rounds = matrix.num_rounds(),
        .ahead_bytes_per_round = ceil_div(matrix.slice_bytes(), num_tiles),
    };

    for (int panel = panels.first; panel < panels.end; panel++) {
      view.weights = matrix.panel(panel);
      for (int i = 0; i < num_tiles; i++) {
        // Several tiles each fetch their share of the next panel, so that memory is never idle.
        view.ahead = view.weights +
                     (num_tiles == 1 ? kPrefetchBytes : panel_bytes + panel_bytes * i / num_tiles);

        const int tile = tiles.first + i;
        const int height = in.rows_in(tile);
        Vec sums[kTileRows][2];
        with_height(height, [&](auto rows) {
          dense_tile<W, rows()>(in.tile(tile), view, sums);
        });
        for (int row = 0; in.integer && row < height; row++) {
          scale(sums[row], panel, in.scales()[tile * in.height + row]);
        }
        finish(out, tile * in.height, height, panel, sums);
      }
    }
  }

  // Does the work of `run`, for a matrix of E4M3 codes.
  void run_on_e4m3(Rows out, const TiledInput& in, Range tiles, Range panels) const {
    for (int panel = panels.first; panel < panels.end; panel++) {
      const BlockPanel view(matrix, panel);
      for (int tile = tiles.first; tile < tiles.end; tile++) {
        const int height = in.rows_in(tile);
        Vec sums[kTileRows][2];
        with_height(height, [&](auto rows) {
          e4m3_tile<rows()>(in.tile(tile), view, sums);
        });
        for (int row = 0; row < height; row++) {
          scale(sums[row], panel, kE4M3Shortfall);
        }
        finish(out, tile * in.height, height, panel, sums);
      }
    }
  }

  // Does the work of `run`, for a matrix of integer codes.
  void run_on_bytes(Rows out, const TiledInput& in, Range tiles, Range panels) const {
    const BytePlan plan = in.plan;
    const auto multiply = multiplier_for(matrix.blocks, plan);
    const int first_row = tiles.first * in.height;
    const int num_rows = std::min(in.num_rows, tiles.end * in.height) - first_row;
    Vec sums[kMostByteRows][2];
    for (int panel = panels.first; panel < panels.end; panel++) {
      const BlockPanel view(matrix, panel);
      std::fill_n(sums[0], 2 * num_rows * plan.num_passes, Vec{});
      multiply(view, plan, in.strip(0, first_row), in.strip(1, 0) - in.strip(0, 0),
               num_rows * plan.num_passes, sums);
      for (int row = 0; row < num_rows; row++) {
        if (plan.num_passes == 2) {
          sums[row][0] = sums[2 * row][0] + sums[2 * row + 1][0];
          sums[row][1] = sums[2 * row][1] + sums[2 * row + 1][1];
        }
        scale(sums[row], panel, 1);
      }
      finish(out, first_row, num_rows, panel, sums);
    }
  }

  // Multiplies a row's sums by its own scale and by those of a panel's channels.
  INLINE void scale(Vec (&sums)[2], int panel, float of_row) const {
    sums[0] *= load(matrix.scales + panel * kPanel) * of_row;
    sums[1] *= load(matrix.scales + panel * kPanel + kLanes) * of_row;
  }

  // Turns a panel's sums for `count` rows into their outputs.
  INLINE void finish(Rows out, int first_row, int count, int panel, Vec (*sums)[2]) const {
    if (loras) {
      loras->expand(first_row, count, panel, sums);
    }
    for (int row = 0; row < count; row++) {
      finish_row(out[first_row + row], panel, sums[row]);
    }
  }

  // Applies the bias and the gate to one row's sums for a panel, and writes them to that row.
  INLINE void finish_row(float* row, int panel, const Vec (&sums)[2]) const {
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
