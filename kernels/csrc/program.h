// A forward pass, recorded once and replayed for each step in one call.
#pragma once

#include "attention.h"
#include "linear.h"

namespace ISA {

class Program {
 public:
  Program(int max_tokens, int max_outputs) : max_tokens_(max_tokens), max_outputs_(max_outputs) {}
  Program(const Program&) = delete;

  void embed(Rows out, Matrix table) { add<Embed>(out, table), add<PlaceMedia>(out); }
  void rotary(Rows out, const float* frequencies, float scale) { add<Rotary>(out, frequencies, scale); }
  void select_outputs(Rows out, Rows in) { add<SelectOutputs>(out, in); }

  void linear(Rows out, Rows in, Matrix matrix, const float* bias, const float* norm, float eps, bool add_to_out) {
    add<Multiply>(out, add<TileRows>(in, norm, eps, matrix, scratch_), matrix, bias, add_to_out);
  }

  void attention(Rows out, Rows qkv, Rows rotary, KVCache cache, const float* query_norm, const float* key_norm,
                 float eps, int window) {
    if (cache.head_dim > kMaxHeadDim) throw std::invalid_argument("head_dim is beyond the CPU kernels' limit");
    if (cache.dtype == DType::bfloat16 && (!kHasBFloatDot || cache.block_size % 2)) {
      throw std::invalid_argument("a bfloat16 cache needs bfloat16 dot products and an even block size");
    }
    blocks_ = cache.blocks, block_size_ = cache.block_size;
    add<RotateAndStore>(qkv, rotary, cache, query_norm, key_norm, eps);
    add<MergePieces>(add<Attend>(out, qkv, cache, window, scratch_));
  }

  // Forgets the ops, and keeps the scratch memory for the next ones.
  void clear() { phases_.clear(), ops_.clear(), blocks_ = 0; }

  int size() const { return ops_.size(); }

  // Runs the ops from `first` up to `end`, so that the caller can work between two parts of a step.
  void run(ThreadPool& pool, const Step& step, int first = 0, int end = std::numeric_limits<int>::max()) {
    if (first == 0) check(step);
    step_ = step, end = std::min(end, size());
    for (int i = first; i < end; i++) ops_[i]->plan();
    pool.run({phases_.begin() + first, phases_.begin() + end});
  }

 private:
  template <class T, class... Args>
  T& add(Args&&... args) {
    auto op = std::make_unique<T>(std::forward<Args>(args)...);
    T& added = *op;
    added.step = &step_;
    phases_.push_back(&added);
    ops_.push_back(std::move(op));
    return added;
  }

  void check(const Step& step) const {
    if (step.num_tokens > max_tokens_ || step.num_outputs > max_outputs_) {
      throw std::out_of_range("the batch is larger than the program's buffers");
    }
    check_indices("output_rows", step.output_rows, step.num_outputs, step.num_tokens);
    check_indices("media_rows", step.media_rows, step.num_media, step.num_tokens);
    if (!blocks_) return;
    check_indices("query_start_loc", step.query_starts, step.num_seqs + 1, step.num_tokens + 1);
    check_indices("positions", step.positions, step.num_tokens, int64_t(step.table_width) * block_size_);
    check_indices("slot_mapping", step.slots, step.num_tokens, int64_t(blocks_) * block_size_);
    check_indices("block_tables", step.block_tables, int64_t(step.num_seqs) * step.table_width, blocks_);
  }

  const int max_tokens_, max_outputs_;
  int blocks_ = 0, block_size_ = 0;
  Step step_{};
  Scratch scratch_;
  std::vector<std::unique_ptr<Op>> ops_;
  std::vector<Phase*> phases_;
};

}  // namespace ISA
