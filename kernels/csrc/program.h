// A forward pass, recorded once and replayed for each step in one call.
#pragma once

#include "attention.h"
#include "gather.h"
#include "linear.h"
#include "rotary.h"

namespace ISA {

// A program is a list of ops over buffers that its caller owns and keeps alive.
class Program {
 public:
  static constexpr int kNoLimit = std::numeric_limits<int>::max();

  // The limits are the numbers of rows that the buffers have.
  Program(int max_tokens, int max_outputs) : max_tokens_(max_tokens), max_outputs_(max_outputs) {}
  Program(const Program&) = delete;

  // Records the lookup of each token's embedding, or of its medium's.
  void embed(Rows out, Matrix table) {
    add<Embed>(out, table);
    add<PlaceMedia>(out);
  }

  // Records the cosines and sines of each token's position.
  void rotary(Rows out, const float* frequencies, float scale) {
    add<Rotary>(out, frequencies, scale);
  }

  // Records a copy of the rows whose logits are wanted.
  void select_outputs(Rows out, Rows in) {
    add<SelectOutputs>(out, in);
  }

  // Records norm(in) @ matrix^T + bias, which replaces `out` or is added to it. `bias` and `norm`
  // may be null.
  void linear(Rows out, Rows in, Matrix matrix, const float* bias, const float* norm, float eps,
              bool add_to_out) {
    const TileRows& tiles = add<TileRows>(in, norm, eps, matrix, scratch_);
    add<Multiply>(out, tiles, matrix, bias, add_to_out);
  }

  // Records the rotation of `qkv` in place, the write to the cache, and attention over it. The
  // norms may be null, and a window of 0 means none.
  void attention(Rows out, Rows qkv, Rows rotary, KVCache cache, const float* query_norm,
                 const float* key_norm, float eps, int window) {
    if (cache.head_dim > kMaxHeadDim) {
      throw std::invalid_argument("head_dim is beyond the CPU kernels' limit");
    }
    if (cache.dtype == DType::bfloat16 && (!kHasBFloatDot || cache.block_size % 2)) {
      throw std::invalid_argument(
          "a bfloat16 cache needs bfloat16 dot products and an even block size");
    }
    num_blocks_ = cache.num_blocks;
    block_size_ = cache.block_size;

    add<RotateAndStore>(qkv, rotary, cache, query_norm, key_norm, eps);
    const Attend& attend = add<Attend>(out, qkv, cache, window, scratch_);
    add<MergePieces>(attend);
  }

  // Forgets the ops, and keeps the scratch memory for the next ones.
  void clear() {
    phases_.clear();
    ops_.clear();
    num_blocks_ = 0;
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
    step_ = step;
    step_.num_threads = pool.num_threads();

    end_op = std::min(end_op, num_ops());
    for (int i = first_op; i < end_op; i++) {
      ops_[i]->plan();
    }
    pool.run({phases_.begin() + first_op, phases_.begin() + end_op});
  }

 private:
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

  // Throws if the step would make an op reach outside the buffers or the cache.
  void check(const Step& step) const {
    if (step.num_tokens > max_tokens_ || step.num_outputs > max_outputs_) {
      throw std::out_of_range("the batch is larger than the program's buffers");
    }
    check_indices("output_rows", step.output_rows, step.num_outputs, step.num_tokens);
    check_indices("media_rows", step.media_rows, step.num_media, step.num_tokens);
    if (num_blocks_ == 0) {
      return;
    }

    const int64_t num_positions = int64_t(step.table_width) * block_size_;
    const int64_t num_slots = int64_t(num_blocks_) * block_size_;
    const int64_t num_table_entries = int64_t(step.num_seqs) * step.table_width;
    check_indices("query_start_loc", step.query_start_loc, step.num_seqs + 1, step.num_tokens + 1);
    check_indices("positions", step.positions, step.num_tokens, num_positions);
    check_indices("slot_mapping", step.slot_mapping, step.num_tokens, num_slots);
    check_indices("block_tables", step.block_tables, num_table_entries, num_blocks_);
  }

  const int max_tokens_;
  const int max_outputs_;
  int num_blocks_ = 0;  // of the cache, or 0 if the program has no attention
  int block_size_ = 0;
  Step step_;
  Scratch scratch_;
  std::vector<std::unique_ptr<Op>> ops_;
  std::vector<Phase*> phases_;  // the same ops, in the form that the pool takes
};

}  // namespace ISA
