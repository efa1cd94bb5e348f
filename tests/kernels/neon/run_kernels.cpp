// Runs every kernel on fixed inputs and prints the results, so that two builds can be compared.
#include <cstdio>

#include "delta_rule.h"
#include "program.h"
#include "sampler.h"
using namespace ISA;

constexpr int kTokens = 29, kWidth = 96, kHeadDim = 24, kStride = 128;

std::vector<float> random_floats(int count, float scale) {
  static uint32_t turn = 0;
  std::vector<float> values(count);
  for (float& value : values) value = (mix(++turn) % 255 - 127.f) / 128 * scale;  // exact in every weight type
  return values;
}

void print(const std::vector<float>& values) {
  for (float value : values) std::printf("%g\n", value);
}

void run_model(ThreadPool& pool, DType dtype) {
  const std::vector<float> weights = random_floats(kWidth * kWidth, 0.25f), norm = random_floats(kWidth, 1);
  std::vector<float> scales(kWidth, 1.f / 512), frequencies = random_floats(kHeadDim / 2, 1);
  Matrix matrix{nullptr, dtype, kWidth, kWidth, false, scales.data()};
  std::vector<char> stored(4 * weights.size()), packed(matrix.bytes());
  for (size_t i = 0; i < weights.size(); i++) {
    if (dtype == DType::float32) reinterpret_cast<float*>(stored.data())[i] = weights[i];
    if (dtype == DType::float16) store_first(reinterpret_cast<Half*>(stored.data()) + i, splat(weights[i]), 1);
    if (dtype == DType::bfloat16) reinterpret_cast<uint16_t*>(stored.data())[i] = read<uint32_t>(&weights[i]) >> 16;
    if (dtype == DType::int8) stored[i] = int8_t(weights[i] * 512);
  }
  matrix.data = packed.data();
  matrix.fill(0, stored.data(), kWidth);
  Matrix gated = matrix;
  gated.outputs = kWidth / 2, gated.gated = true;

  std::vector<float> buffers(5 * kTokens * kStride);
  std::vector<Half> cache(2 * 16 * 2 * kHeadDim + kCacheSlack);
  const auto rows = [&](int index, int width) { return Rows{&buffers[index * kTokens * kStride], width, kStride, false}; };
  Program program(kTokens, kTokens);
  program.embed(rows(0, kWidth), matrix);
  program.rotary(rows(1, kHeadDim), frequencies.data(), 1);
  program.linear(rows(2, kWidth), rows(0, kWidth), matrix, nullptr, norm.data(), 1e-6f, false);
  program.linear(rows(3, kWidth / 2), rows(2, kWidth), gated, nullptr, nullptr, 0, false);
  const KVCache pages{cache.data(), DType::float16, 2, 1, 16, kHeadDim};
  program.attention(rows(4, 2 * kHeadDim), rows(2, kWidth), rows(1, kHeadDim), pages, nullptr, nullptr, 0, 0);
  int32_t indices[kTokens];
  for (int i = 0; i < kTokens; i++) indices[i] = i;
  const int32_t starts[] = {0, kTokens};
  program.run(pool, {kTokens, 0, 1, 2, pool.threads(), indices, indices, indices, nullptr, starts, indices});
  print(buffers);
}

int main() {
  ThreadPool pool(2);
  for (DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::int8}) run_model(pool, dtype);

  const std::vector<float> logits = random_floats(1003, 4), inputs = random_floats(5 * 23, 0.5f);
  const std::vector<uint32_t> mask(32, 0xfdfbf7ef);
  const Entry entries[] = {{3, 2, 1.5f}, {700, 0, 0}};
  const int32_t recent[] = {3, 9}, runs[] = {0, 5, 3, 0};
  for (uint32_t position = 0; position < 200; position++) {
    const RowSettings row{1.3f, -5, 0.81f, 1.5f, 0.5f, 0.1f, int(position % 3 * 40), 7, 11, position, 0, 2, 0, 2, 0};
    LogitsRow copy;
    copy.read_from(logits.data(), logits.size(), position % 2 ? mask.data() : nullptr);
    copy.penalize(row, entries, recent);
    std::printf("%d\n", copy.draw(row));
  }

  std::vector<float> state = random_floats(6 * 9, 1), out(5 * 9);
  DeltaRule rule;
  rule.inputs = inputs.data(), rule.states = state.data(), rule.out = out.data(), rule.runs = runs;
  rule.key_heads = rule.value_heads = rule.tasks = 1, rule.key_dim = 6, rule.value_dim = 9;
  pool.run({&rule});
  print(state), print(out);
}
