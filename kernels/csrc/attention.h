// Causal attention over the paged cache, for prefill and decode alike.
//
// A query's partials are merged in the order of their pieces, so its result is the same however the
// work is split. The step's queries of one KV head are numbered token * group_size + head.
#pragma once

#include "attention_tile.h"
#include "rotary.h"
#include "scratch.h"

namespace ISA {

// This is what the two ops of attention have in common.
struct Attention {
  Rows out;
  Rows qkv;
  KVCache cache;
  Scoring scoring;
  int group_size = out.width / cache.head_dim / cache.kv_heads;  // query heads for each KV head
  int padded_dim = round_up(cache.head_dim, 2 * kLanes);

  // Returns where a query's head starts, among its token's queries or outputs.
  int column(int kv_head, int query) const {
    return (kv_head * group_size + query % group_size) * cache.head_dim;
  }

  // Returns the position after the last key that a query may see.
  int end_key(const Step& step, int query) const {
    return step.positions[query / group_size] + 1;
  }

  // Returns the position of the first key that a query may see.
  int first_key(const Step& step, int query) const {
    return scoring.window ? std::max(0, end_key(step, query) - scoring.window) : 0;
  }

  // Fills a tile with as many of the queries from `first` up to `end` as it holds.
  void gather(const Step& step, int kv_head, int first, int end, QueryTile& tile) const {
    tile.height = std::min(kTileRows, end - first);
    for (int row = 0, query = first; row < tile.height; row++, query++) {
      const float* given = qkv[query / group_size] + column(kv_head, query);
      std::memcpy(tile.queries + row * QueryTile::kStride, given, cache.head_dim * sizeof(float));
      tile.first_key[row] = first_key(step, query);
      tile.end_key[row] = end_key(step, query);
    }
  }

  // Writes a tile's partials for one piece of a sequence's keys.
  void attend(const Step& step, int seq, int kv_head, const QueryTile& tile, int piece,
              Partials partials) const {
    const int32_t* table = step.pages_for(scoring.window).table(seq);
    cache.with_type([&](auto element) {
      with_height(tile.height, [&](auto height) {
        PieceAttention<decltype(element), height()>(cache, table, kv_head, tile, piece)
            .run(scoring.softcap, partials);
      });
    });
  }
};

// Works out some partials ahead, with a task for each piece and KV head. It takes the pieces that
// neighbouring sequences share, so that those are read once, and all pieces when there are too few
// queries to keep the threads busy.
struct AttendByPiece : Op {
  static constexpr int kEnoughTasksPerThread = 8;
  static constexpr int kMostSharingTokens = 32;  // of a sequence; more fill tiles by themselves
  static constexpr int64_t kMostSharedBytes = 32 << 20;

  // This is some neighbouring sequences, and the pieces that are worked out ahead for them.
  struct Group {
    int first_seq;
    int first_query;
    int end_query;
    int first_piece;
    int end_piece;
    int64_t start;  // among all the stored partials
  };

  struct Task {
    int group;
    int piece;
  };

  Attention layer;
  Scratch& scratch;
  std::vector<Group> groups;
  std::vector<int> group_of;  // for each sequence, or -1
  std::vector<Task> tasks;    // for each KV head
  int64_t num_stored = 0;

  AttendByPiece(Attention layer, Scratch& scratch) : layer(layer), scratch(scratch) {}

  // Returns a query's partials, which have been worked out.
  Partials stored(const Group& group, int piece, int kv_head, int query) const {
    const int64_t plane = int64_t(piece - group.first_piece) * layer.cache.kv_heads + kv_head;
    const int64_t index =
        group.start + plane * (group.end_query - group.first_query) + query - group.first_query;
    return {scratch.floats() + index * Partials::words(layer.padded_dim), layer.padded_dim};
  }

  void plan() override {
    groups.clear();
    tasks.clear();
    group_of.assign(step->num_seqs, -1);
    num_stored = 0;
    const int num_tiles = step->num_seqs - 1 + ceil_div(first_query(step->num_seqs), kTileRows);
    const bool has_few_tiles =
        step->num_threads > 1 &&
        num_tiles * layer.cache.kv_heads < kEnoughTasksPerThread * step->num_threads;

    for (int seq = 0, end_seq; seq < step->num_seqs; seq = end_seq) {
      const int num_shared = find_sharers(seq, end_seq);
      if (end_seq > seq + 1) {
        add_group(seq, end_seq, 0, num_shared);
      } else if (has_few_tiles && first_query(seq) < first_query(end_seq)) {
        const int first_piece = layer.first_key(*step, first_query(seq)) / kPiece;
        const int end_piece = ceil_div(layer.end_key(*step, first_query(end_seq) - 1), kPiece);
        if (end_piece > first_piece + 1) {
          add_group(seq, end_seq, first_piece, end_piece);
        }
      }
    }
    scratch.reserve(num_stored * partial_bytes());
    num_tasks = tasks.size() * layer.cache.kv_heads;
  }

  void run(int index, int /*thread*/) override {
    const int kv_head = index % layer.cache.kv_heads;
    const Task task = tasks[index / layer.cache.kv_heads];
    const Group& group = groups[task.group];
    QueryTile tile;
    for (int query = group.first_query; query < group.end_query; query += kTileRows) {
      layer.gather(*step, kv_head, query, group.end_query, tile);
      layer.attend(*step, group.first_seq, kv_head, tile, task.piece,
                   stored(group, task.piece, kv_head, query));
    }
  }

 private:
  int first_query(int seq) const {
    return step->query_start_loc[seq] * layer.group_size;
  }

  int64_t partial_bytes() const {
    return Partials::words(layer.padded_dim) * sizeof(float);
  }

  // Sets `end_seq` past the sequences that share pieces with `seq`, and returns how many they
  // share.
  int find_sharers(int seq, int& end_seq) const {
    int num_shared = shared_pieces(seq, seq);
    for (end_seq = seq + 1; num_shared && end_seq < step->num_seqs; end_seq++) {
      const int count = std::min(num_shared, shared_pieces(seq, end_seq));
      const int64_t num_queries = first_query(end_seq + 1) - first_query(seq);
      const int64_t needed = num_stored + num_queries * layer.cache.kv_heads * count;
      // A newcomer may not cost the others most of what they share.
      const int least = end_seq > seq + 1 ? ceil_div(num_shared, 2) : 1;
      if (count < least || needed * partial_bytes() > kMostSharedBytes) {
        break;
      }
      num_shared = count;
    }
    return num_shared;
  }

  // Returns how many whole pieces before this step's tokens `other` has in the same blocks as
  // `seq`.
  int shared_pieces(int seq, int other) const {
    const int first_token = step->query_start_loc[other];
    const int num_tokens = step->query_start_loc[other + 1] - first_token;
    if (layer.scoring.window || num_tokens == 0 || num_tokens > kMostSharingTokens) {
      return 0;
    }
    const int32_t* own = step->pages.table(other);
    const int32_t* end = own + step->positions[first_token] / layer.cache.block_size;
    const int num_blocks =
        (seq == other ? end : std::mismatch(own, end, step->pages.table(seq)).first) - own;
    return num_blocks * layer.cache.block_size / kPiece;
  }

  void add_group(int first_seq, int end_seq, int first_piece, int end_piece) {
    std::fill(&group_of[first_seq], &group_of[first_seq] + (end_seq - first_seq), groups.size());
    for (int piece = first_piece; piece < end_piece; piece++) {
      tasks.push_back({.group = int(groups.size()), .piece = piece});
    }
    groups.push_back({
        .first_seq = first_seq,
        .first_query = first_query(first_seq),
        .end_query = first_query(end_seq),
        .first_piece = first_piece,
        .end_piece = end_piece,
        .start = num_stored,
    });
    const int64_t num_queries = first_query(end_seq) - first_query(first_seq);
    num_stored += num_queries * layer.cache.kv_heads * (end_piece - first_piece);
  }
};

// Merges each query's pieces, and works out those that were not worked out ahead. A task is a few
// tiles of one sequence and KV head, which read each piece while it is still in the CPU's cache.
struct Attend : Op {
  static constexpr int kMostQueries = 24;  // a multiple of every kTileRows

  struct Task {
    int seq;
    int first_query;
    int end_query;
  };

  const AttendByPiece& ahead;
  const Attention& layer;
  std::vector<Task> tasks;  // for each KV head

  explicit Attend(const AttendByPiece& ahead) : ahead(ahead), layer(ahead.layer) {}

  void plan() override {
    const int num_queries = step->num_tokens * layer.group_size * layer.cache.kv_heads;
    const bool are_many =
        num_queries >= kMostQueries * AttendByPiece::kEnoughTasksPerThread * step->num_threads;
    const int size = are_many ? kMostQueries : kTileRows;
    tasks.clear();
    for (int seq = 0; seq < step->num_seqs; seq++) {
      const int end = step->query_start_loc[seq + 1] * layer.group_size;
      for (int first = step->query_start_loc[seq] * layer.group_size; first < end; first += size) {
        tasks.push_back(
            {.seq = seq, .first_query = first, .end_query = std::min(end, first + size)});
      }
    }
    num_tasks = tasks.size() * layer.cache.kv_heads;
  }

  void run(int index, int /*thread*/) override {
    const int kv_head = index / tasks.size();
    const Task task = tasks[index % tasks.size()];
    const int count = task.end_query - task.first_query;
    alignas(kCacheLine) float room[(kMostQueries + kTileRows) * (kMaxHeadDim + kLineFloats)];
    const Partials merged{room, layer.padded_dim};
    const Partials latest = merged + count;
    QueryTile tiles[kMostQueries / kTileRows];
    for (int row = 0; row < count; row++) {
      start(merged + row, layer.column(kv_head, task.first_query + row));
    }
    for (int row = 0; row < count; row += kTileRows) {
      layer.gather(*step, kv_head, task.first_query + row, task.end_query, tiles[row / kTileRows]);
    }

    const int group = ahead.group_of[task.seq];
    const int end_piece = ceil_div(layer.end_key(*step, task.end_query - 1), kPiece);
    for (int piece = tiles[0].first_key[0] / kPiece; piece < end_piece; piece++) {
      for (int first = 0; first < count; first += kTileRows) {
        const QueryTile& tile = tiles[first / kTileRows];
        Partials found = latest;
        if (group >= 0 && piece < ahead.groups[group].end_piece) {
          found = ahead.stored(ahead.groups[group], piece, kv_head, task.first_query + first);
        } else {
          layer.attend(*step, task.seq, kv_head, tile, piece, latest);
        }
        for (int row = 0; row < tile.height; row++) {
          (merged + (first + row)).merge(found + row);
        }
      }
    }

    for (int row = 0, query = task.first_query; row < count; row++, query++) {
      finish(merged + row, layer.out[query / layer.group_size] + layer.column(kv_head, query));
    }
  }

 private:
  // Starts a query's softmax, which is empty unless its head has a sink.
  void start(Partials merged, int column) const {
    const float* sinks = layer.scoring.sinks;
    std::fill_n(merged.sums, layer.padded_dim, 0.f);
    merged.max_score() = sinks ? sinks[column / layer.cache.head_dim] : -kInfinity;
    merged.total_weight() = sinks ? 1 : 0;
  }

  void finish(Partials merged, float* to) const {
    const int dim = layer.cache.head_dim;
    const float inverse = 1 / merged.total_weight();
    for (int i = 0; i < dim; i += kLanes) {
      store_first(to + i, load(merged.sums + i) * inverse, dim - i);
    }
  }
};

}  // namespace ISA
