// Measures the limits of this machine, on the number of threads that its argument gives.
// It prints the read bandwidth in bytes/s, and then the peak operations/s in float32 and in int16.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define ISA native
#include "../../kernels/csrc/products.h"
#include "../../kernels/csrc/vector_math.h"
using namespace ISA;

#define UNROLL_SUMS _Pragma("GCC unroll 24")

constexpr size_t kMemoryBytes = 512 << 20;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kPageFloats = 1024;

// Inputs come from here and results go here, so that the compiler cannot drop the work.
volatile float sink = 1;

// Runs work(thread) on every thread at once. Each does `amount`, and the result is their total
// rate.
template <class Work>
double per_second(int num_threads, double amount, Work work) {
  const auto started = std::chrono::steady_clock::now();
  std::vector<std::thread> threads;
  for (int i = 0; i < num_threads; i++) {
    threads.emplace_back(work, i);
  }
  for (auto& thread : threads) {
    thread.join();
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  return num_threads * amount / elapsed.count();
}

// Returns the operations/s of add(factor, sum), which multiplies and adds `terms` in each lane.
template <class V, class Add>
double peak(int num_threads, int terms, Add add) {
  constexpr int kSums = 2 * kTileRows;
  constexpr int kTurns = 10'000'000;
  const double operations = 2.0 * kTurns * kSums * kLanes * terms;
  return per_second(num_threads, operations, [add](int /*thread*/) {
    const V factor = (V)splat(sink);
    V sums[kSums];
    UNROLL_SUMS
    for (V& sum : sums) {
      sum = (V)splat(sink);
    }
    for (int turn = 0; turn < kTurns; turn++) {
      UNROLL_SUMS
      for (V& sum : sums) {
        sum = add(factor, sum);
      }
    }
    UNROLL_SUMS
    for (V sum : sums) {
      sink = sum_lanes((Vec)sum) != 0;
    }
  });
}

// Returns the bytes/s that the threads read, each from `Streams` places in its share of `memory`.
template <int Streams>
double bandwidth(int num_threads, const float* memory, size_t floats_per_thread) {
  constexpr int kPasses = 8;
  // Streams start an eighth of a page apart, so that they use different cache sets.
  const size_t pages = floats_per_thread / Streams / kPageFloats - 1;
  const size_t length = pages * kPageFloats + kPageFloats / 8;
  const double bytes = double(sizeof(float)) * length * Streams * kPasses;
  return per_second(num_threads, bytes, [=](int thread) {
    const float* begin = memory + thread * floats_per_thread;
    const float* end = begin + length;
    Vec sums[Streams] = {};
    for (int pass = 0; pass < kPasses; pass++) {
      for (const float* at = begin; at < end; at += 2 * kLanes) {
        UNROLL
        for (int i = 0; i < Streams; i++) {
          sums[i] += load(at + i * length) + load(at + i * length + kLanes);
        }
      }
    }
    UNROLL
    for (Vec sum : sums) {
      sink = sum_lanes(sum) > 0;
    }
  });
}

// Returns the better of the bandwidths with one stream and with eight.
double best_bandwidth(int num_threads) {
  const size_t pages_per_thread = kMemoryBytes / sizeof(float) / num_threads / kPageFloats;
  const size_t floats_per_thread = pages_per_thread * kPageFloats;
  const size_t floats = num_threads * floats_per_thread;
  float* memory = static_cast<float*>(std::aligned_alloc(kHugePage, kMemoryBytes));
  madvise(memory, floats * sizeof(float), MADV_HUGEPAGE);
  std::fill_n(memory, floats, 1.f);

  const double one_stream = bandwidth<1>(num_threads, memory, floats_per_thread);
  const double eight_streams = bandwidth<8>(num_threads, memory, floats_per_thread);
  std::free(memory);
  return std::max(one_stream, eight_streams);
}

int main(int /*count*/, char** arguments) {
  const int num_threads = std::atoi(arguments[1]);
  const auto add_float32 = [](Vec x, Vec sum) {
    return mul_add(x, x, sum);
  };
  const auto add_int16 = [](Ints x, Ints sum) {
    return add_pair_products(x, sum, sum);
  };

  const double bytes = best_bandwidth(num_threads);
  const double float32 = peak<Vec>(num_threads, /*terms=*/1, add_float32);
  const double int16 = peak<Ints>(num_threads, /*terms=*/2, add_int16);
  std::printf("%g %g %g\n", bytes, float32, int16);
}
