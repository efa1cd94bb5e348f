// A forward pass, recorded once and replayed for each step in one call.
#pragma once

#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "gather.h"
#include "indexed_attention.h"
#include "latent_attention.h"
#include "linear.h"
#include "output_step.h"
#include "pointwise.h"
#include "rotary.h"
#include "streams.h"

namespace ISA {

// A program is a list of ops over buffers that its caller owns and keeps alive.
class Program {
 public:
  static constexpr int kNoLimit = std::numeric_limits<int>::max();

  // The limits are the numbers of rows that the buffers have.
  Program(int max_tokens, int max_outputs) : max_tokens_(max_tokens), max_outputs_(max_outputs) {}
  Program(const Program&) = delete;

  // Each of these records the op of the same name in microengine_kernels/interface.py. With
  // `add_to_out`, the result is added to `out` and does not replace it.

  void embed(Rows out, Matrix table, const int32_t* places = nullptr, int slot = 0) {
    has_loras_ |= places != nullptr;
    add<Embed>(out, table, places, slot);
  }

  void place_media(Rows x, int part) {
    add<PlaceMedia>(x, part);
  }

  void rotary(Rows out, const float* frequencies, const int32_t* axes, float scale) {
    add<Rotary>(out, frequencies, axes, scale);
  }

  void select_outputs(Rows out, Rows in) {
    add<SelectOutputs>(out, in);
  }

  // `loras` are the matrix's adapters, if it has any.
  void linear(Rows out, Rows in, Matrix matrix, Norm norm, Gate gate, bool add_to_out,
              const LoraSlots* loras = nullptr) {
    Matmul matmul{.matrix = matrix, .gate = gate, .add_to_out = add_to_out};
    if (!loras) {
      add<Multiply>(out, add<TileRows>(in, norm, matrix, scratch_), matmul);
      return;
    }
    has_loras_ = true;
    const LoraRows& rows = in.outputs_only ? lora_outputs_ : lora_tokens_;
    const LoraTerms terms(in, norm, *loras, rows, lora_scratch_);
    const auto& tiles = add<TileAndShrinkRows>(in, norm, matrix, scratch_, terms);
    matmul.loras = &tiles.loras;
    add<Multiply>(out, tiles, matmul);
  }

  void norm(Rows out, Rows in, Norm norm, bool add_to_out, int groups = 1) {
    add<Normalize>(out, in, norm, add_to_out, groups);
  }

  void scale(Rows x, float factor) {
    add_pointwise(x, [factor](int, int, Vec value) {
      return value * factor;
    });
  }

  void soft_cap(Rows x, float cap) {
    add_pointwise(x, [cap](int, int, Vec value) {
      return ISA::soft_cap(value, cap);
    });
  }

  void sigmoid_gate(Rows x, Rows gates) {
    if (gates.width == x.width) {
      add_pointwise(x, [gates](int row, int column, Vec value) {
        return value * sigmoid(load(gates[row] + column));
      });
      return;
    }
    add_for_each_row(x, [=, size = x.width / gates.width](int row) {
      for (int i = 0; i < gates.width; i++) {
        float* part = x[row] + i * size;
        write_scaled(part, part, size, sigmoid(splat(gates[row][i]))[0], /*add=*/false);
      }
    });
  }

  void gated(Rows gates, Rows ups, Gate gate) {
    add_pointwise(ups, [=](int row, int column, Vec value) {
      return gate(load(gates[row] + column), value);
    });
  }

  void columns(Rows out, Rows in, int first) {
    add_for_each_row(out, [=](int row) {
      std::copy_n(in[row] + first, out.width, out[row]);
    });
  }

  void to_streams(Rows out, Rows in, const Rows* gates, bool add_to_out) {
    add_for_each_row(out, [=, own = gates ? *gates : Rows{}](int row) {
      ISA::to_streams(out[row], in[row], own[row], out.width / in.width, in.width, add_to_out);
    });
  }

  void mix_streams(Rows out, Rows in, Rows gates) {
    add_for_each_row(out, [=](int row) {
      ISA::mix_streams(out[row], in[row], gates[row], in.width / out.width, out.width);
    });
  }

  void stream_scores(Rows out, Rows keys, Rows queries) {
    add_for_each_row(out, [=](int row) {
      ISA::stream_scores(out[row], keys[row], queries[row], out.width, keys.width / out.width);
    });
  }

  // This is `shared_attention` too, where `qkv` has only the outputs' queries.
  void attention(Rows out, Rows qkv, Rows rotary, KVCache cache, HeadNorms norms, Scoring scoring) {
    if (cache.head_dim > kMaxHeadDim) {
      throw std::invalid_argument("head_dim is beyond the CPU kernels' limit");
    }
    if (cache.dtype != DType::float32 && (cache.dtype != DType::int16 || cache.block_size % 2)) {
      throw std::invalid_argument("a cache must be float32, or int16 with an even block size");
    }
    Extent& extent = scoring.window ? window_extent_ : extent_;
    extent = {.num_blocks = cache.num_blocks, .block_size = cache.block_size};

    const int kv_heads = qkv.outputs_only ? 0 : cache.kv_heads;
    auto& store = add<RotateAndStore>(qkv, rotary, cache, norms, scoring, kv_heads);
    auto& ahead = add<AttendByPiece>(Attention{out, qkv, cache, scoring}, scratch_);
    auto& attend = add<Attend>(ahead);
    if (qkv.outputs_only) {
      attends_from_outputs_ = true;
      store.step = ahead.step = attend.step = &outputs_.step;
    }
  }

  void indexed_attention(Rows out, Rows qkv, Rows index, Rows rotary, LatentCache cache,
                         LatentCache index_cache, HeadNorms norms, Indexer indexer) {
    if (std::max(cache.value_dim, index_cache.width) > kMaxHeadDim) {
      throw std::invalid_argument("head_dim is beyond the CPU kernels' limit");
    }
    extent_ = {.num_blocks = cache.num_blocks, .block_size = cache.block_size};
    add<StoreIndexed>(qkv, index, rotary, cache, index_cache, norms, indexer.query_norm);
    add<PoolKeys>(index_cache, indexer, rotary.width);
    const RankGroups& ranked = add<RankGroups>(index, index_cache, indexer, scratch_);
    add_for_each_row(index, [&ranked](int token) {
      ranked.choose(token);
    });
    add<AttendToChosen>(out, qkv, cache, ranked);
  }

  void latent_attention(Rows out, Rows queries, Rows latents, Rows rotary, LatentCache cache,
                        Norm norm, float scale) {
    if (cache.width > AttendToLatents::kMaxWidth) {
      throw std::invalid_argument("the latent is beyond the CPU kernels' limit");
    }
    extent_ = {.num_blocks = cache.num_blocks, .block_size = cache.block_size};
    add<StoreLatents>(queries, latents, rotary, cache, norm);
    add<AttendToLatents>(out, queries, cache, scale, scratch_);
  }

  void linear_by_head(Rows out, Rows in, std::vector<Matrix> matrices) {
    add<MultiplyByHead>(out, in, matrices, scratch_);
  }

  void experts(Rows out, Rows in, Rows logits, Routing routing, std::vector<Matrix> gate_up,
               std::vector<Matrix> down, Norm norm, Gate gate, bool add_to_out,
               const LoraSlots* first_loras = nullptr, const LoraSlots* second_loras = nullptr) {
    has_loras_ |= first_loras || second_loras;
    const LoraRows& rows = in.outputs_only ? lora_outputs_ : lora_tokens_;
    const Route& route = add<Route>(logits, routing, choices_);
    add<SortChoices>(route);
    add<MultiplyExperts>(route, /*is_first=*/true, gate_up, in, norm, gate,
                         ExpertLoras{first_loras, rows}, scratch_);
    add<MultiplyExperts>(route, /*is_first=*/false, down, in, Norm{}, gate,
                         ExpertLoras{second_loras, rows}, scratch_);
    add<CombineExperts>(out, route, add_to_out);
  }

  // `prepared` is a buffer for its own use.
  void delta_net(Rows out, Rows in, Rows prepared, DeltaNet layer) {
    add<PrepareDelta>(prepared, in, layer);
    add<ScanDelta>(out, prepared, layer, scratch_);
    add<FinishDelta>(out, prepared, in, layer);
  }

  // With `add_to`, `out` is a buffer for its own use.
  void convolve(Rows out, Rows in, Convolution layer, const Rows* add_to) {
    add<Convolve>(out, in, layer);
    add_for_each_row(in, [=, total = add_to ? *add_to : Rows{}](int row) {
      layer.remember(step_, in, row);
      write_scaled(total[row], out[row], total.width, 1, /*add=*/true);
    });
  }

  // This is both `load_rows` and `store_rows`.
  void copy_rows(Rows rows, Rows cache, int64_t num_slots, bool to_cache) {
    add<CopyPagedRows>(rows, cache, num_slots, to_cache);
  }

  // Forgets the ops, and keeps the scratch memory for the next ones.
  void clear() {
    phases_.clear();
    ops_.clear();
    extent_ = {};
    window_extent_ = {};
    has_loras_ = false;
    attends_from_outputs_ = false;
  }

  // Returns the number of ops so far. One call above may record several.
  int num_ops() const {
    return ops_.size();
  }

  // Runs the ops on a step. A caller that must work between two parts of the step runs each part
  // by its range of ops.
  void run(ThreadPool& pool, const Step& step, int first_op = 0, int end_op = kNoLimit) {
    if (first_op == 0) {
      check(step);
    }
    if (first_op == 0 && has_loras_) {
      lora_tokens_.sort(step, /*outputs_only=*/false);
      lora_outputs_.sort(step, /*outputs_only=*/true);
    }
    step_ = step;
    step_.num_threads = pool.num_threads();
    if (attends_from_outputs_) {
      outputs_.follow(step_);
    }

    end_op = std::min(end_op, num_ops());
    for (int i = first_op; i < end_op; i++) {
      ops_[i]->plan();
    }
    pool.run({phases_.begin() + first_op, phases_.begin() + end_op});
  }

 private:
  // This is the size of the caches that one set of pages indexes. It is 0 if there are none.
  struct Extent {
    int num_blocks = 0;
    int block_size = 0;
  };

  // Appends an op of type T, made from the arguments, and returns it.
  template <class T, class... Args>
  T& add(Args&&... args) {
    auto op = std::make_unique<T>(std::forward<Args>(args)...);
    T& added = *op;
    added.step = &step_;
    phases_.push_back(&added);
    ops_.push_back(std::move(op));
    return added;
  }

  // Appends an op that applies `change` to each vector of some rows.
  template <class Change>
  void add_pointwise(Rows rows, Change change) {
    add<Pointwise<Change>>(rows, change);
  }

  template <class Body>
  void add_for_each_row(Rows rows, Body body) {
    add<EachRow<Body>>(rows, body);
  }

  // Throws if the step would make an op reach outside the buffers or the cache.
  void check(const Step& step) const {
    if (step.num_tokens > max_tokens_ || step.num_outputs > max_outputs_) {
      throw std::out_of_range("the batch is larger than the program's buffers");
    }
    check_indices("output_rows", step.output_rows, step.num_outputs, step.num_tokens);
    check_indices("media_rows", step.media_rows, step.num_media, step.num_tokens);
    if (has_loras_) {
      check_indices("seq_indices", step.seq_indices, step.num_tokens, step.num_seqs);
    }
    check_pages(step, step.pages, extent_);
    check_pages(step, step.window_pages, window_extent_);
  }

  // Does the part of `check` that concerns one set of pages.
  static void check_pages(const Step& step, const Pages& pages, Extent extent) {
    if (extent.num_blocks == 0) {
      return;
    }
    const int64_t num_positions = int64_t(pages.table_width) * extent.block_size;
    const int64_t num_slots = int64_t(extent.num_blocks) * extent.block_size;
    const int64_t num_table_entries = int64_t(step.num_seqs) * pages.table_width;
    check_indices("query_start_loc", step.query_start_loc, step.num_seqs + 1, step.num_tokens + 1);
    check_indices("seq_indices", step.seq_indices, step.num_tokens, step.num_seqs);
    check_indices("positions", step.positions, step.num_tokens, num_positions);
    check_indices("slot_mapping", pages.slot_mapping, step.num_tokens, num_slots);
    check_indices("block_tables", pages.block_tables, num_table_entries, extent.num_blocks);
  }

  const int max_tokens_;
  const int max_outputs_;
  Extent extent_;
  Extent window_extent_;
  Choices choices_;
  Step step_;
  bool attends_from_outputs_ = false;
  OutputStep outputs_;
  Scratch scratch_;
  bool has_loras_ = false;
  LoraRows lora_tokens_;
  LoraRows lora_outputs_;
  Scratch lora_scratch_;
  std::vector<std::unique_ptr<Op>> ops_;
  std::vector<Phase*> phases_;  // the same ops, in the form that the pool takes
};

}  // namespace ISA
