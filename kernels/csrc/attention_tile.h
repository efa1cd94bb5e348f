// Attends a few queries to one piece of the keys.
//
// Keys are cut into pieces at fixed positions. A query's result for a piece is called its partials,
// and depends on nothing else in the batch.
#pragma once

#include "kv_cache.h"
#include "vector_math.h"

namespace ISA {

constexpr int kPiece = 256;  // keys

// Adds factors[row][i] * (left[i], right[i]) to each row's sums, for each i below `count` in order.
// `left` and `right` move on by `stride` each time, and the last two arguments say how far ahead of
// them to prefetch.
template <int Height, int FactorStride, class T>
INLINE void accumulate(Sums<T> (&sums)[Height][2], const float* factors, const T* left,
                       const T* right, int stride, int count, int64_t left_ahead,
                       int64_t right_ahead) {
  NO_UNROLL
  for (int i = 0; i < count; i++, left += stride, right += stride) {
    prefetch(left + left_ahead);
    prefetch(right + right_ahead);
    add_to_rows<FactorStride * sizeof(float)>(sums, factors + i, load_terms(left),
                                              load_terms(right));
  }
}

// This is a view of one query's partials: weighted sums of values, and then a line of statistics.
struct Partials {
  float* sums;
  int padded_dim;

  static int words(int padded_dim) {
    return padded_dim + kLineFloats;
  }

  float& max_score() const {
    return sums[padded_dim];
  }

  // It is 0 if the query sees no key of the piece.
  float& total_weight() const {
    return sums[padded_dim + 1];
  }

  // Returns those of a later query.
  Partials operator+(int rows) const {
    return {sums + int64_t(rows) * words(padded_dim), padded_dim};
  }

  // Takes in the partials of the next piece.
  INLINE void merge(Partials piece) const {
    if (piece.total_weight() == 0) {
      return;
    }
    const float max = std::max(max_score(), piece.max_score());
    const Vec own_factor = exp_negative(splat(max_score() - max));
    const Vec piece_factor = exp_negative(splat(piece.max_score() - max));
    max_score() = max;
    total_weight() = total_weight() * own_factor[0] + piece.total_weight() * piece_factor[0];
    for (int i = 0; i < padded_dim; i += kLanes) {
      store(sums + i, mul_add(load(piece.sums + i), piece_factor, load(sums + i) * own_factor));
    }
  }
};

// This is up to kTileRows queries of one KV head, in the order of their positions if they have a
// window. They are the rows of one small matmul.
struct QueryTile {
  static constexpr int kStride = kMaxHeadDim + kLineFloats;

  alignas(kCacheLine) float queries[kTileRows * kStride];  // as `RotateAndStore` left them
  int first_key[kTileRows];                                // that each may see
  int end_key[kTileRows];
  int height;
};

// Works out a tile's partials for one piece of a cache of type T.
template <class T, int Height>
class PieceAttention {
 public:
  PieceAttention(const KVCache& cache, const int32_t* table, int kv_head, const QueryTile& tile,
                 int piece)
      : cache_(cache),
        table_(table),
        head_(kv_head),
        tile_(tile),
        origin_(piece * kPiece),
        begin_(std::max(origin_, tile.first_key[0] / kTerms * kTerms)),
        end_(std::min(origin_ + kPiece, *std::max_element(tile.end_key, tile.end_key + Height))),
        from_((begin_ - origin_) / kSumLanes * kSumLanes),
        to_(round_up(end_ - origin_, kSumLanes)) {}

  NOINLINE void run(float softcap, Partials out) {
    if (begin_ >= end_) {
      for (int row = 0; row < Height; row++) {
        (out + row).total_weight() = 0;
      }
      return;
    }
    score_keys();
    for (int row = 0; row < Height; row++) {
      mask(row, softcap);
    }
    find_maxima(out);
    for (int row = 0; row < Height; row++) {
      softmax(row, out + row);
    }
    for (int i = 0; i < cache_.head_dim; i += 2 * kLanes) {
      sum_values(i, out);
    }
  }

 private:
  static constexpr bool kIsInteger = std::is_integral_v<T>;
  static constexpr int kTerms = kTermsPerLane<T>;
  static constexpr int kScoreStride = kPiece + kLineFloats;

  // A run is up to a vector of neighbouring keys, all within one block.
  struct KeyRun {
    const T* keys;
    const float* scales;
    int start;  // within the piece
  };

  INLINE void score_keys() {
    // The runs are scored two at a time while the next two are prefetched, so the last is repeated.
    constexpr int kRepeats = 3;
    const int block_size = cache_.block_size;
    KeyRun runs[kPiece + 1 + kRepeats];
    int num_runs = 0;
    for (int key = begin_, block = begin_ / block_size, offset = begin_ % block_size; key < end_;) {
      runs[num_runs++] = {
          .keys = cache_.keys<T>(table_[block], head_) + offset * kTerms,
          .scales = kIsInteger ? cache_.scales(table_[block], head_) + offset : nullptr,
          .start = key - origin_,
      };
      const int length = std::min(kLanes, block_size - offset);
      key += length;
      offset += length;
      if (offset == block_size) {
        block++;
        offset = 0;
      }
    }
    std::fill_n(runs + num_runs, kRepeats, runs[num_runs - 1]);

    for (const KeyRun* run = runs; run < runs + num_runs; run += 2) {
      if constexpr (kIsInteger) {
        prefetch(run[2].scales);
        prefetch(run[2].scales + block_size);
      }
      Sums<T> sums[Height][2] = {};
      accumulate<Height, QueryTile::kStride>(
          sums, tile_.queries, run[0].keys, run[1].keys, /*stride=*/block_size * kTerms,
          /*count=*/cache_.head_dim / kTerms, /*left_ahead=*/run[2].keys - run[0].keys,
          /*right_ahead=*/run[3].keys - run[1].keys);
      keep_scores(sums, 0, run[0]);
      keep_scores(sums, 1, run[1]);
    }
  }

  // A run's surplus lanes are overwritten by the next run, or masked.
  INLINE void keep_scores(const Sums<T> (&sums)[Height][2], int side, KeyRun run) {
    UNROLL
    for (int row = 0; row < Height; row++) {
      Vec scores = __builtin_convertvector(sums[row][side], Vec);
      if constexpr (kIsInteger) {
        scores *= load(run.scales) * tile_.queries[row * QueryTile::kStride + cache_.head_dim - 1];
      }
      store(scores_[row] + run.start, scores);
    }
    if constexpr (kIsInteger) {
      store(value_scales_ + run.start, load(run.scales + cache_.block_size));
    }
  }

  // Outside a row's own keys its weights will be exactly 0. A key always lands in the same lane,
  // and adding 0 changes nothing, so the row's sums do not depend on the rest of the tile.
  INLINE void mask(int row, float softcap) {
    float* own = scores_[row];
    for (int i = from_; softcap && i < to_; i += kLanes) {
      store(own + i, soft_cap(load(own + i), softcap));
    }
    std::fill(own + from_, own + std::clamp(tile_.first_key[row] - origin_, from_, to_),
              -kInfinity);
    std::fill(own + std::clamp(tile_.end_key[row] - origin_, from_, to_), own + to_, -kInfinity);
  }

  INLINE void find_maxima(Partials out) const {
    Vec maxima[Height];
    std::fill_n(maxima, Height, splat(kLowestFloat));
    for (int i = from_; i < to_; i += kLanes) {
      UNROLL
      for (int row = 0; row < Height; row++) {
        maxima[row] = larger(load(scores_[row] + i), maxima[row]);
      }
    }
    UNROLL
    for (int row = 0; row < Height; row++) {
      (out + row).max_score() = max_lanes(maxima[row]);
    }
  }

  // Turns a row's scores into weights of type T, in place. Integer ones include the values' scales.
  INLINE void softmax(int row, Partials out) {
    float* own = scores_[row];
    const Vec max = splat(out.max_score());
    WideSum totals;
    WideSum scaled_totals;
    Vec peaks{};
    for_each_part(from_, to_, [&](int i, int part) ALWAYS_INLINE {
      Vec weights = exp_negative(load(own + i) - max);
      totals.parts[part] += weights;
      if constexpr (kIsInteger) {
        weights =
            weights > 0 ? weights * load(value_scales_ + i) : Vec{};  // a stale one may be NaN
        scaled_totals.parts[part] += weights;
        peaks = larger(weights, peaks);
      }
      store(own + i, weights);
    });
    out.total_weight() = totals.total();

    if constexpr (kIsInteger) {
      const float for_peak = std::max(max_lanes(peaks) / kMostInt16, kLeastScale);
      weight_scales_[row] = std::max(scaled_totals.total() / kMostWeightSum, for_peak);
      const float inverse = 1 / weight_scales_[row];
      for (int i = from_; i < to_; i += kLanes) {
        store(reinterpret_cast<int16_t*>(own) + i, load(own + i) * inverse);
      }
    }
  }

  // Sums two vectors of the values' columns by the weights.
  INLINE void sum_values(int column, Partials out) const {
    const int block_size = cache_.block_size;
    const int dim = cache_.head_dim;
    Sums<T> sums[Height][2] = {};
    for (int key = begin_, block = begin_ / block_size, offset = begin_ % block_size; key < end_;) {
      const int length = std::min(block_size - offset, end_ - key);
      const T* page = cache_.values<T>(table_[block], head_);
      const T* values = page + offset * dim + column * kTerms;
      const int64_t ahead =
          key + length < end_ ? cache_.values<T>(table_[block + 1], head_) - page : 0;
      accumulate<Height, kScoreStride>(sums, scores_[0] + (key - origin_) / kTerms, values,
                                       values + kLanes * kTerms, /*stride=*/dim * kTerms,
                                       /*count=*/ceil_div(length, kTerms), ahead, ahead);
      key += length;
      block++;
      offset = 0;
    }
    UNROLL
    for (int row = 0; row < Height; row++) {
      const float scale = kIsInteger ? weight_scales_[row] : 1;
      store((out + row).sums + column, __builtin_convertvector(sums[row][0], Vec) * scale);
      store((out + row).sums + column + kLanes, __builtin_convertvector(sums[row][1], Vec) * scale);
    }
  }

  const KVCache cache_;
  const int32_t* const table_;
  const int head_;
  const QueryTile& tile_;
  const int origin_;  // the position of the piece's first key
  const int begin_;   // the positions that some row sees
  const int end_;
  const int from_;  // the same within the piece, widened to whole sums
  const int to_;
  alignas(kCacheLine) float scores_[Height][kScoreStride];
  alignas(kCacheLine) float value_scales_[kScoreStride];
  float weight_scales_[Height];
};

}  // namespace ISA
