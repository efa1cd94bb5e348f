// Runs every kernel on fixed inputs and prints digests of the results, so that two builds can be
// compared.
#include <cstdio>
#include <numeric>

#include "fill.h"
#include "program.h"
#include "sampler.h"
using namespace ISA;

constexpr int kTokens = 277;  // more than a piece of attention
constexpr int kWidth = 96;
constexpr int kHeadDim = 24;
constexpr int kStride = 128;
constexpr int kBlocks = 18;
constexpr int kBlockSize = 16;
constexpr float kInt8Scale = 1.f / 512;

// Returns the next values of a fixed sequence in (-scale, scale).
std::vector<float> random_floats(int count, float scale) {
  static uint32_t counter = 0;
  std::vector<float> values(count);
  for (float& value : values) {
    value = int32_t(mix(++counter)) * 0x1p-31f * 0.99f * scale;
  }
  return values;
}

// Prints a digest of the bits of some rows. Values that would hide a difference are a failure.
void print(const std::string& name, Rows rows, int count) {
  uint32_t digest = 0;
  double size = 0;
  for (int row = 0; row < count; row++) {
    for (int i = 0; i < rows.width; i++) {
      digest = mix(digest ^ read<uint32_t>(rows[row] + i));
      size += std::abs(rows[row][i]);
    }
  }
  if (!(size > 0 && size < kInfinity)) {
    throw std::runtime_error(name + " is all zeros, or not finite");
  }
  std::printf("%s %08x\n", name.c_str(), digest);
}

// Packs all the channels of a matrix into `memory`.
void pack(ThreadPool& pool, Matrix& matrix, Scratch& memory, const void* rows) {
  memory.reserve(matrix.bytes());
  matrix.data = memory.floats();
  const int channels = matrix.outputs * (matrix.gated ? 2 : 1);
  FillMatrix phase(matrix, /*first_channel=*/0, static_cast<const uint8_t*>(rows), channels);
  pool.run({&phase});
}

// Lays out a value for each of `count` indices of each channel as [panel][index][column].
template <class T>
std::vector<T> by_panel(int count, float scale) {
  const std::vector<float> values = random_floats(kWidth * count, scale);
  std::vector<T> arranged(values.size());
  for (int channel = 0; channel < kWidth; channel++) {
    for (int i = 0; i < count; i++) {
      arranged[(channel / kPanel * count + i) * kPanel + channel % kPanel] =
          T(values[channel * count + i]);
    }
  }
  return arranged;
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
  Scratch packed[3];
  pack(pool, matrix, packed[0], convert(weights, dtype).data());

  std::vector<float> gated_scales = scales;
  Matrix gated{.dtype = dtype, .outputs = kWidth / 2, .inputs = kWidth, .gated = true};
  gated.scales = gated_scales.data();
  pack(pool, gated, packed[1], convert(weights, dtype).data());

  constexpr int kRanks = 4;
  const std::vector<float> by_rank = random_floats(kRanks * kWidth, 0.25f);
  std::vector<float> shrinking(by_rank.size());
  for (int i = 0; i < kRanks * kWidth; i++) {
    const int input = i % kWidth;
    shrinking[(input / kLanes * kRanks + i / kWidth) * kLanes + input % kLanes] = by_rank[i];
  }
  const std::vector<float> expanding = by_panel<float>(kRanks, 0.25f);
  const int32_t zeros[kTokens] = {};
  LoraSlots loras;
  loras.set(
      1, {DType::float32, kRanks, shrinking.data(), norm.data(), kRanks, zeros, expanding.data()});

  std::vector<float> pages(kBlocks * kBlockSize * 2 * kHeadDim + kCacheSlack);
  const KVCache cache{
      .data = pages.data(),
      .dtype = dtype == DType::float32 ? dtype : DType::int16,
      .num_blocks = kBlocks,
      .kv_heads = 1,
      .block_size = kBlockSize,
      .head_dim = kHeadDim,
  };

  constexpr int kBuffers = 17;
  std::vector<float> buffers(kBuffers * kTokens * kStride);
  int widths[kBuffers];
  const auto buffer = [&](int index, int width) {
    widths[index] = width;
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
  program.linear(qkv, embedded, matrix, rms, Gate{}, /*add_to_out=*/false, &loras);
  program.linear(activated, qkv, gated, Norm{}, Gate{}, /*add_to_out=*/false);
  std::vector<float> overwritten(kTokens * kStride);  // by attention, with integers
  const Rows heads{.data = overwritten.data(), .width = kWidth, .stride = kStride};
  program.norm(heads, qkv, rms, /*add_to_out=*/false);
  program.attention(attended, heads, rotary, cache, HeadNorms{},
                    Scoring{.softcap = 3, .sinks = norm.data()});

  // Like experts, whose first matrix is the gated one.
  constexpr int kExperts = kWidth / 2;
  Matrix down{.dtype = dtype, .outputs = kWidth, .inputs = kWidth / 2};
  std::vector<float> down_scales(kWidth, kInt8Scale);
  down.scales = down_scales.data();
  pack(pool, down, packed[2], convert(weights, dtype).data());
  const Routing routing{
      .top_k = 2,
      .sigmoid = dtype == DType::int8,
      .normalize = true,
      .scales = norm.data(),
      .choice_bias = norm.data(),
      .num_groups = 1,
      .top_groups = 1,
  };
  const Gate gate{.slope = 1.6f, .cubic = 0.07f, .limit = 2, .offset = 1};
  program.norm(buffer(6, kExperts), activated, rms, /*add_to_out=*/false);
  program.experts(buffer(5, kWidth), embedded, buffer(6, kExperts), routing,
                  std::vector(kExperts, gated), std::vector(kExperts, down), rms, gate,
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
  Scratch state;
  state.reserve(kStateSize * sizeof(float));
  const std::vector<float> rates(1, 0.1f);
  const std::vector<float> taps = random_floats(4 * kWidth, 1);
  const DeltaNet layer{
      .key_heads = 1,
      .value_heads = 1,
      .key_dim = 6,
      .value_dim = 19,
      .convolution = {.width = 31,
                      .num_taps = 4,
                      .dilation = 1,
                      .has_silu = true,
                      .weights = taps.data(),
                      .bias = norm.data(),
                      .histories = state.floats() + 6 * 32,
                      .num_slots = 1},
      .decay_rates = rates.data(),
      .decay_biases = rates.data(),
      .norm = rms,
      .skips = dtype == DType::float16 ? rates.data() : nullptr,  // which makes it Mamba-2
      .states = state.floats(),
      .state_size = kStateSize,
      .history_start = 6 * 32,
      .drafts_start = kStateSize / 2,
      .count_index = kStateSize - 1,
  };
  program.delta_net(buffer(10, layer.value_width()), buffer(7, kWidth),
                    buffer(11, layer.prepared_width()), layer);

  // Four streams, and then two heads that attend to what three small ones choose.
  const Rows scores = buffer(12, 4);
  program.stream_scores(scores, embedded, qkv);
  program.mix_streams(buffer(13, kHeadDim), embedded, qkv);
  program.to_streams(buffer(14, kWidth), buffer(13, kHeadDim), &scores, /*add_to_out=*/false);
  program.norm(buffer(15, kWidth), qkv, rms, /*add_to_out=*/false, /*groups=*/4);
  std::vector<float> by_token(kBlocks * kBlockSize * 3 * kHeadDim);
  const auto rows_cache = [&](int first, int width) {
    const DType type = dtype == DType::float32 ? dtype : DType::float16;
    return LatentCache{
        &by_token[first * kBlocks * kBlockSize], type, kBlocks, kBlockSize, width, kHeadDim};
  };
  program.indexed_attention(buffer(16, 2 * kHeadDim), buffer(14, kWidth), buffer(15, kWidth),
                            rotary, rows_cache(0, 2 * kHeadDim), rows_cache(2 * kHeadDim, kHeadDim),
                            {norm.data(), norm.data(), false, rms.eps},
                            {.group_size = 4,
                             .top_groups = 9,
                             .query_norm = rms,
                             .key_norm = rms,
                             .frequencies = frequencies.data(),
                             .scale = 1});

  int32_t counting[kTokens];
  std::iota(counting, counting + kTokens, 0);
  int32_t ids[kTokens];
  for (uint32_t i = 0; i < kTokens; i++) {
    ids[i] = mix(i) % kWidth;
  }
  const int32_t query_start_loc[] = {0, kTokens};
  const int32_t known_lens[] = {kTokens - 2};
  const Step step{
      .num_tokens = kTokens,
      .token_ids = ids,
      .positions = counting,
      .seq_indices = zeros,
      .num_seqs = 1,
      .query_start_loc = query_start_loc,
      .known_lens = known_lens,
      .state_slots = zeros,
      .lora_slots = counting + 1,
      .pages = {.slot_mapping = counting, .table_width = kBlocks, .block_tables = counting},
  };
  program.run(pool, step);
  const char* names[kBuffers] = {
      "embed",        "rotary",           "linear with LoRA", "gated",         "attention",
      "experts",      "routing",          "latent queries",   "latents",       "latent attention",
      "DeltaNet",     "convolution",      "stream scores",    "mixed streams", "streams",
      "grouped norm", "indexed attention"};
  const std::string of_type = " of type " + std::to_string(int(dtype));
  for (int i = 0; i < kBuffers; i++) {
    print(names[i] + of_type, buffer(i, widths[i]), kTokens);
  }
  print("DeltaNet's state" + of_type, {state.floats(), kStateSize}, 1);
}

// This is one of the formats that files have.
struct Format {
  const char* name;
  int bits;
  int offset;  // with 0, it has minimums
  int group;
  int block;
  int table_step = 0;
};

constexpr Format kFormats[] = {
    {"Q2_K", 2, 0, 16, 256},  {"Q3_K", 3, 4, 16, 256},        {"Q4_0", 4, 8, 32, 32},
    {"Q4_K", 4, 0, 32, 256},  {"Q5_0", 5, 16, 32, 32},        {"Q5_K", 5, 0, 32, 256},
    {"Q6_K", 6, 32, 16, 256}, {"Q8_0", 8, 128, 32, 32},       {"IQ4_XS", 4, 127, 32, 256, 16},
    {"AWQ", 4, 0, 128, 128},  {"IQ2_XS", 3, 43, 16, 256, 12}, {"NVFP4", 4, 12, 16, 16, 2},
    {"mixed", 8, 0, 16, 16},  {"FP8", 8, 0, 128, 128},
};

// Decodes some rows of a matrix with random codes, and multiplies them by that matrix.
void run_blocks(ThreadPool& pool, Format format, int num_tokens, bool byte_inputs) {
  constexpr int kInputs = 544;
  const bool is_e4m3 = format.name == std::string("FP8");
  std::vector<uint8_t> rows(kWidth * kInputs);
  for (uint32_t i = 0; i < rows.size(); i++) {
    rows[i] = mix(i) % (is_e4m3 ? 127 : 1 << format.bits);
  }

  const int num_blocks = ceil_div(kInputs, format.block);
  const int group = std::min(format.group, kSlabInputs);
  const int num_pairs = ceil_div(kInputs, 2 * group);
  const std::vector<float> block_scales = by_panel<float>(num_blocks, 0.1f);
  const std::vector<float> block_mins = by_panel<float>(num_blocks, 0.5f);
  const std::vector<int16_t> group_scales = by_panel<int16_t>(num_pairs, 32768);
  const std::vector<int16_t> group_mins = by_panel<int16_t>(num_pairs, 32768);
  std::vector<float> scales = random_floats(kWidth, 1);
  const bool has_mins = format.offset == 0 && !is_e4m3;
  Matrix matrix{
      .dtype = DType::uint8, .outputs = kWidth, .inputs = kInputs, .scales = scales.data()};
  matrix.blocks = {
      .bits = format.bits,
      .is_e4m3 = is_e4m3,
      .has_table = format.table_step > 0,
      .table = {},
      .offset = format.offset,
      .group = group,
      .block = format.block,
      .byte_inputs = byte_inputs,
      .scale_dtype = DType::float32,
      .group_scales = format.group < format.block ? (const int8_t*)group_scales.data() : nullptr,
      .group_mins = has_mins ? (const int8_t*)group_mins.data() : nullptr,
      .block_scales = block_scales.data(),
      .block_mins = has_mins ? block_mins.data() : nullptr,
  };
  for (int code = 0; format.table_step && code < 1 << format.bits; code++) {
    matrix.blocks.table[code] = code * format.table_step;
  }
  Scratch packed;
  pack(pool, matrix, packed, rows.data());

  std::vector<float> buffers(num_tokens * (kInputs + kStride));
  const Rows embedded{.data = &buffers[0], .width = kInputs, .stride = kInputs};
  const Rows product{.data = embedded[num_tokens], .width = kWidth, .stride = kStride};
  Program program(/*max_tokens=*/num_tokens, /*max_outputs=*/num_tokens);
  program.embed(embedded, matrix);
  program.linear(product, embedded, matrix, Norm{}, Gate{}, /*add_to_out=*/false);

  int32_t counting[kWidth];
  std::iota(counting, counting + kWidth, 0);
  program.run(pool, Step{.num_tokens = num_tokens, .token_ids = counting});
  print(format.name + std::string(byte_inputs ? " by bytes" : " by fine inputs"), product,
        num_tokens);
}

// Prints the tokens and logprobs that one row of logits gives at many positions, with and without a
// mask and top-k.
void run_sampler() {
  const std::vector<float> logits = random_floats(1003, 4);
  const std::vector<uint32_t> mask(ceil_div(logits.size(), kMaskWordBits), 0xfdfbf7ef);
  const Entry entries[] = {{.id = 3, .count = 2, .bias = 1.5f}, {.id = 700, .count = 0, .bias = 0}};
  const int32_t recent[] = {3, 9};
  std::vector<float> results;
  std::vector<float> processed(logits.size());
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
    const int32_t token = row.draw(settings);
    float logprobs[3];
    int32_t best[2];
    row.write_processed(settings, token, logits.size(), processed.data());
    row.read_from(processed.data(), logits.size(), nullptr);
    row.logprobs(token, 2, logprobs, best);
    results.insert(results.end(), {float(token), logprobs[0], logprobs[2], float(best[1])});
  }
  print("sampler", {results.data(), int(results.size())}, 1);
}

int main() {
  ThreadPool pool(2);
  for (DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::int8}) {
    run_model(pool, dtype);
  }
  for (const Format& format : kFormats) {
    run_blocks(pool, format, /*num_tokens=*/1, /*byte_inputs=*/true);
    run_blocks(pool, format, /*num_tokens=*/29, /*byte_inputs=*/true);
    run_blocks(pool, format, /*num_tokens=*/80, /*byte_inputs=*/false);
  }
  run_sampler();
}
