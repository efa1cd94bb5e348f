// The Python bindings. Tensors arrive as addresses, with 0 for none. The Python side checks their
// layout and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "delta_rule.h"
#include "instruction_sets.h"
#include "program.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace ISA;

namespace {

using Address = uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Returns the array of T at an address.
template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Binds the element types, and the constants that Python needs to allocate memory.
void bind_constants(nb::module_& module) {
  module.attr("ROW_PADDING") = kRowPadding;
  module.attr("CACHE_SLACK") = kCacheSlack;
  module.attr("HAS_BFLOAT_DOT") = kHasBFloatDot;
  module.attr("PANEL") = kPanel;
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::float32)
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16)
      .value("int8", DType::int8);
}

// Binds the view of a buffer of activations.
void bind_rows(nb::module_& module) {
  const auto init = [](Rows* self, Address data, int width, int stride, bool outputs_only) {
    new (self) Rows{
        .data = at<float>(data),
        .width = width,
        .stride = stride,
        .outputs_only = outputs_only,
    };
  };
  nb::class_<Rows>(module, "Rows")
      .def("__init__", init, "data"_a, "width"_a, "stride"_a, "outputs_only"_a = false);
}

// Binds the view of one layer's KV cache.
void bind_kv_cache(nb::module_& module) {
  const auto init = [](KVCache* self, Address data, DType dtype, int num_blocks, int kv_heads,
                       int block_size, int head_dim) {
    new (self) KVCache{
        .data = at<void>(data),
        .dtype = dtype,
        .num_blocks = num_blocks,
        .kv_heads = kv_heads,
        .block_size = block_size,
        .head_dim = head_dim,
    };
  };
  nb::class_<KVCache>(module, "KVCache")
      .def("__init__", init, "data"_a, "dtype"_a, "num_blocks"_a, "kv_heads"_a, "block_size"_a,
           "head_dim"_a);
}

// Binds the packed matrix. Python makes one, asks its size, gives it memory, and then fills it.
void bind_matrix(nb::module_& module) {
  const auto init = [](Matrix* self, DType dtype, int outputs, int inputs, bool gated) {
    new (self) Matrix{.dtype = dtype, .outputs = outputs, .inputs = inputs, .gated = gated};
  };
  const auto place = [](Matrix& self, Address data, Address scales) {
    self.data = at<void>(data);
    self.scales = at<float>(scales);
  };
  const auto fill = [](Matrix& self, int first_channel, Address rows, int count) {
    self.fill(first_channel, at<void>(rows), count);
  };
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", init, "dtype"_a, "outputs"_a, "inputs"_a, "gated"_a)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("gated", &Matrix::gated)
      .def("num_panels", &Matrix::num_panels)
      .def("integer_sums", &Matrix::integer_sums)
      .def("bytes", &Matrix::bytes)
      .def("column", &Matrix::column)
      .def("place", place, "data"_a, "scales"_a)
      .def("fill", fill, "first_channel"_a, "rows"_a, "count"_a, WithoutGil());
}

// Binds the batch that a program runs on. Every field but `num_tokens` may be left out.
void bind_step(nb::module_& module) {
  const auto init = [](Step* self, int num_tokens, Address token_ids, Address positions,
                       Address slot_mapping, int num_outputs, Address output_rows, int num_seqs,
                       Address query_start_loc, int table_width, Address block_tables,
                       int num_media, Address media_rows, Address media) {
    new (self) Step{
        .num_tokens = num_tokens,
        .token_ids = at<int32_t>(token_ids),
        .positions = at<int32_t>(positions),
        .slot_mapping = at<int32_t>(slot_mapping),
        .num_outputs = num_outputs,
        .output_rows = at<int32_t>(output_rows),
        .num_seqs = num_seqs,
        .query_start_loc = at<int32_t>(query_start_loc),
        .table_width = table_width,
        .block_tables = at<int32_t>(block_tables),
        .num_media = num_media,
        .media_rows = at<int32_t>(media_rows),
        .media = at<float>(media),
    };
  };
  nb::class_<Step>(module, "Step")
      .def("__init__", init, "num_tokens"_a, "token_ids"_a = 0, "positions"_a = 0,
           "slot_mapping"_a = 0, "num_outputs"_a = 0, "output_rows"_a = 0, "num_seqs"_a = 0,
           "query_start_loc"_a = 0, "table_width"_a = 0, "block_tables"_a = 0, "num_media"_a = 0,
           "media_rows"_a = 0, "media"_a = 0);
}

// Binds the recording and the running of a forward pass.
void bind_program(nb::module_& module) {
  const auto rotary = [](Program& self, Rows out, Address frequencies, float scale) {
    self.rotary(out, at<float>(frequencies), scale);
  };
  const auto linear = [](Program& self, Rows out, Rows x, Matrix matrix, Address bias, Address norm,
                         float eps, bool add_to_out) {
    self.linear(out, x, matrix, at<float>(bias), at<float>(norm), eps, add_to_out);
  };
  const auto attention = [](Program& self, Rows out, Rows qkv, Rows rotary, KVCache cache,
                            Address query_norm, Address key_norm, float eps, int window) {
    self.attention(out, qkv, rotary, cache, at<float>(query_norm), at<float>(key_norm), eps,
                   window);
  };
  nb::class_<Program>(module, "Program")
      .def(nb::init<int, int>(), "max_tokens"_a = Program::kNoLimit,
           "max_outputs"_a = Program::kNoLimit)
      .def("clear", &Program::clear)
      .def("num_ops", &Program::num_ops)
      .def("embed", &Program::embed, "out"_a, "table"_a)
      .def("select_outputs", &Program::select_outputs, "out"_a, "x"_a)
      .def("rotary", rotary, "out"_a, "frequencies"_a, "scale"_a)
      .def("linear", linear, "out"_a, "x"_a, "matrix"_a, "bias"_a = 0, "norm"_a = 0, "eps"_a = 0.0,
           "add_to_out"_a = false)
      .def("attention", attention, "out"_a, "qkv"_a, "rotary"_a, "cache"_a, "query_norm"_a = 0,
           "key_norm"_a = 0, "eps"_a = 0.0, "window"_a = 0)
      .def("run", &Program::run, "pool"_a, "step"_a, "first_op"_a = 0,
           "end_op"_a = Program::kNoLimit, WithoutGil());
}

// Binds the view of a batch of logits, and the two ops that read it.
void bind_sampler(nb::module_& module) {
  const auto init = [](Logits* self, Address data, DType dtype, int num_rows, int vocab_size,
                       int64_t stride) {
    new (self) Logits{
        .data = at<void>(data),
        .dtype = dtype,
        .num_rows = num_rows,
        .vocab_size = vocab_size,
        .stride = stride,
    };
  };
  nb::class_<Logits>(module, "Logits")
      .def("__init__", init, "data"_a, "dtype"_a, "num_rows"_a, "vocab_size"_a, "stride"_a);

  const auto run_sample = [](ThreadPool& pool, Logits logits, Address settings, Address entries,
                             Address recent, Address masks, Address tokens) {
    const SamplingRows rows{
        .settings = at<RowSettings>(settings),
        .entries = at<Entry>(entries),
        .recent = at<int32_t>(recent),
        .masks = at<uint32_t>(masks),
    };
    sample(pool, logits, rows, at<int32_t>(tokens));
  };
  module.def("sample", run_sample, "pool"_a, "logits"_a, "settings"_a, "entries"_a, "recent"_a,
             "masks"_a, "tokens"_a, WithoutGil());

  const auto run_logprobs = [](ThreadPool& pool, Logits logits, Address tokens, int count,
                               Address values, Address best_ids) {
    logprobs(pool, logits, at<int32_t>(tokens), count, at<float>(values), at<int32_t>(best_ids));
  };
  module.def("logprobs", run_logprobs, "pool"_a, "logits"_a, "tokens"_a, "count"_a, "values"_a,
             "best_ids"_a, WithoutGil());
}

// Binds the gated delta rule.
void bind_delta_rule(nb::module_& module) {
  const auto run = [](ThreadPool& pool, Address inputs, Address states, Address out, Address runs,
                      int num_seqs, int key_heads, int value_heads, int key_dim, int value_dim) {
    DeltaRule rule({
        .inputs = at<float>(inputs),
        .states = at<float>(states),
        .out = at<float>(out),
        .runs = at<DeltaRun>(runs),
        .num_seqs = num_seqs,
        .key_heads = key_heads,
        .value_heads = value_heads,
        .key_dim = key_dim,
        .value_dim = value_dim,
    });
    pool.run({&rule});
  };
  module.def("delta_rule", run, "pool"_a, "inputs"_a, "states"_a, "out"_a, "runs"_a, "num_seqs"_a,
             "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a, WithoutGil());
}

}  // namespace

// The extra macro expands MODULE, which the build defines, before NB_MODULE pastes it into names.
#define DEFINE_MODULE(name) NB_MODULE(name, module)

DEFINE_MODULE(MODULE) {
  nb::set_leak_warnings(false);  // an engine that is still open at exit is not a fault
  module.def("supported", &supported_instruction_sets);
  nb::class_<ThreadPool>(module, "ThreadPool").def(nb::init<int>(), "num_threads"_a);
  bind_constants(module);
  bind_rows(module);
  bind_kv_cache(module);
  bind_matrix(module);
  bind_step(module);
  bind_program(module);
  bind_sampler(module);
  bind_delta_rule(module);
}
