// Converts weights, as a file or a tensor has them, to the packed layout.
#pragma once

#include <array>

#include "block_panel.h"
#include "thread_pool.h"

namespace ISA {

// This says how a row's codes are packed, if they are not a byte each. `PackedCodes` in
// microengine_kernels/bit_fields.py describes the fields.
class Packing {
 public:
  using Plane = std::array<int, 3>;  // its start, run and width

  Packing() = default;

  Packing(int block_weights, int block_bytes, const std::vector<Plane>& planes, int flipped)
      : block_weights_(block_weights), block_bytes_(block_bytes), flipped_(flipped) {
    int place = 0;
    for (const auto [start, run, width] : planes) {
      const int run_weights = run * 8 / width;
      for (int i = 0; i < block_weights; i += kAtOnce) {
        fields_.push_back({
            .from = start + i / run_weights * run + i % run,
            .to = i,
            .shift = i % run_weights / run * width,
            .mask = ((1u << width) - 1) * kEveryByte,
            .place = place,
        });
      }
      place += width;
    }
  }

  // Returns the size of a row that has this many weights.
  int64_t row_bytes(int inputs, DType dtype) const {
    return fields_.empty() ? inputs * element_bytes(dtype) : inputs / block_weights_ * block_bytes_;
  }

  // Writes a byte for each of a row's codes.
  void unpack(const uint8_t* row, int inputs, uint8_t* codes) const {
    typedef uint32_t Words __attribute__((vector_size(kAtOnce)));
    if (fields_.empty()) {
      std::copy_n(row, inputs, codes);
      return;
    }
    std::fill_n(codes, inputs, flipped_);
    for (int first = 0; first < inputs; first += block_weights_, row += block_bytes_) {
      for (const Field field : fields_) {
        uint8_t* to = codes + first + field.to;
        const Words bits = read<Words>(row + field.from) >> field.shift & field.mask;
        const Words joined = read<Words>(to) ^ bits << field.place;
        std::memcpy(to, &joined, sizeof joined);
      }
    }
  }

 private:
  static constexpr int kAtOnce = 16;  // codes

  // This is one plane's bits of that many codes of a block.
  struct Field {
    int from;
    int to;
    int shift;
    uint32_t mask;
    int place;  // within a code
  };

  int block_weights_ = 0;
  int block_bytes_ = 0;
  int flipped_ = 0;
  std::vector<Field> fields_;
};

// Packs `count` rows, as a matrix's channels from `first_channel` on.
struct FillMatrix : Phase {
  static constexpr int kRowsPerTask = 64;

  const Matrix& matrix;
  int first_channel;
  const uint8_t* rows;
  int count;
  Packing packing;

  FillMatrix(const Matrix& matrix, int first_channel, const uint8_t* rows, int count,
             Packing packing = {})
      : matrix(matrix), first_channel(first_channel), rows(rows), count(count), packing(packing) {
    num_tasks = ceil_div(count, kRowsPerTask);
  }

  void run(int task, int /*thread*/) override {
    std::vector<uint8_t> codes(matrix.has_blocks() ? matrix.depth() : 0);
    for (int row = task * kRowsPerTask; row < std::min(count, (task + 1) * kRowsPerTask); row++) {
      const uint8_t* source = rows + row * packing.row_bytes(matrix.inputs, matrix.dtype);
      if (matrix.has_blocks()) {
        const int column = matrix.column(first_channel + row);
        packing.unpack(source, matrix.inputs, codes.data());
        BlockPanel(matrix, column / kPanel).fill(column % kPanel, codes.data());
      } else {
        matrix.fill(first_channel + row, source);
      }
    }
  }
};

}  // namespace ISA
