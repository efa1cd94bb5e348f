// The Python bindings. Tensors arrive as addresses, with 0 for none. The Python side checks their
// layout and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "fill.h"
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
  module.attr("PANEL") = kPanel;
  module.attr("RANKS_AT_ONCE") = kRanksAtOnce;
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::float32)
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16)
      .value("int16", DType::int16)
      .value("int8", DType::int8)
      .value("uint8", DType::uint8);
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

// Binds the views of one layer's keys and values, and of its latents.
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

  const auto init_latent = [](LatentCache* self, Address data, DType dtype, int num_blocks,
                              int block_size, int width, int value_dim) {
    new (self) LatentCache{
        .data = at<void>(data),
        .dtype = dtype,
        .num_blocks = num_blocks,
        .block_size = block_size,
        .width = width,
        .value_dim = value_dim,
    };
  };
  nb::class_<LatentCache>(module, "LatentCache")
      .def("__init__", init_latent, "data"_a, "dtype"_a, "num_blocks"_a, "block_size"_a, "width"_a,
           "value_dim"_a);
}

// Binds the packed matrix. Python makes one, asks its size, gives it memory, and then fills it.
void bind_matrix(nb::module_& module) {
  const auto init = [](Matrix* self, DType dtype, int outputs, int inputs, bool gated) {
    new (self) Matrix{.dtype = dtype, .outputs = outputs, .inputs = inputs, .gated = gated};
  };
  const auto place = [](Matrix& self, Address data, Address scales, Address bias) {
    self.data = at<void>(data);
    self.scales = at<float>(scales);
    self.bias = at<float>(bias);
  };
  const auto fill = [](Matrix& self, ThreadPool& pool, int first_channel, Address rows, int count,
                       const Packing& packing) {
    FillMatrix phase(self, first_channel, at<uint8_t>(rows), count, packing);
    pool.run({&phase});
  };
  const auto set_blocks = [](Matrix& self, int bits, bool is_e4m3, std::vector<uint8_t> table,
                             int offset, int group, int block, bool byte_inputs, DType scale_dtype,
                             Address group_scales, Address group_mins, Address block_scales,
                             Address block_mins) {
    self.blocks = {
        .bits = bits,
        .is_e4m3 = is_e4m3,
        .has_table = !table.empty(),
        .table = {},
        .offset = offset,
        .group = group,
        .block = block,
        .byte_inputs = byte_inputs,
        .scale_dtype = scale_dtype,
        .group_scales = at<int8_t>(group_scales),
        .group_mins = at<int8_t>(group_mins),
        .block_scales = at<void>(block_scales),
        .block_mins = at<void>(block_mins),
    };
    std::copy_n(table.begin(), std::min(table.size(), sizeof self.blocks.table), self.blocks.table);
  };
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", init, "dtype"_a, "outputs"_a, "inputs"_a, "gated"_a)
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("gated", &Matrix::gated)
      .def("num_panels", &Matrix::num_panels)
      .def("integer_sums", &Matrix::integer_sums)
      .def("bytes", &Matrix::bytes)
      .def("depth", &Matrix::depth)
      .def("set_blocks", set_blocks, "bits"_a, "is_e4m3"_a, "table"_a, "offset"_a, "group"_a,
           "block"_a, "byte_inputs"_a, "scale_dtype"_a, "group_scales"_a, "group_mins"_a,
           "block_scales"_a, "block_mins"_a)
      .def("place", place, "data"_a, "scales"_a, "bias"_a)
      .def("fill", fill, "pool"_a, "first_channel"_a, "rows"_a, "count"_a, "packing"_a,
           WithoutGil());
  nb::class_<Packing>(module, "Packing")
      .def(nb::init<>())
      .def(nb::init<int, int, const std::vector<Packing::Plane>&, int>());
}

// Binds the adapters of one matrix.
void bind_lora_slots(nb::module_& module) {
  const auto put = [](LoraSlots& self, int slot, DType dtype, int ranks, Address down,
                      Address scales, int depth, Address starts, Address up) {
    const Lora lora{
        .dtype = dtype,
        .ranks = ranks,
        .down = at<void>(down),
        .scales = at<float>(scales),
        .depth = depth,
        .starts = at<int32_t>(starts),
        .up = at<void>(up),
    };
    self.set(slot, lora);
  };
  const auto clear = [](LoraSlots& self, int slot) {
    self.set(slot, Lora{});
  };
  nb::class_<LoraSlots>(module, "LoraSlots")
      .def(nb::init<>())
      .def("put", put, "slot"_a, "dtype"_a, "ranks"_a, "down"_a, "scales"_a, "depth"_a, "starts"_a,
           "up"_a)
      .def("clear", clear, "slot"_a);
}

// Binds the settings of the ops. Those that are left out mean that there is no such thing.
void bind_settings(nb::module_& module) {
  const auto init_norm = [](Norm* self, Address weight, float eps) {
    new (self) Norm{.weight = at<float>(weight), .eps = eps};
  };
  nb::class_<Norm>(module, "Norm").def("__init__", init_norm, "weight"_a = 0, "eps"_a = 0.0);

  const auto init_gate = [](Gate* self, float slope, float cubic, float limit, float offset) {
    new (self) Gate{.slope = slope, .cubic = cubic, .limit = limit, .offset = offset};
  };
  nb::class_<Gate>(module, "Gate")
      .def("__init__", init_gate, "slope"_a, "cubic"_a, "limit"_a, "offset"_a);

  const auto init_norms = [](HeadNorms* self, Address query, Address key, bool values, float eps,
                             bool across_heads) {
    new (self) HeadNorms{
        .query = at<float>(query),
        .key = at<float>(key),
        .values = values,
        .eps = eps,
        .across_heads = across_heads,
    };
  };
  nb::class_<HeadNorms>(module, "HeadNorms")
      .def("__init__", init_norms, "query"_a = 0, "key"_a = 0, "values"_a = false, "eps"_a = 0.0,
           "across_heads"_a = false);

  const auto init_scoring = [](Scoring* self, int window, float scale, float softcap, Address sinks,
                               float beta, int period) {
    new (self) Scoring{
        .window = window,
        .scale = scale,
        .softcap = softcap,
        .sinks = at<float>(sinks),
        .query_scaling = {.beta = beta, .period = period},
    };
  };
  nb::class_<Scoring>(module, "Scoring")
      .def("__init__", init_scoring, "window"_a, "scale"_a, "softcap"_a, "sinks"_a, "beta"_a = 0.0,
           "period"_a = 1);

  const auto init_indexer = [](Indexer* self, int group_size, int top_groups, Norm query_norm,
                               Norm key_norm, Address frequencies, float scale) {
    new (self) Indexer{
        .group_size = group_size,
        .top_groups = top_groups,
        .query_norm = query_norm,
        .key_norm = key_norm,
        .frequencies = at<float>(frequencies),
        .scale = scale,
    };
  };
  nb::class_<Indexer>(module, "Indexer")
      .def("__init__", init_indexer, "group_size"_a, "top_groups"_a, "query_norm"_a, "key_norm"_a,
           "frequencies"_a, "scale"_a);

  const auto init_routing = [](Routing* self, int top_k, bool sigmoid, bool normalize,
                               Address scales, Address choice_bias, int num_groups,
                               int top_groups) {
    new (self) Routing{
        .top_k = top_k,
        .sigmoid = sigmoid,
        .normalize = normalize,
        .scales = at<float>(scales),
        .choice_bias = at<float>(choice_bias),
        .num_groups = num_groups,
        .top_groups = top_groups,
    };
  };
  nb::class_<Routing>(module, "Routing")
      .def("__init__", init_routing, "top_k"_a, "sigmoid"_a, "normalize"_a, "scales"_a,
           "choice_bias"_a, "num_groups"_a, "top_groups"_a);
}

// Binds the recurrent layers with their states.
void bind_recurrences(nb::module_& module) {
  const auto init_convolution = [](Convolution* self, int width, int num_taps, int dilation,
                                   bool silu, Address weights, Address bias, Address histories,
                                   int num_slots, int64_t slot_stride) {
    new (self) Convolution{
        .width = width,
        .num_taps = num_taps,
        .dilation = dilation,
        .has_silu = silu,
        .weights = at<float>(weights),
        .bias = at<float>(bias),
        .histories = at<float>(histories),
        .num_slots = num_slots,
        .slot_stride = slot_stride,
    };
  };
  nb::class_<Convolution>(module, "Convolution")
      .def("__init__", init_convolution, "width"_a, "num_taps"_a, "dilation"_a, "silu"_a,
           "weights"_a, "bias"_a, "histories"_a, "num_slots"_a, "slot_stride"_a);

  const auto init = [](DeltaNet* self, int key_heads, int value_heads, int key_dim, int value_dim,
                       Convolution convolution, Address decay_rates, Address decay_biases,
                       Norm norm, bool sigmoid_gates, Address skips, Address states, int state_size,
                       int history_start, int drafts_start, int count_index) {
    new (self) DeltaNet{
        .key_heads = key_heads,
        .value_heads = value_heads,
        .key_dim = key_dim,
        .value_dim = value_dim,
        .convolution = convolution,
        .decay_rates = at<float>(decay_rates),
        .decay_biases = at<float>(decay_biases),
        .norm = norm,
        .sigmoid_gates = sigmoid_gates,
        .skips = at<float>(skips),
        .states = at<float>(states),
        .state_size = state_size,
        .history_start = history_start,
        .drafts_start = drafts_start,
        .count_index = count_index,
    };
  };
  nb::class_<DeltaNet>(module, "DeltaNet")
      .def("__init__", init, "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a,
           "convolution"_a, "decay_rates"_a, "decay_biases"_a, "norm"_a, "sigmoid_gates"_a,
           "skips"_a, "states"_a, "state_size"_a, "history_start"_a, "drafts_start"_a,
           "count_index"_a);
}

// Binds the batch that a program runs on. Every field but `num_tokens` may be left out.
void bind_step(nb::module_& module) {
  const auto init_pages = [](Pages* self, Address slot_mapping, int table_width,
                             Address block_tables) {
    new (self) Pages{
        .slot_mapping = at<int32_t>(slot_mapping),
        .table_width = table_width,
        .block_tables = at<int32_t>(block_tables),
    };
  };
  nb::class_<Pages>(module, "Pages")
      .def("__init__", init_pages, "slot_mapping"_a, "table_width"_a, "block_tables"_a);

  const auto init = [](Step* self, int num_tokens, Address token_ids, Address positions,
                       Address seq_indices, Address rope_positions, int num_outputs,
                       Address output_rows, Address next_slots, int num_seqs,
                       Address query_start_loc, Address known_lens, Address state_slots,
                       Address lora_slots, Pages pages, Pages window_pages, int num_media,
                       int media_width, Address media_rows, Address media) {
    new (self) Step{
        .num_tokens = num_tokens,
        .token_ids = at<int32_t>(token_ids),
        .positions = at<int32_t>(positions),
        .seq_indices = at<int32_t>(seq_indices),
        .rope_positions = at<float>(rope_positions),
        .num_outputs = num_outputs,
        .output_rows = at<int32_t>(output_rows),
        .next_slots = at<int32_t>(next_slots),
        .num_seqs = num_seqs,
        .query_start_loc = at<int32_t>(query_start_loc),
        .known_lens = at<int32_t>(known_lens),
        .state_slots = at<int32_t>(state_slots),
        .lora_slots = at<int32_t>(lora_slots),
        .pages = pages,
        .window_pages = window_pages,
        .num_media = num_media,
        .media_width = media_width,
        .media_rows = at<int32_t>(media_rows),
        .media = at<float>(media),
    };
  };
  nb::class_<Step>(module, "Step")
      .def("__init__", init, "num_tokens"_a, "token_ids"_a = 0, "positions"_a = 0,
           "seq_indices"_a = 0, "rope_positions"_a = 0, "num_outputs"_a = 0, "output_rows"_a = 0,
           "next_slots"_a = 0, "num_seqs"_a = 0, "query_start_loc"_a = 0, "known_lens"_a = 0,
           "state_slots"_a = 0, "lora_slots"_a = 0, "pages"_a = Pages{}, "window_pages"_a = Pages{},
           "num_media"_a = 0, "media_width"_a = 0, "media_rows"_a = 0, "media"_a = 0);
}

// Binds the recording and the running of a forward pass.
void bind_program(nb::module_& module) {
  const auto rotary = [](Program& self, Rows out, Address frequencies, Address axes, float scale) {
    self.rotary(out, at<float>(frequencies), at<int32_t>(axes), scale);
  };
  const auto embed = [](Program& self, Rows out, Matrix table, Address places, int slot) {
    self.embed(out, table, at<int32_t>(places), slot);
  };
  nb::class_<Program>(module, "Program")
      .def(nb::init<int, int>(), "max_tokens"_a = Program::kNoLimit,
           "max_outputs"_a = Program::kNoLimit)
      .def("clear", &Program::clear)
      .def("num_ops", &Program::num_ops)
      .def("embed", embed, "out"_a, "table"_a, "places"_a = 0, "slot"_a = 0)
      .def("place_media", &Program::place_media, "x"_a, "part"_a)
      .def("select_outputs", &Program::select_outputs, "out"_a, "x"_a)
      .def("rotary", rotary, "out"_a, "frequencies"_a, "axes"_a, "scale"_a)
      .def("linear", &Program::linear, "out"_a, "x"_a, "matrix"_a, "norm"_a = Norm{},
           "gate"_a = Gate{}, "add_to_out"_a = false, "loras"_a = nb::none())
      .def("norm", &Program::norm, "out"_a, "x"_a, "norm"_a, "add_to_out"_a, "groups"_a)
      .def("scale", &Program::scale, "x"_a, "factor"_a)
      .def("soft_cap", &Program::soft_cap, "x"_a, "cap"_a)
      .def("sigmoid_gate", &Program::sigmoid_gate, "x"_a, "gates"_a)
      .def("gated", &Program::gated, "gates"_a, "ups"_a, "gate"_a)
      .def("columns", &Program::columns, "out"_a, "x"_a, "first"_a)
      .def("to_streams", &Program::to_streams, "out"_a, "x"_a, "gates"_a.none(), "add_to_out"_a)
      .def("mix_streams", &Program::mix_streams, "out"_a, "x"_a, "gates"_a)
      .def("stream_scores", &Program::stream_scores, "out"_a, "keys"_a, "queries"_a)
      .def("convolve", &Program::convolve, "out"_a, "x"_a, "layer"_a, "add_to"_a.none())
      .def("indexed_attention", &Program::indexed_attention, "out"_a, "qkv"_a, "index"_a,
           "rotary"_a, "cache"_a, "index_cache"_a, "norms"_a, "indexer"_a)
      .def("attention", &Program::attention, "out"_a, "qkv"_a, "rotary"_a, "cache"_a, "norms"_a,
           "scoring"_a)
      .def("latent_attention", &Program::latent_attention, "out"_a, "queries"_a, "latents"_a,
           "rotary"_a, "cache"_a, "norm"_a, "scale"_a)
      .def("linear_by_head", &Program::linear_by_head, "out"_a, "x"_a, "matrices"_a)
      .def("experts", &Program::experts, "out"_a, "x"_a, "logits"_a, "routing"_a, "gate_up"_a,
           "down"_a, "norm"_a, "gate"_a, "add_to_out"_a, "first_loras"_a = nb::none(),
           "second_loras"_a = nb::none())
      .def("delta_net", &Program::delta_net, "out"_a, "x"_a, "prepared"_a, "layer"_a)
      .def("copy_rows", &Program::copy_rows, "rows"_a, "cache"_a, "num_slots"_a, "to_cache"_a)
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
                             Address recent, Address masks, Address tokens, Address processed) {
    const SamplingRows rows{
        .settings = at<RowSettings>(settings),
        .entries = at<Entry>(entries),
        .recent = at<int32_t>(recent),
        .masks = at<uint32_t>(masks),
    };
    sample(pool, logits, rows, at<int32_t>(tokens), at<float>(processed));
  };
  module.def("sample", run_sample, "pool"_a, "logits"_a, "settings"_a, "entries"_a, "recent"_a,
             "masks"_a, "tokens"_a, "processed"_a = 0, WithoutGil());

  const auto run_logprobs = [](ThreadPool& pool, Logits logits, Address tokens, int count,
                               Address values, Address best_ids) {
    logprobs(pool, logits, at<int32_t>(tokens), count, at<float>(values), at<int32_t>(best_ids));
  };
  module.def("logprobs", run_logprobs, "pool"_a, "logits"_a, "tokens"_a, "count"_a, "values"_a,
             "best_ids"_a, WithoutGil());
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
  bind_lora_slots(module);
  bind_settings(module);
  bind_recurrences(module);
  bind_step(module);
  bind_program(module);
  bind_sampler(module);
}
