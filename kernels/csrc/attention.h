// Causal attention over the paged cache, for prefill and decode alike.
// Keys are cut into pieces at fixed positions. A query's softmax over one piece depends on nothing
// else in the batch, and pieces are merged in order, so the result is the same however work is split.
#pragma once

#include "kv_cache.h"

namespace ISA {

constexpr int kPiece = 256;

// Up to kTileRows queries of one sequence and KV head. The sequence's queries are numbered
// token * group + head, so the query heads of one KV head are rows of one small matmul.
struct QueryTile {
  int seq, kv_head, first, count;
};

// acc[row] += weights[row][i] * (left[i], right[i]) for `count` steps, in order. A step is one lane's terms.
template <int Height, int Stride, class T>
INLINE void accumulate(Vec (&acc)[Height][2], const float* weights, const T* left, const T* right, int step, int count,
                       int64_t ahead_left, int64_t ahead_right) {
  _Pragma("GCC unroll 1") for (int i = 0; i < count; i++, left += step, right += step) {
    __builtin_prefetch(left + ahead_left, 0, 2);
    __builtin_prefetch(right + ahead_right, 0, 2);
    const Vec a = load_terms(left), b = load_terms(right);
    UNROLL for (int row = 0; row < Height; row++) {
      const Vec weight = splat(weights[row * Stride + i]);
      acc[row][0] = add_products<T>(a, weight, acc[row][0]);
      acc[row][1] = add_products<T>(b, weight, acc[row][1]);
    }
  }
}

struct Attend : Op {
  static constexpr int kScoreStride = kPiece + kLineFloats, kQueryStride = kMaxHeadDim + kLineFloats;

  struct Task {
    QueryTile tile;
    int first_piece, end_piece;
  };

  struct Queries {
    alignas(kCacheLine) float scaled[kTileRows * kQueryStride];  // each row holds Factor<T>
    int first_key[kTileRows], end_key[kTileRows];
  };

  Rows out, qkv;
  KVCache cache;
  int window;  // 0 for none
  Scratch& scratch;
  int group, padded_dim;
  std::vector<Task> whole, split;  // a task for each tile; if those are too few, one for each of their pieces

  Attend(Rows out, Rows qkv, KVCache cache, int window, Scratch& scratch)
      : out(out), qkv(qkv), cache(cache), window(window), scratch(scratch),
        group(out.width / cache.head_dim / cache.kv_heads), padded_dim(round_up(cache.head_dim, 2 * kLanes)) {}

  int token(const QueryTile& tile, int row) const { return step->query_starts[tile.seq] + (tile.first + row) / group; }
  int column(const QueryTile& tile, int row) const { return (tile.kv_head * group + (tile.first + row) % group) * cache.head_dim; }
  int end_key(const QueryTile& tile, int row) const { return step->positions[token(tile, row)] + 1; }
  int first_key(const QueryTile& tile, int row) const { return window ? std::max(0, end_key(tile, row) - window) : 0; }

  // A tile's partials: for each row, padded_dim sums and then a line with the maximum and the total.
  int partial_stride() const { return padded_dim + kLineFloats; }
  float* stored_partials(int task) const { return scratch.as<float>() + int64_t(task) * kTileRows * partial_stride(); }

  void plan() override {
    whole.clear(), split.clear();
    size_t pieces = 0;
    for (int seq = 0; seq < step->num_seqs; seq++) {
      const int queries = (step->query_starts[seq + 1] - step->query_starts[seq]) * group;
      for (int head = 0; head < cache.kv_heads; head++) {
        for (int first = 0; first < queries; first += kTileRows) {
          const QueryTile tile{seq, head, first, std::min(kTileRows, queries - first)};
          whole.push_back({tile, first_key(tile, 0) / kPiece, ceil_div(end_key(tile, tile.count - 1), kPiece)});
          pieces += whole.back().end_piece - whole.back().first_piece;
        }
      }
    }
    if (step->threads > 1 && int(whole.size()) < 8 * step->threads && pieces > whole.size()) {
      for (const Task& task : whole) {
        for (int piece = task.first_piece; piece < task.end_piece; piece++) split.push_back({task.tile, piece, piece + 1});
      }
      scratch.reserve(pieces * kTileRows * partial_stride() * sizeof(float));
    }
    tasks = split.empty() ? whole.size() : split.size();
  }

  void run(int index, int) override {
    cache.with_type([&](auto element) { run_as<decltype(element)>(index); });
  }

  template <class T>
  void run_as(int index) {
    const Task& task = split.empty() ? whole[index] : split[index];
    const QueryTile& tile = task.tile;
    Queries queries;
    alignas(kCacheLine) float partials[kTileRows * kQueryStride];
    const float scale = 1 / std::sqrt(float(cache.head_dim));
    for (int row = 0; row < tile.count; row++) {
      const float* query = qkv[token(tile, row)] + column(tile, row);
      auto* scaled = reinterpret_cast<Factor<T>*>(queries.scaled + row * kQueryStride);
      for (int i = 0; i < cache.head_dim; i += kLanes) store(scaled + i, load_first(query + i, cache.head_dim - i) * scale);
      queries.first_key[row] = first_key(tile, row), queries.end_key[row] = end_key(tile, row);
    }
    const auto attend = [&](int piece, float* to) {
      with_rows(tile.count, [&](auto rows) { attend_piece<T, rows()>(tile, piece, queries, to); });
      return to;
    };
    if (split.empty()) merge(task, [&](int piece) { return attend(piece, partials); });
    else attend(task.first_piece, stored_partials(index));
  }

  // Folds a tile's pieces together, in order, and writes its output.
  template <class PartialsOf>
  void merge(const Task& task, PartialsOf partials_of) const {
    alignas(kCacheLine) float sums[kTileRows * kMaxHeadDim];
    float maxima[kTileRows], totals[kTileRows] = {};
    std::fill_n(sums, task.tile.count * padded_dim, 0.f);
    std::fill_n(maxima, kTileRows, -kInfinity);
    for (int piece = task.first_piece; piece < task.end_piece; piece++) {
      const float* partial = partials_of(piece);
      for (int row = 0; row < task.tile.count; row++, partial += partial_stride()) {
        const float max = partial[padded_dim], total = partial[padded_dim + 1];
        if (total == 0) continue;  // the piece is here for another row of the tile
        const float top = std::max(maxima[row], max);
        const Vec before = exp_negative(splat(maxima[row] - top)), now = exp_negative(splat(max - top));
        maxima[row] = top;
        totals[row] = totals[row] * before[0] + total * now[0];
        float* sum = sums + row * padded_dim;
        for (int i = 0; i < padded_dim; i += kLanes) store(sum + i, mul_add(load(partial + i), now, load(sum + i) * before));
      }
    }
    for (int row = 0; row < task.tile.count; row++) {
      float* to = out[token(task.tile, row)] + column(task.tile, row);
      const float inverse = 1 / totals[row];
      for (int i = 0; i < cache.head_dim; i += kLanes) {
        store_first(to + i, load(sums + row * padded_dim + i) * inverse, cache.head_dim - i);
      }
    }
  }

  template <class T, int Height>
  __attribute__((noinline)) void attend_piece(const QueryTile& tile, int piece, const Queries& queries, float* partials) const {
    constexpr int terms = kTermsPerLane<T>;
    const int origin = piece * kPiece, begin = std::max(origin, queries.first_key[0] / terms * terms);
    const int end = std::min(origin + kPiece, queries.end_key[Height - 1]);
    const int size = cache.block_size, dim = cache.head_dim;
    const int32_t* table = step->block_tables + int64_t(tile.seq) * step->table_width;
    alignas(kCacheLine) float scores[Height * kScoreStride];

    // Runs of up to a vector of keys, each within one block. A run's surplus lanes are overwritten by the next.
    struct Run { const T* keys; int at; } runs[kPiece + 4];
    int count = 0;
    for (int key = begin, block = begin / size, offset = begin % size; key < end;) {
      runs[count++] = {cache.keys<T>(table[block], tile.kv_head) + offset * terms, key - origin};
      const int length = std::min(kLanes, size - offset);
      key += length, offset += length;
      if (offset == size) block++, offset = 0;
    }
    std::fill_n(runs + count, 3, runs[count - 1]);
    for (const Run* run = runs; run < runs + count; run += 2) {
      Vec acc[Height][2] = {};
      accumulate<Height, kQueryStride>(acc, queries.scaled, run[0].keys, run[1].keys, size * terms, dim / terms,
                                       run[2].keys - run[0].keys, run[3].keys - run[1].keys);
      UNROLL for (int row = 0; row < Height; row++) {
        store(scores + row * kScoreStride + run[0].at, acc[row][0]);
        store(scores + row * kScoreStride + run[1].at, acc[row][1]);
      }
    }

    // Outside a row's own keys its weights are exactly 0. A key always lands in the same lane, and
    // adding 0 changes nothing, so the row's total does not depend on the rest of the tile.
    const int from = (begin - origin) / kLanes * kLanes, to = round_up(end - origin, kLanes);
    for (int row = 0; row < Height; row++) {
      float* own = scores + row * kScoreStride;
      std::fill(own + from, own + std::clamp(queries.first_key[row] - origin, from, to), -kInfinity);
      std::fill(own + std::clamp(queries.end_key[row] - origin, from, to), own + to, -kInfinity);
    }
    softmax<Factor<T>, Height>(scores, from, to, partials + padded_dim);

    for (int i = 0; i < dim; i += 2 * kLanes) {
      Vec acc[Height][2] = {};
      for (int key = begin, block = begin / size, offset = begin % size; key < end; block++, offset = 0) {
        const int length = std::min(size - offset, end - key);
        const T* page = cache.values<T>(table[block], tile.kv_head);
        const T* values = page + offset * dim + i * terms;
        const int64_t ahead = key + length < end ? cache.values<T>(table[block + 1], tile.kv_head) - page : 0;
        accumulate<Height, kScoreStride>(acc, scores + (key - origin) / terms, values, values + kLanes * terms,
                                         dim * terms, ceil_div(length, terms), ahead, ahead);
        key += length;
      }
      UNROLL for (int row = 0; row < Height; row++) {
        store(partials + row * partial_stride() + i, acc[row][0]);
        store(partials + row * partial_stride() + i + kLanes, acc[row][1]);
      }
    }
  }

  // Turns scores into weights of type F in place, and notes each row's maximum and total.
  template <class F, int Height>
  INLINE void softmax(float* scores, int from, int to, float* notes) const {
    Vec maxima[Height];
    UNROLL for (Vec& max : maxima) max = splat(std::numeric_limits<float>::lowest());
    for (int i = from; i < to; i += kLanes) {
      UNROLL for (int row = 0; row < Height; row++) maxima[row] = larger(load(scores + row * kScoreStride + i), maxima[row]);
    }
    UNROLL for (int row = 0; row < Height; row++) notes[row * partial_stride()] = max_lanes(maxima[row]);
    for (int row = 0; row < Height; row++, scores += kScoreStride, notes += partial_stride()) {
      const Vec max = splat(notes[0]);
      Vec totals{};
      for (int i = from; i < to; i += kLanes) {
        const Vec weights = exp_negative(load(scores + i) - max);
        store(reinterpret_cast<F*>(scores) + i, weights);
        totals += weights;
      }
      notes[1] = sum_lanes(totals);
    }
  }
};

// The second half of an Attend that was split over its keys; otherwise it has no tasks.
struct MergePieces : Op {
  const Attend& attend;
  std::vector<int> first_stored;
  explicit MergePieces(const Attend& attend) : attend(attend) {}

  void plan() override {
    tasks = attend.split.empty() ? 0 : attend.whole.size();
    first_stored.assign(1, 0);
    for (int i = 0; i < tasks; i++) {
      first_stored.push_back(first_stored[i] + attend.whole[i].end_piece - attend.whole[i].first_piece);
    }
  }

  void run(int index, int) override {
    const Attend::Task& task = attend.whole[index];
    attend.merge(task, [&](int piece) { return attend.stored_partials(first_stored[index] + piece - task.first_piece); });
  }
};

}  // namespace ISA
