// Causal attention over the paged cache, for prefill and decode alike.
// Keys are cut into pieces at fixed positions. A query's softmax over one piece depends on nothing
// else in the batch, and pieces merge in order, so the result is the same however work is split.
#pragma once

#include "kv_cache.h"
#include "op.h"
#include "rotary.h"
#include "scratch.h"
#include "vector_math.h"

namespace ISA {

constexpr int kPiece = 256;  // keys

// A query tile is up to kTileRows queries of one sequence and KV head. The sequence's queries are
// numbered token * group_size + head, so the query heads of a KV head are rows of one small matmul.
struct QueryTile {
  int seq;
  int kv_head;
  int first_query;
  int height;
};

// Adds factors[row][i] * (left[i], right[i]) to each row's sums, for each i below `count` in order.
// `left` and `right` move on by `stride` each time, and the last two arguments say how far ahead of
// them to prefetch.
template <int Height, int FactorStride, class T>
INLINE void accumulate(Vec (&sums)[Height][2], const float* factors, const T* left, const T* right,
                       int stride, int count, int64_t left_ahead, int64_t right_ahead) {
  NO_UNROLL
  for (int i = 0; i < count; i++) {
    prefetch(left + left_ahead);
    prefetch(right + right_ahead);
    const Vec left_terms = load_terms(left);
    const Vec right_terms = load_terms(right);
    UNROLL
    for (int row = 0; row < Height; row++) {
      const Vec factor = splat(factors[row * FactorStride + i]);
      sums[row][0] = add_products<T>(left_terms, factor, sums[row][0]);
      sums[row][1] = add_products<T>(right_terms, factor, sums[row][1]);
    }
    left += stride;
    right += stride;
  }
}

// This says which keys a query sees and how it weighs them. Each 0 stands for the None of
// microengine_kernels/settings.py.
struct Scoring {
  int window = 0;
  float scale = 0;
  float softcap = 0;
  const float* sinks = nullptr;
  QueryScaling query_scaling = {};
};

// Attends each query to the keys of its sequence, which are in the cache already.
//
// The result of one tile over one piece is called its partials. For each row they hold `padded_dim`
// weighted sums of values, and then a cache line of softmax statistics.
struct Attend : Op {
  static constexpr int kScoreStride = kPiece + kLineFloats;
  static constexpr int kQueryStride = kMaxHeadDim + kLineFloats;
  static constexpr int kEnoughTasksPerThread = 8;

  // These are the places of a row's statistics in their line.
  static constexpr int kMaxScore = 0;
  static constexpr int kTotalWeight = 1;

  // A task attends one tile to a range of pieces.
  struct Task {
    QueryTile tile;
    int first_piece;
    int end_piece;

    // Returns the length of the range.
    int num_pieces() const {
      return end_piece - first_piece;
    }
  };

  // This holds a tile's queries, ready to multiply, and the range of keys that each may see.
  struct Queries {
    alignas(kCacheLine) float scaled[kTileRows * kQueryStride];  // each row holds Factor<T>
    int first_key[kTileRows];
    int end_key[kTileRows];
  };

  // A run is up to a vector of neighbouring keys, all within one block.
  template <class T>
  struct KeyRun {
    const T* keys;
    int start;  // within the piece
  };

  Rows out;
  Rows qkv;
  KVCache cache;
  Scoring scoring;
  Scratch& scratch;
  int group_size;  // query heads for each KV head
  int padded_dim;
  std::vector<Task> tile_tasks;   // one for each tile
  std::vector<Task> piece_tasks;  // if those are too few, one for each of their pieces

  Attend(Rows out, Rows qkv, KVCache cache, Scoring scoring, Scratch& scratch)
      : out(out),
        qkv(qkv),
        cache(cache),
        scoring(scoring),
        scratch(scratch),
        group_size(out.width / cache.head_dim / cache.kv_heads),
        padded_dim(round_up(cache.head_dim, 2 * kLanes)) {}

  // Tells whether this step runs `piece_tasks`, and leaves the merging to MergePieces.
  bool is_split() const {
    return !piece_tasks.empty();
  }

  // Returns where one of `piece_tasks` leaves its partials.
  float* stored_partials(int task) const {
    return scratch.floats() + int64_t(task) * kTileRows * partial_stride();
  }

  void plan() override {
    tile_tasks.clear();
    piece_tasks.clear();
    size_t num_pieces = 0;
    for (int seq = 0; seq < step->num_seqs; seq++) {
      const int num_tokens = step->query_start_loc[seq + 1] - step->query_start_loc[seq];
      const int num_queries = num_tokens * group_size;
      for (int head = 0; head < cache.kv_heads; head++) {
        for (int first = 0; first < num_queries; first += kTileRows) {
          const QueryTile tile{
              .seq = seq,
              .kv_head = head,
              .first_query = first,
              .height = std::min(kTileRows, num_queries - first),
          };
          const Task task{
              .tile = tile,
              .first_piece = first_key(tile, 0) / kPiece,
              .end_piece = ceil_div(end_key(tile, tile.height - 1), kPiece),
          };
          tile_tasks.push_back(task);
          num_pieces += task.num_pieces();
        }
      }
    }

    const bool too_few_tiles = int(tile_tasks.size()) < kEnoughTasksPerThread * step->num_threads;
    if (step->num_threads > 1 && too_few_tiles && num_pieces > tile_tasks.size()) {
      for (const Task& task : tile_tasks) {
        for (int piece = task.first_piece; piece < task.end_piece; piece++) {
          piece_tasks.push_back({.tile = task.tile, .first_piece = piece, .end_piece = piece + 1});
        }
      }
      scratch.reserve(num_pieces * kTileRows * partial_stride() * sizeof(float));
    }
    num_tasks = is_split() ? piece_tasks.size() : tile_tasks.size();
  }

  void run(int index, int /*thread*/) override {
    cache.with_type([&](auto element) {
      run_as<decltype(element)>(index);
    });
  }

  // Folds a tile's pieces together, in order, and writes its output. `partials_of(piece)` computes
  // or finds the partials of each.
  template <class PartialsOf>
  void merge(const Task& task, PartialsOf partials_of) const {
    alignas(kCacheLine) float sums[kTileRows * kMaxHeadDim];
    float maxima[kTileRows];
    float totals[kTileRows] = {};
    std::fill_n(sums, task.tile.height * padded_dim, 0.f);
    std::fill_n(maxima, kTileRows, -kInfinity);
    if (scoring.sinks) {
      for (int row = 0; row < task.tile.height; row++) {
        maxima[row] = scoring.sinks[column(task.tile, row) / cache.head_dim];
        totals[row] = 1;
      }
    }

    for (int piece = task.first_piece; piece < task.end_piece; piece++) {
      const float* partial = partials_of(piece);
      for (int row = 0; row < task.tile.height; row++, partial += partial_stride()) {
        const float piece_max = partial[padded_dim + kMaxScore];
        const float piece_total = partial[padded_dim + kTotalWeight];
        if (piece_total == 0) {
          continue;  // the piece is here for another row of the tile
        }

        const float max = std::max(maxima[row], piece_max);
        const Vec earlier_scale = exp_negative(splat(maxima[row] - max));
        const Vec piece_scale = exp_negative(splat(piece_max - max));
        maxima[row] = max;
        totals[row] = totals[row] * earlier_scale[0] + piece_total * piece_scale[0];
        float* sum = sums + row * padded_dim;
        for (int i = 0; i < padded_dim; i += kLanes) {
          store(sum + i, mul_add(load(partial + i), piece_scale, load(sum + i) * earlier_scale));
        }
      }
    }

    for (int row = 0; row < task.tile.height; row++) {
      float* to = out[token(task.tile, row)] + column(task.tile, row);
      const float inverse = 1 / totals[row];
      for (int i = 0; i < cache.head_dim; i += kLanes) {
        store_first(to + i, load(sums + row * padded_dim + i) * inverse, cache.head_dim - i);
      }
    }
  }

 private:
  // Returns the index in the step of the token that a row of a tile belongs to.
  int token(const QueryTile& tile, int row) const {
    return step->query_start_loc[tile.seq] + (tile.first_query + row) / group_size;
  }

  // Returns where a row's head starts, among its token's queries or outputs.
  int column(const QueryTile& tile, int row) const {
    const int head = tile.kv_head * group_size + (tile.first_query + row) % group_size;
    return head * cache.head_dim;
  }

  // Returns the position after the last key that a row may see.
  int end_key(const QueryTile& tile, int row) const {
    return step->positions[token(tile, row)] + 1;
  }

  // Returns the position of the first key that a row may see.
  int first_key(const QueryTile& tile, int row) const {
    return scoring.window ? std::max(0, end_key(tile, row) - scoring.window) : 0;
  }

  // Returns the distance between two rows of partials.
  int partial_stride() const {
    return padded_dim + kLineFloats;
  }

  // Runs one task on a cache of type T.
  template <class T>
  void run_as(int index) {
    const Task& task = is_split() ? piece_tasks[index] : tile_tasks[index];
    const QueryTile& tile = task.tile;

    Queries queries;
    const float scale = scoring.scale ? scoring.scale : 1 / std::sqrt(float(cache.head_dim));
    for (int row = 0; row < tile.height; row++) {
      const float* query = qkv[token(tile, row)] + column(tile, row);
      auto* scaled = reinterpret_cast<Factor<T>*>(queries.scaled + row * kQueryStride);
      for (int i = 0; i < cache.head_dim; i += kLanes) {
        store(scaled + i, load_first(query + i, cache.head_dim - i) * scale);
      }
      queries.first_key[row] = first_key(tile, row);
      queries.end_key[row] = end_key(tile, row);
    }

    if (is_split()) {
      attend_piece<T>(tile, task.first_piece, queries, stored_partials(index));
      return;
    }
    alignas(kCacheLine) float partials[kTileRows * kQueryStride];
    merge(task, [&](int piece) {
      attend_piece<T>(tile, piece, queries, partials);
      return partials;
    });
  }

  // Writes the partials of one tile over one piece.
  template <class T>
  void attend_piece(const QueryTile& tile, int piece, const Queries& queries,
                    float* partials) const {
    with_height(tile.height, [&](auto rows) {
      attend_rows<T, rows()>(tile, piece, queries, partials);
    });
  }

  // Does the work of `attend_piece`, for a tile whose height is known at compile time.
  template <class T, int Height>
  NOINLINE void attend_rows(const QueryTile& tile, int piece, const Queries& queries,
                            float* partials) const {
    constexpr int kTerms = kTermsPerLane<T>;
    const int origin = piece * kPiece;
    const int begin = std::max(origin, queries.first_key[0] / kTerms * kTerms);
    const int end = std::min(origin + kPiece, queries.end_key[Height - 1]);
    const int block_size = cache.block_size;
    const int dim = cache.head_dim;
    const int32_t* table = step->pages_for(scoring.window).table(tile.seq);
    alignas(kCacheLine) float scores[Height * kScoreStride];

    // Cut the keys into runs. They are scored two at a time while the next two are prefetched, so
    // the last is repeated.
    constexpr int kRepeats = 3;
    KeyRun<T> runs[kPiece + 1 + kRepeats];
    int num_runs = 0;
    int block = begin / block_size;
    int offset = begin % block_size;
    for (int key = begin; key < end;) {
      runs[num_runs++] = {
          .keys = cache.keys<T>(table[block], tile.kv_head) + offset * kTerms,
          .start = key - origin,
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

    // Score the keys. A run's surplus lanes are overwritten by the next.
    for (const KeyRun<T>* run = runs; run < runs + num_runs; run += 2) {
      Vec sums[Height][2] = {};
      accumulate<Height, kQueryStride>(sums, queries.scaled, run[0].keys, run[1].keys,
                                       /*stride=*/block_size * kTerms, /*count=*/dim / kTerms,
                                       /*left_ahead=*/run[2].keys - run[0].keys,
                                       /*right_ahead=*/run[3].keys - run[1].keys);
      UNROLL
      for (int row = 0; row < Height; row++) {
        store(scores + row * kScoreStride + run[0].start, sums[row][0]);
        store(scores + row * kScoreStride + run[1].start, sums[row][1]);
      }
    }

    // Outside a row's own keys its weights are exactly 0. A key always lands in the same lane, and
    // adding 0 changes nothing, so the row's total does not depend on the rest of the tile.
    const int from = (begin - origin) / kLanes * kLanes;
    const int to = round_up(end - origin, kLanes);
    for (int row = 0; row < Height; row++) {
      float* own = scores + row * kScoreStride;
      if (scoring.softcap) {
        for (int i = from; i < to; i += kLanes) {
          store(own + i, soft_cap(load(own + i), scoring.softcap));
        }
      }
      std::fill(own + from, own + std::clamp(queries.first_key[row] - origin, from, to),
                -kInfinity);
      std::fill(own + std::clamp(queries.end_key[row] - origin, from, to), own + to, -kInfinity);
    }
    softmax<Factor<T>, Height>(scores, from, to, partials + padded_dim);

    // Sum the values by those weights, two vectors of the head at a time.
    for (int i = 0; i < dim; i += 2 * kLanes) {
      Vec sums[Height][2] = {};
      block = begin / block_size;
      offset = begin % block_size;
      for (int key = begin; key < end;) {
        const int length = std::min(block_size - offset, end - key);
        const T* page = cache.values<T>(table[block], tile.kv_head);
        const T* values = page + offset * dim + i * kTerms;
        int64_t ahead = 0;
        if (key + length < end) {
          ahead = cache.values<T>(table[block + 1], tile.kv_head) - page;
        }
        const float* weights = scores + (key - origin) / kTerms;
        accumulate<Height, kScoreStride>(sums, weights, values, values + kLanes * kTerms,
                                         /*stride=*/dim * kTerms,
                                         /*count=*/ceil_div(length, kTerms), ahead, ahead);
        key += length;
        block++;
        offset = 0;
      }
      UNROLL
      for (int row = 0; row < Height; row++) {
        store(partials + row * partial_stride() + i, sums[row][0]);
        store(partials + row * partial_stride() + i + kLanes, sums[row][1]);
      }
    }
  }

  // Turns the scores in [from, to) into weights of type F in place, and writes each row's
  // statistics.
  template <class F, int Height>
  INLINE void softmax(float* scores, int from, int to, float* statistics) const {
    Vec maxima[Height];
    UNROLL
    for (Vec& max : maxima) {
      max = splat(kLowestFloat);
    }
    for (int i = from; i < to; i += kLanes) {
      UNROLL
      for (int row = 0; row < Height; row++) {
        maxima[row] = larger(load(scores + row * kScoreStride + i), maxima[row]);
      }
    }
    UNROLL
    for (int row = 0; row < Height; row++) {
      statistics[row * partial_stride() + kMaxScore] = max_lanes(maxima[row]);
    }

    for (int row = 0; row < Height; row++) {
      const Vec max = splat(statistics[kMaxScore]);
      Vec totals{};
      for (int i = from; i < to; i += kLanes) {
        const Vec weights = exp_negative(load(scores + i) - max);
        store(reinterpret_cast<F*>(scores) + i, weights);
        totals += weights;
      }
      statistics[kTotalWeight] = sum_lanes(totals);
      scores += kScoreStride;
      statistics += partial_stride();
    }
  }
};

// Merges the pieces of an Attend that was split over its keys. Otherwise it has no tasks.
struct MergePieces : Op {
  const Attend& attend;
  std::vector<int> first_piece_task;  // for each tile

  explicit MergePieces(const Attend& attend) : attend(attend) {}

  void plan() override {
    num_tasks = attend.is_split() ? attend.tile_tasks.size() : 0;
    first_piece_task.assign(1, 0);
    for (int i = 0; i < num_tasks; i++) {
      first_piece_task.push_back(first_piece_task[i] + attend.tile_tasks[i].num_pieces());
    }
  }

  void run(int index, int /*thread*/) override {
    const Attend::Task& task = attend.tile_tasks[index];
    attend.merge(task, [&](int piece) {
      return attend.stored_partials(first_piece_task[index] + piece - task.first_piece);
    });
  }
};

}  // namespace ISA
