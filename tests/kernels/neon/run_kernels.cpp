// Runs every kernel on fixed inputs and prints the results, so that two builds can be compared.
#include <cstdio>
#include <numeric>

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

  constexpr int kBuffers = 12;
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
  program.rotary(rotary, frequencies.data(), /*axes=*/nullptr, /*scale=*/1);
  const Norm rms{.weight = norm.data(), .eps = 1e-6f};
  program.linear(qkv, embedded, matrix, rms, Gate{}, /*add_to_out=*/false);
  program.linear(activated, qkv, gated, Norm{}, Gate{}, /*add_to_out=*/false);
  program.attention(attended, qkv, rotary, cache, HeadNorms{},
                    Scoring{.softcap = 3, .sinks = norm.data()});

  // One expert, whose first matrix is the gated one.
  Matrix down{.dtype = dtype, .outputs = kWidth, .inputs = kWidth / 2};
  std::vector<float> down_scales(kWidth, kInt8Scale);
  std::vector<char> down_packed(down.bytes());
  down.data = down_packed.data();
  down.scales = down_scales.data();
  down.fill(/*first_channel=*/0, convert(weights, dtype).data(), kWidth);
  const Routing routing{
      .top_k = 1,
      .sigmoid = true,
      .normalize = false,
      .scales = norm.data(),
      .choice_bias = norm.data(),
      .num_groups = 1,
      .top_groups = 1,
  };
  const Gate gate{.slope = 1.6f, .cubic = 0.07f, .limit = 2, .offset = 1};
  program.experts(buffer(5, kWidth), embedded, buffer(6, 1), routing, {gated}, {down}, rms, gate,
                  /*add_to_out=*/false);

  // Two heads and one latent, from copies of the normalised embeddings.
  constexpr int kRank = kWidth / 2 - kHeadDim;
  std::vector<float> latents(kBlocks * kBlockSize * kWidth / 2);
  const LatentCache latent_cache{
      .data = latents.data(),
      .dtype = DType::float32,
      .num_blocks = kBlocks,
      .block_size = kBlockSize,
      .width = kWidth / 2,
      .value_dim = kRank,
  };
  program.norm(buffer(7, kWidth), embedded, rms, /*add_to_out=*/false);
  program.norm(buffer(8, kWidth), embedded, rms, /*add_to_out=*/false);
  program.latent_attention(buffer(9, 2 * kRank), buffer(7, kWidth), buffer(8, kWidth / 2), rotary,
                           latent_cache, rms, /*scale=*/0.2f);

  constexpr int kStateSize = 4096;
  std::vector<float> state(kStateSize);
  const std::vector<float> rates(1, 0.1f);
  const DeltaNet layer{
      .key_heads = 1,
      .value_heads = 1,
      .key_dim = 6,
      .value_dim = 9,
      .num_taps = 4,
      .convolution = norm.data(),
      .decay_rates = rates.data(),
      .decay_biases = rates.data(),
      .norm = rms,
      .states = state.data(),
      .num_slots = 1,
      .state_size = kStateSize,
      .history_start = 6 * 32,
      .drafts_start = kStateSize / 2,
      .count_index = kStateSize - 1,
  };
  program.delta_net(buffer(10, layer.value_width()), buffer(7, kWidth),
                    buffer(11, layer.prepared_width()), layer);

  int32_t counting[kTokens];
  std::iota(counting, counting + kTokens, 0);
  const int32_t zeros[kTokens] = {};
  const int32_t query_start_loc[] = {0, kTokens};
  const int32_t known_lens[] = {kTokens - 2};
  const Step step{
      .num_tokens = kTokens,
      .token_ids = counting,
      .positions = counting,
      .seq_indices = zeros,
      .num_seqs = 1,
      .query_start_loc = query_start_loc,
      .known_lens = known_lens,
      .state_slots = zeros,
      .pages = {.slot_mapping = counting, .table_width = kBlocks, .block_tables = counting},
  };
  program.run(pool, step);
  print(buffers);
}

// Decodes some rows of a matrix with random codes, and multiplies them by that matrix.
void run_blocks(ThreadPool& pool, Codes codes, int num_tokens) {
  constexpr int kGroup = 32;
  const int num_codes = codes == Codes::e4m3 ? 64 : 1 << bits_of(codes);  // small, and no NaN
  std::vector<uint8_t> rows(kWidth * kWidth);
  for (size_t i = 0; i < rows.size(); i++) {
    rows[i] = mix(i) % num_codes;
  }

  const bool has_mins = codes == Codes::bits4 || codes == Codes::bits5;
  const std::vector<float> block_scales = random_floats(kWidth, 1.f / num_codes);
  const std::vector<float> block_mins = random_floats(kWidth, 0.5f);
  const std::vector<int8_t> by_group(kWidth * kWidth / kGroup, 3);
  std::vector<float> scales(kWidth, 1.f / 8);
  Matrix matrix{
      .dtype = DType::uint8, .outputs = kWidth, .inputs = kWidth, .scales = scales.data()};
  matrix.blocks = {
      .codes = codes,
      .offset = codes == Codes::e2m1               ? kE2M1Offset
                : has_mins || codes == Codes::e4m3 ? 0
                                                   : num_codes / 2,
      .group = kGroup,
      .block = kWidth,
      .byte_inputs = false,
      .scale_dtype = DType::float32,
      .group_scales = codes == Codes::e4m3 ? nullptr : by_group.data(),
      .group_mins = has_mins ? by_group.data() : nullptr,
      .block_scales = block_scales.data(),
      .block_mins = has_mins ? block_mins.data() : nullptr,
  };
  std::vector<char> packed(matrix.bytes());
  matrix.data = packed.data();
  fill_blocks(matrix, /*first_channel=*/0, rows.data(), kWidth);

  std::vector<float> buffers(2 * kTokens * kStride);
  const Rows embedded{
      .data = &buffers[0], .width = kWidth, .stride = kStride, .outputs_only = false};
  Rows product = embedded;
  product.data += kTokens * kStride;
  Program program(/*max_tokens=*/kTokens, /*max_outputs=*/kTokens);
  program.embed(embedded, matrix);
  program.linear(product, embedded, matrix, Norm{}, Gate{}, /*add_to_out=*/false);

  int32_t counting[kTokens];
  std::iota(counting, counting + kTokens, 0);
  program.run(pool, Step{.num_tokens = num_tokens, .token_ids = counting});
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

int main() {
  ThreadPool pool(2);
  for (DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::int8}) {
    run_model(pool, dtype);
  }
  for (Codes codes :
       {Codes::bits4, Codes::bits5, Codes::bits6, Codes::bits8, Codes::e2m1, Codes::e4m3}) {
    run_blocks(pool, codes, /*num_tokens=*/1);
    run_blocks(pool, codes, kTokens);
  }
  run_sampler();
}
