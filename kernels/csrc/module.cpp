// The Python bindings. Tensors arrive as addresses; the Python side checks their layout and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "delta_rule.h"
#include "program.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace ISA;

namespace {

using Address = uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T = float>
T* at(Address address) { return reinterpret_cast<T*>(address); }

// The instruction sets that this CPU runs, best first. Ask the portable module.
std::vector<std::string> supported() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // all such CPUs have F16C
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#if defined(HAS_AVX512_BF16)
  if (vnni && __builtin_cpu_supports("avx512bf16")) names.push_back("avx512_bf16");
#endif
  if (vnni) names.push_back("avx512_vnni");
  if (avx512) names.push_back("avx512");
  if (avx2) names.push_back("avx2");
#endif
  names.push_back("portable");
  return names;
}

void bind_layouts(nb::module_& m) {
  m.attr("ROW_PADDING") = kRowPadding;
  m.attr("CACHE_SLACK") = kCacheSlack;
  m.attr("HAS_BFLOAT_DOT") = kHasBFloatDot;
  m.attr("PANEL") = kPanel;
  nb::enum_<DType>(m, "DType")
      .value("float32", DType::float32)
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16)
      .value("int8", DType::int8);
  nb::class_<Rows>(m, "Rows").def("__init__", [](Rows* self, Address data, int width, int stride, bool outputs_only) {
    new (self) Rows{at(data), width, stride, outputs_only};
  });
  nb::class_<KVCache>(m, "KVCache")
      .def("__init__", [](KVCache* self, Address data, DType dtype, int blocks, int kv_heads, int block_size, int head_dim) {
        new (self) KVCache{at(data), dtype, blocks, kv_heads, block_size, head_dim};
      });
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", [](Matrix* self, DType dtype, int outputs, int inputs, bool gated) {
        new (self) Matrix{nullptr, dtype, outputs, inputs, gated};
      })
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs)
      .def("panels", &Matrix::panels)
      .def("integer_sums", &Matrix::integer_sums)
      .def("bytes", &Matrix::bytes)
      .def("column", &Matrix::column)
      .def("place", [](Matrix& self, Address data, Address scales) { self.data = at(data), self.scales = at(scales); })
      .def("fill", [](Matrix& self, int first, Address rows, int count) { self.fill(first, at(rows), count); }, WithoutGil());
}

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(nb::init<int, int>())
      .def("clear", &Program::clear)
      .def("size", &Program::size)
      .def("embed", &Program::embed)
      .def("select_outputs", &Program::select_outputs)
      .def("rotary", [](Program& self, Rows out, Address frequencies, float scale) { self.rotary(out, at(frequencies), scale); })
      .def("linear", [](Program& self, Rows out, Rows in, Matrix matrix, Address bias, Address norm, float eps, bool add) {
        self.linear(out, in, matrix, at(bias), at(norm), eps, add);
      })
      .def("attention", [](Program& self, Rows out, Rows qkv, Rows rotary, KVCache cache, Address query_norm,
                           Address key_norm, float eps, int window) {
        self.attention(out, qkv, rotary, cache, at(query_norm), at(key_norm), eps, window);
      })
      .def("run", [](Program& self, ThreadPool& pool, int first, int end, int tokens, int outputs, int seqs, int table_width,
                     Address token_ids, Address positions, Address slots, Address output_rows, Address query_starts,
                     Address block_tables, int num_media, Address media_rows, Address media) {
        self.run(pool, {tokens, outputs, seqs, table_width, pool.threads(), at<int32_t>(token_ids), at<int32_t>(positions),
                        at<int32_t>(slots), at<int32_t>(output_rows), at<int32_t>(query_starts), at<int32_t>(block_tables),
                        num_media, at<int32_t>(media_rows), at(media)}, first, end);
      }, WithoutGil());
}

void sample(ThreadPool& pool, Logits logits, Address settings, Address entries, Address recent, Address masks,
            Address tokens) {
  for_each_row(pool, logits.rows, [&](int index, LogitsRow& copy) {
    const RowSettings& row = at<RowSettings>(settings)[index];
    const uint32_t* mask = row.mask < 0 ? nullptr : at<uint32_t>(masks) + int64_t(row.mask) * ceil_div(logits.size, 32);
    at<int32_t>(tokens)[index] = kNoToken;
    if (!logits.copy_row(index, copy, mask)) return;
    copy.penalize(row, at<Entry>(entries) + row.entries_start, at<int32_t>(recent) + row.recent_start);
    at<int32_t>(tokens)[index] = copy.draw(row);
  });
}

// Leaves the outputs of a row with no token, or with broken logits, as they are.
void logprobs(ThreadPool& pool, Logits logits, Address tokens, int count, Address values, Address best_ids) {
  for_each_row(pool, logits.rows, [&](int row, LogitsRow& copy) {
    const int32_t token = at<int32_t>(tokens)[row];
    if (token < 0 || token >= logits.size || !logits.copy_row(row, copy)) return;
    copy.logprobs(token, count, at(values) + row * (count + 1), at<int32_t>(best_ids) + row * count);
  });
}

void delta_rule(ThreadPool& pool, Address inputs, Address states, Address out, Address runs, int seqs, int key_heads,
                int value_heads, int key_dim, int value_dim) {
  DeltaRule rule;
  rule.inputs = at(inputs), rule.states = at(states), rule.out = at(out), rule.runs = at<int32_t>(runs);
  rule.key_heads = key_heads, rule.value_heads = value_heads, rule.key_dim = key_dim, rule.value_dim = value_dim;
  rule.tasks = seqs * value_heads;
  pool.run({&rule});
}

}  // namespace

#define DEFINE_MODULE(name) NB_MODULE(name, m)
DEFINE_MODULE(MODULE) {
  nb::set_leak_warnings(false);  // an engine that is still open at exit is not a fault
  m.def("supported", &supported);
  nb::class_<ThreadPool>(m, "ThreadPool").def(nb::init<int>());
  bind_layouts(m);
  bind_program(m);
  nb::class_<Logits>(m, "Logits").def("__init__", [](Logits* self, Address data, DType dtype, int rows, int size, int64_t stride) {
    new (self) Logits{at(data), dtype, rows, size, stride};
  });
  m.def("sample", &sample, WithoutGil());
  m.def("delta_rule", &delta_rule, WithoutGil());
  m.def("logprobs", &logprobs, WithoutGil());
}
