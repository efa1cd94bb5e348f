// Multiplies tiled rows by a matrix, with adapters, the bias, the gate and the residual fused in.
// Each output is one accumulator that walks the inputs in order, whatever the tiling.
#pragma once

#include "byte_tile.h"
#include "lora.h"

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
  const LoraTerms* loras = nullptr;  // what adapters add to the products, if the layer has any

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
    if (matrix.has_blocks()) {
      const BlockPanel view(matrix, panel);
      for (int unit = 0; unit < kUnitsAhead; unit++) {
        view.prefetch_unit<8 * sizeof(Bits)>(unit);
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

  // Multiplies some tiles by some panels. `kept` is the thread's own room of `kept_words`.
  NOINLINE void run(Rows out, const TiledInput& in, Range tiles, Range panels, float* kept) const {
    if constexpr (kHasByteProducts) {
      if (matrix.has_blocks() && matrix.blocks.takes_bytes()) {
        run_on_bytes(out, in, tiles, panels);
        return;
      }
    }
    if (matrix.has_blocks()) {
      run_on_blocks(out, in, tiles, panels, reinterpret_cast<Ints*>(kept));
      return;
    }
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
        finish(out, tile * in.height, height, panel, sums);
      }
    }
  }

  // Does the work of `run`, for a matrix with blocks.
  void run_on_blocks(Rows out, const TiledInput& in, Range tiles, Range panels, Ints* kept) const {
    const Codes codes = matrix.blocks.codes;
    const bool is_direct = in.num_rows <= kMostDirectRows;
    for (int panel = panels.first; panel < panels.end; panel++) {
      const BlockPanel view(matrix, panel);
      if (in.integer && !is_direct) {
        with_integer_codes(codes, [&](auto kind) {
          widen_panel<kind()>(view, kept);
        });
      }

      for (int tile = tiles.first; tile < tiles.end; tile++) {
        const BlockRows rows(in, tile);
        const int height = in.rows_in(tile);
        Vec sums[kTileRows][2];
        with_height(height, [&](auto count) {
          start_with_minimums<count()>(rows, view, sums);
          if (!in.integer) {
            e4m3_tile<count()>(rows, view, sums);
          } else if (!is_direct) {
            widened_tile<count()>(rows, view, kept, /*fetches=*/tile == tiles.first, sums);
          } else if constexpr (count() <= kMostDirectRows) {
            with_integer_codes(codes, [&](auto kind) {
              direct_tile<kind(), decltype(count)::value>(rows, view, sums);
            });
          }
        });

        const float* scales = matrix.scales + panel * kPanel;
        for (int row = 0; row < height; row++) {
          const int index = tile * in.height + row;
          const float unit = in.integer ? in.units()[index] : kE4M3Shortfall;
          sums[row][0] *= load(scales) * unit;
          sums[row][1] *= load(scales + kLanes) * unit;
        }
        finish(out, tile * in.height, height, panel, sums);
      }
    }
  }

  // Does the work of `run`, for a matrix with blocks that takes its inputs as bytes.
  void run_on_bytes(Rows out, const TiledInput& in, Range tiles, Range panels) const {
    const auto multiply = byte_tiles_for(matrix.blocks, in.num_rows);
    const int num_parts = ceil_div(tiles.size(), kMostByteTiles);
    for (int panel = panels.first; panel < panels.end; panel++) {
      const BlockPanel view(matrix, panel);
      const float* scales = matrix.scales + panel * kPanel;
      for (int index = 0; index < num_parts; index++) {
        const Range part = Range::part(tiles.size(), index, num_parts);
        const int first = tiles.first + part.first;
        const int end = tiles.first + part.end;
        const int num_rows = std::min(in.num_rows, end * in.height) - first * in.height;
        Vec sums[kMostByteTiles * kTileRows][2];
        multiply(in, first, end, view, sums);
        for (int row = 0; row < num_rows; row++) {
          sums[row][0] *= load(scales);
          sums[row][1] *= load(scales + kLanes);
        }
        finish(out, first * in.height, num_rows, panel, sums);
      }
    }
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
