// Prints the machine's read bandwidth in bytes/s, and its peak operations/s in float32, bfloat16 (0 if it has none) and int16.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define ISA native
#include "../kernels/csrc/simd.h"
using namespace ISA;

volatile float sink = 1;

template <class Work>
double per_second(int threads, double amount, Work work) {
  const auto started = std::chrono::steady_clock::now();
  std::vector<std::thread> crew;
  for (int i = 0; i < threads; i++) crew.emplace_back(work, i);
  for (auto& thread : crew) thread.join();
  return threads * amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

template <class V, class Add>
double peak(int threads, int terms, Add add) {
  constexpr int kSums = 2 * kTileRows, kTurns = 10'000'000;
  return per_second(threads, 2.0 * kTurns * kSums * kLanes * terms, [add](int) {
    V sums[kSums], factor = (V)splat(sink);
    _Pragma("GCC unroll 24") for (V& sum : sums) sum = (V)splat(sink);
    for (int turn = 0; turn < kTurns; turn++) {
      _Pragma("GCC unroll 24") for (V& sum : sums) sum = add(factor, sum);
    }
    _Pragma("GCC unroll 24") for (V sum : sums) sink = sum_lanes((Vec)sum) != 0;
  });
}

template <int Streams>
double bandwidth(int threads, const float* memory, size_t floats) {
  constexpr int kPasses = 8;
  const size_t length = (floats / Streams / 1024 - 1) * 1024 + 128;  // so that streams use different cache sets
  return per_second(threads, 4.0 * length * Streams * kPasses, [=](int thread) {
    Vec sums[Streams] = {};
    for (int pass = 0; pass < kPasses; pass++) {
      for (const float *at = memory + thread * floats, *end = at + length; at < end; at += 2 * kLanes) {
        UNROLL for (int i = 0; i < Streams; i++) sums[i] += load(at + i * length) + load(at + i * length + kLanes);
      }
    }
    UNROLL for (Vec sum : sums) sink = sum_lanes(sum) > 0;
  });
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const size_t floats = (size_t(128) << 20) / threads / 1024 * 1024, bytes = threads * floats * 4;
  float* memory = static_cast<float*>(std::aligned_alloc(2 << 20, 512 << 20));
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::fill_n(memory, threads * floats, 1.f);
  std::printf("%g %g %g %g\n", std::max(bandwidth<1>(threads, memory, floats), bandwidth<8>(threads, memory, floats)),
              peak<Vec>(threads, 1, [](Vec x, Vec sum) { return mul_add(x, x, sum); }),
              kHasBFloatDot ? peak<Vec>(threads, 2, [](Vec x, Vec sum) { return add_products<BFloat>(x, x, sum); }) : 0,
              peak<Ints>(threads, 2, [](Ints x, Ints sum) { return add_pair_products(x, sum, sum); }));
}
