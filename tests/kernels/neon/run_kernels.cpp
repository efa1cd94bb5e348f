// Runs every kernel on fixed inputs and prints the results, so that two builds can be compared.
#include <cstdio>
#include <numeric>

#include "delta_rule.h"
#include "program.h"
#include "sampler.h"
using namespace ISA;

constexpr int kTokens = 29;
constexpr int kWidth = 96;
constexpr int kHeadDim = 24;
constexpr int kStride = 128;
constexpr int kBlocks = 2;
constexpr int kBlockSize = 16;
constexpr float kInt8Scale = 1.f / 512;

// Returns the next values of a fixed sequence in (-scale, scale). With a scale that is a power of
// two, they are exact in every weight type.
std::vector<float> random_floats(int count, float scale) {
  static uint32_t counter = 0;
  std::vector<float> values(count);
  for (float& value : values) {
    value = (mix(++counter) % 255 - 127.f) / 128 * scale;
  }
  return values;
}

// Prints one value a line.
void print(const std::vector<float>& values) {
  for (float value : values) {
    std::printf("%g\n", value);
  }
}

// Returns the bytes of the weights in another type.
std::vector<char> convert(const std::vector<float>& weights, DType dtype) {
  std::vector<char> bytes(weights.size() * element_bytes(dtype));
  for (size_t i = 0; i < weights.size(); i++) {
    char* to = &bytes[i * element_bytes(dtype)];
    if (dtype == DType::float32) {
      *reinterpret_cast<float*>(to) = weights[i];
    } else if (dtype == DType::float16) {
      store_first(reinterpret_cast<Half*>(to), splat(weights[i]), 1);
    } else if (dtype == DType::bfloat16) {
      *reinterpret_cast<uint16_t*>(to) = read<uint32_t>(&weights[i]) >> 16;
    } else {
      *to = int8_t(weights[i] / kInt8Scale);
    }
  }
  return bytes;
}

// Runs a small forward pass with weights of one type, and prints all its activations.
void run_model(ThreadPool& pool, DType dtype) {
  const std::vector<float> weights = random_floats(kWidth * kWidth, 0.25f);
  const std::vector<float> norm = random_floats(kWidth, 1);
  const std::vector<float> frequencies = random_floats(kHeadDim / 2, 1);

  std::vector<float> scales(kWidth, kInt8Scale);
  Matrix matrix{.dtype = dtype, .outputs = kWidth, .inputs = kWidth, .scales = scales.data()};
  std::vector<char> packed(matrix.bytes());
  matrix.data = packed.data();
  matrix.fill(/*first_channel=*/0, convert(weights, dtype).data(), kWidth);

  Matrix gated = matrix;
  gated.outputs = kWidth / 2;
  gated.gated = true;

  std::vector<Half> pages(kBlocks * kBlockSize * 2 * kHeadDim + kCacheSlack);
  const KVCache cache{
      .data = pages.data(),
      .dtype = DType::float16,
      .num_blocks = kBlocks,
      .kv_heads = 1,
      .block_size = kBlockSize,
      .head_dim = kHeadDim,
  };

  constexpr int kBuffers = 5;
  std::vector<float> buffers(kBuffers * kTokens * kStride);
  const auto buffer = [&](int index, int width) {
    return Rows{
        .data = &buffers[index * kTokens * kStride],
        .width = width,
        .stride = kStride,
        .outputs_only = false,
    };
  };
  const Rows embedded = buffer(0, kWidth);
  const Rows rotary = buffer(1, kHeadDim);
  const Rows qkv = buffer(2, kWidth);
  const Rows activated = buffer(3, kWidth / 2);
  const Rows attended = buffer(4, 2 * kHeadDim);

  Program program(/*max_tokens=*/kTokens, /*max_outputs=*/kTokens);
  program.embed(embedded, matrix);
  program.rotary(rotary, frequencies.data(), /*scale=*/1);
  program.linear(qkv, embedded, matrix, /*bias=*/nullptr, norm.data(), /*eps=*/1e-6f,
                 /*add_to_out=*/false);
  program.linear(activated, qkv, gated, /*bias=*/nullptr, /*norm=*/nullptr, /*eps=*/0,
                 /*add_to_out=*/false);
  program.attention(attended, qkv, rotary, cache, /*query_norm=*/nullptr, /*key_norm=*/nullptr,
                    /*eps=*/0, /*window=*/0);

  int32_t counting[kTokens];
  std::iota(counting, counting + kTokens, 0);
  const int32_t query_start_loc[] = {0, kTokens};
  const Step step{
      .num_tokens = kTokens,
      .token_ids = counting,
      .positions = counting,
      .slot_mapping = counting,
      .num_seqs = 1,
      .query_start_loc = query_start_loc,
      .table_width = kBlocks,
      .block_tables = counting,
  };
  program.run(pool, step);
  print(buffers);
}

// Prints the tokens that one row of logits gives at many positions, with and without a mask and
// top-k.
void run_sampler() {
  const std::vector<float> logits = random_floats(1003, 4);
  const std::vector<uint32_t> mask(ceil_div(logits.size(), kMaskWordBits), 0xfdfbf7ef);
  const Entry entries[] = {{.id = 3, .count = 2, .bias = 1.5f}, {.id = 700, .count = 0, .bias = 0}};
  const int32_t recent[] = {3, 9};
  for (uint32_t position = 0; position < 200; position++) {
    const RowSettings settings{
        .inverse_temperature = 1.3f,
        .log_min_p = -5,
        .top_p = 0.81f,
        .repetition_penalty = 1.5f,
        .frequency_penalty = 0.5f,
        .presence_penalty = 0.1f,
        .top_k = int(position % 3 * 40),
        .key_low = 7,
        .key_high = 11,
        .position = position,
        .num_entries = 2,
        .num_recent = 2,
    };
    LogitsRow row;
    row.read_from(logits.data(), logits.size(), position % 2 ? mask.data() : nullptr);
    row.penalize(settings, entries, recent);
    std::printf("%d\n", row.draw(settings));
  }
}

// Runs the delta rule on one head of one sequence, and prints its state and outputs.
void run_delta_rule(ThreadPool& pool) {
  constexpr int kRows = 5;
  constexpr int kKeyDim = 6;
  constexpr int kValueDim = 9;
  constexpr int kInputWidth = 2 * kKeyDim + kValueDim + 2;

  const std::vector<float> inputs = random_floats(kRows * kInputWidth, 0.5f);
  std::vector<float> state = random_floats(kKeyDim * kValueDim, 1);
  std::vector<float> out(kRows * kValueDim);
  const DeltaRun run{.first_row = 0, .num_rows = kRows, .num_kept = 3, .state_slot = 0};
  DeltaRule rule({
      .inputs = inputs.data(),
      .states = state.data(),
      .out = out.data(),
      .runs = &run,
      .num_seqs = 1,
      .key_heads = 1,
      .value_heads = 1,
      .key_dim = kKeyDim,
      .value_dim = kValueDim,
  });
  pool.run({&rule});
  print(state);
  print(out);
}

int main() {
  ThreadPool pool(2);
  for (DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::int8}) {
    run_model(pool, dtype);
  }
  run_sampler();
  run_delta_rule(pool);
}
