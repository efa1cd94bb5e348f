// LoRA adapters, each of which adds up @ (down @ x) to a matrix's products for its own rows.
// "Shrinking" is the product with `down`, and "expanding" is that with `up`. All sums are float32.
#pragma once

#include <numeric>

#include "matrix.h"
#include "op.h"
#include "scratch.h"

namespace ISA {

constexpr int kRanksAtOnce = 4;  // that are shrunk together; the ranks are padded to a multiple

// This is a view of what one adapter adds to one matrix. The ranks of the projections that the
// matrix fuses lie end to end.
//
// Both factors are made of pairs of vectors. A pair is [vector][lane], or [lane][vector] in
// bfloat16, which is widened fastest that way.
struct Lora {
  DType dtype = DType::float32;
  int ranks = 0;                    // 0 if there is no adapter
  const void* down = nullptr;       // [ranks / 4][inputs / kLanes][4 vectors, one for each rank]
  const float* scales = nullptr;    // [ranks]
  int depth = 0;                    // how many ranks each vector of columns reads; it is even
  const int32_t* starts = nullptr;  // [panel][2]: the first rank that each such vector reads
  const void* up = nullptr;         // [panel][depth][the panel's 2 vectors]
};

// Loads a pair of vectors of a factor.
template <class W>
INLINE void load_pair(const W* from, Vec& first, Vec& second) {
  if constexpr (std::is_same_v<W, BFloat>) {
    const Bits both = read<Bits>(from);
    first = first_of_pairs(both);
    second = second_of_pairs(both);
  } else {
    first = load(from);
    second = load(from + kLanes);
  }
}

// This holds the adapters of one matrix, by slot. They may change between steps.
class LoraSlots {
 public:
  // Fills a slot, or empties it if `lora` has no ranks.
  void set(int slot, Lora lora) {
    if (slot < 1) {
      throw std::out_of_range("an adapter's slot must be above 0");
    }
    by_slot_.resize(std::max<size_t>(by_slot_.size(), slot + 1));
    by_slot_[slot] = lora;
  }

  // Returns a slot's adapter, or null if that does not change this matrix.
  const Lora* find(int slot) const {
    return size_t(slot) < by_slot_.size() && by_slot_[slot].ranks ? &by_slot_[slot] : nullptr;
  }

 private:
  std::vector<Lora> by_slot_;
};

// This is a step's tokens, or its outputs, in groups that share an adapter.
struct LoraRows {
  static constexpr int kMostInGroup = 2 * kTileRows;

  // This is a part of `order`.
  struct Group {
    int slot;
    int first;
    int size;
  };

  std::vector<int> slots;     // for each row
  std::vector<int> sources;   // the input's row for each, unless those are the same
  std::vector<int> order;     // the rows, sorted by slot
  std::vector<Group> groups;  // without the base model's rows

  // Groups the rows of a step.
  void sort(const Step& step, bool outputs_only) {
    const int count = outputs_only ? step.num_outputs : step.num_tokens;
    slots.resize(count);
    for (int row = 0; row < count; row++) {
      const int token = outputs_only ? step.output_rows[row] : row;
      slots[row] = step.lora_slots[step.seq_indices[token]];
    }
    group();
  }

  // Groups rows whose `slots` have been filled in.
  void group() {
    const int count = slots.size();
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
      return slots[a] < slots[b];
    });

    groups.clear();
    for (int place = 0; place < count; place++) {
      const int slot = slots[order[place]];
      if (slot == 0) {
        continue;
      }
      if (groups.empty() || groups.back().slot != slot || groups.back().size == kMostInGroup) {
        groups.push_back({.slot = slot, .first = place, .size = 0});
      }
      groups.back().size++;
    }
  }
};

// Computes what the adapters add to one linear layer. It is not an op of its own, since each op
// costs a wait for all threads. The layer's first op calls `shrink`, and its second `expand`.
class LoraTerms {
 public:
  LoraTerms(Rows in, Norm norm, const LoraSlots& loras, const LoraRows& rows, Scratch& scratch)
      : in_(in), norm_(norm), loras_(loras), rows_(rows), scratch_(scratch) {}

  // Makes room for a step, and returns its number of groups.
  int plan(int num_threads) {
    int most_ranks = 0;
    for (const LoraRows::Group& group : rows_.groups) {
      if (const Lora* lora = loras_.find(group.slot)) {
        most_ranks = std::max(most_ranks, lora->ranks);
      }
    }
    shrunk_stride_ = round_up(most_ranks, kLineFloats);
    scratch_.reserve(room_start(num_threads) * sizeof(float));
    return most_ranks ? rows_.groups.size() : 0;
  }

  // Starts to fetch what `shrink` reads first.
  void warm(int group) const {
    if (const Lora* lora = loras_.find(rows_.groups[group].slot)) {
      for (int i = 0; i < kPrefetchBytes; i += kCacheLine) {
        prefetch(static_cast<const char*>(lora->down) + i);
      }
    }
  }

  // Multiplies a group's rows by its adapter's `down`, and keeps the results.
  void shrink(int index, int thread) const {
    const LoraRows::Group& group = rows_.groups[index];
    const Lora* lora = loras_.find(group.slot);
    if (!lora) {
      return;
    }
    warm(index);
    const int* members = &rows_.order[group.first];
    float* x = scratch_.floats() + room_start(thread);
    for (int i = 0; i < group.size; i++) {
      const int source = rows_.sources.empty() ? members[i] : rows_.sources[members[i]];
      normalize(x + i * room_stride(), in_[source]);
    }

    with_dtype(lora->dtype, [&](auto element) {
      for (int rank = 0; rank < lora->ranks; rank += kRanksAtOnce) {
        for (int i = 0; i < group.size; i += kShrinkRows) {
          with_height<kShrinkRows>(group.size - i, [&](auto height) {
            shrink_tile<decltype(element), height()>(*lora, rank, x + i * room_stride(),
                                                     members + i);
          });
        }
      }
    });
  }

  // Adds the adapters' terms to one panel's sums of `count` rows. Other rows keep their bits.
  NOINLINE void expand(int first_row, int count, int panel, Vec (*sums)[2]) const {
    for (int i = 0; i < count; i++) {
      const int row = first_row + i;
      if (const Lora* lora = loras_.find(rows_.slots[row])) {
        with_dtype(lora->dtype, [&](auto element) ALWAYS_INLINE {
          expand_row<decltype(element)>(*lora, shrunk(row), panel, sums[i]);
        });
      }
    }
  }

 private:
  static constexpr int kShrinkRows = 2 * kTileRows / kRanksAtOnce;  // their sums fill the registers
  static constexpr int kPrefetchBytes = 2 << 10;

  // The scratch holds every row's shrunk values, and then each thread's room for a group's inputs.

  // Returns a row's shrunk values.
  float* shrunk(int row) const {
    return scratch_.floats() + int64_t(row) * shrunk_stride_;
  }

  // Returns where a thread's room starts.
  int64_t room_start(int thread) const {
    const int64_t all_shrunk = int64_t(rows_.slots.size()) * shrunk_stride_;
    return all_shrunk + int64_t(thread) * LoraRows::kMostInGroup * room_stride();
  }

  // Returns the distance between rows there. The extra line spreads them over the cache's sets.
  int room_stride() const {
    return round_up(in_.width, kLineFloats) + kLineFloats;
  }

  // Copies a row with its norm applied, and pads it with zeros to a whole vector.
  void normalize(float* to, const float* x) const {
    const int width = in_.width;
    const float scale = norm_.weight ? inverse_rms(x, width, norm_.eps) : 1;
    for (int i = 0; i < width; i += kLanes) {
      const Vec raw = load_first(x + i, width - i);
      store(to + i, norm_.weight ? raw * scale * load_first(norm_.weight + i, width - i) : raw);
    }
  }

  // Shrinks `Height` rows to kRanksAtOnce of their ranks. There are too few ranks to fill the
  // lanes, so those hold inputs, and are added at the end in a fixed order.
  template <class W, int Height>
  NOINLINE void shrink_tile(const Lora& lora, int first_rank, const float* x,
                            const int* rows) const {
    const int width = round_up(in_.width, kLanes);
    const int stride = room_stride();
    const W* first_w = static_cast<const W*>(lora.down) + int64_t(first_rank) * width;
    WideSum totals[Height][kRanksAtOnce];
    for (int part = 0; part < WideSum::kParts; part++) {
      Vec sums[Height][kRanksAtOnce] = {};
      for (int i = part * kLanes; i < width; i += kSumLanes) {
        const W* w = first_w + i * kRanksAtOnce;
        UNROLL
        for (size_t line = 0; line < kRanksAtOnce * kLanes * sizeof(W); line += kCacheLine) {
          prefetch(reinterpret_cast<const char*>(w) + kPrefetchBytes + line);
        }
        UNROLL
        for (int rank = 0; rank < kRanksAtOnce; rank += 2) {
          Vec first;
          Vec second;
          load_pair(w + rank * kLanes, first, second);
          UNROLL
          for (int row = 0; row < Height; row++) {
            const Vec values = load(x + row * stride + i);
            sums[row][rank] = mul_add(first, values, sums[row][rank]);
            sums[row][rank + 1] = mul_add(second, values, sums[row][rank + 1]);
          }
        }
      }
      UNROLL
      for (int row = 0; row < Height; row++) {
        UNROLL
        for (int rank = 0; rank < kRanksAtOnce; rank++) {
          totals[row][rank].parts[part] = sums[row][rank];
        }
      }
    }

    UNROLL
    for (int row = 0; row < Height; row++) {
      float* to = shrunk(rows[row]) + first_rank;
      UNROLL
      for (int rank = 0; rank < kRanksAtOnce; rank++) {
        to[rank] = totals[row][rank].total() * lora.scales[first_rank + rank];
      }
    }
  }

  // Adds one row's terms to its sums for a panel. Even and odd ranks are summed apart, which halves
  // the wait for each sum.
  template <class W>
  INLINE static void expand_row(const Lora& lora, const float* shrunk, int panel, Vec (&sums)[2]) {
    const int64_t panel_size = int64_t(lora.depth) * kPanel;
    const W* w = static_cast<const W*>(lora.up) + panel * panel_size;
    const float* left_values = shrunk + lora.starts[2 * panel];
    const float* right_values = shrunk + lora.starts[2 * panel + 1];
    Vec terms[2][2] = {};
    for (int rank = 0; rank < lora.depth; rank += 2) {
      UNROLL
      for (size_t line = 0; line < 2 * kPanel * sizeof(W); line += kCacheLine) {
        prefetch(reinterpret_cast<const char*>(w + panel_size) + line);
      }
      UNROLL
      for (int odd = 0; odd < 2; odd++) {
        Vec left;
        Vec right;
        load_pair(w + odd * kPanel, left, right);
        terms[odd][0] = mul_add(left, splat(left_values[rank + odd]), terms[odd][0]);
        terms[odd][1] = mul_add(right, splat(right_values[rank + odd]), terms[odd][1]);
      }
      w += 2 * kPanel;
    }
    sums[0] += terms[0][0] + terms[1][0];
    sums[1] += terms[0][1] + terms[1][1];
  }

  Rows in_;
  Norm norm_;
  const LoraSlots& loras_;
  const LoraRows& rows_;
  Scratch& scratch_;
  int shrunk_stride_ = 0;
};

}  // namespace ISA
