// Prints the machine's read bandwidth in bytes/s, and its peak FLOP/s in float32 and in bfloat16 (0 if it has none).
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

template <class T>
double peak(int threads) {
  constexpr int kSums = 2 * kTileRows, kTurns = 10'000'000;
  return per_second(threads, 2.0 * kTurns * kSums * kLanes * kTermsPerLane<T>, [](int) {
    Vec sums[kSums];
    UNROLL for (int i = 0; i < kSums / 2; i++) sums[i] = splat(sink), sums[kSums / 2 + i] = splat(sink);
    const Vec factor = splat(sink);
    for (int turn = 0; turn < kTurns; turn++) {
      _Pragma("GCC unroll 24") for (Vec& sum : sums) sum = add_products<T>(factor, factor, sum);
    }
    _Pragma("GCC unroll 24") for (Vec sum : sums) sink = sum_lanes(sum) > 0;
  });
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]), passes = 8;
  const size_t floats = (size_t(128) << 20) / threads / 1024 * 1024, bytes = threads * floats * 4;
  float* memory = static_cast<float*>(std::aligned_alloc(2 << 20, 512 << 20));
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::fill_n(memory, threads * floats, 1.f);
  const double bandwidth = per_second(threads, 4.0 * floats * passes, [&](int thread) {
    Vec sums[4] = {};
    for (int pass = 0; pass < passes; pass++) {
      for (const float *at = memory + thread * floats, *end = at + floats; at < end; at += 4 * kLanes) {
        UNROLL for (int i = 0; i < 4; i++) sums[i] += load(at + i * kLanes);
      }
    }
    sink = sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]) > 0;
  });
  std::printf("%g %g %g\n", bandwidth, peak<float>(threads), kHasBFloatDot ? peak<BFloat>(threads) : 0);
}
