// Runs a list of phases, each cut into independent tasks, on a fixed set of threads.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

namespace ISA {

// A phase is a piece of work whose tasks may run in any order, on any threads.
struct Phase {
  virtual ~Phase() = default;

  // Runs one task. `thread` is the index of the calling thread in the pool.
  virtual void run(int task, int thread) = 0;

  // May prefetch for a task that this thread holds while earlier phases are still finishing.
  virtual void warm(int /*task*/) {}

  int num_tasks = 0;
};

// Makes this thread treat denormals as zero while the object lives. Every thread must treat them
// alike, or a result would depend on which one computed it.
struct FlushDenormals {
#if defined(__x86_64__)
  // This flushes denormal inputs and results, masks every exception, and rounds to nearest.
  static constexpr unsigned kControlWord = 0x9fc0;
  const unsigned saved = _mm_getcsr();

  FlushDenormals() {
    _mm_setcsr(kControlWord);
  }

  ~FlushDenormals() {
    _mm_setcsr(saved);
  }
#elif defined(__aarch64__)
  static constexpr uint64_t kControlWord = 1 << 24;  // the same, in Arm's FPCR
  uint64_t saved;

  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved));
    asm volatile("msr fpcr, %0" : : "r"(kControlWord));
  }

  ~FlushDenormals() {
    asm volatile("msr fpcr, %0" : : "r"(saved));
  }
#endif
};

// The pool shares the tasks of a job between the calling thread and its own workers.
// Tasks are numbered through all phases and drawn from one counter. A task starts once those of
// earlier phases are done, so no one waits for a thread that is asleep or has lost its core.
class ThreadPool {
 public:
  // Starts one worker fewer than `num_threads`, since the caller of `run` works too.
  explicit ThreadPool(int num_threads) : num_threads_(num_threads) {
    try {
      for (int thread = 1; thread < num_threads; thread++) {
        workers_->threads.emplace_back(&ThreadPool::serve, this, thread);
      }
    } catch (...) {
      stop_workers();
      throw;
    }
  }

  ~ThreadPool() {
    stop_workers();
  }

  // Returns the number of threads, counting the caller's.
  int num_threads() const {
    return num_threads_;
  }

  // Runs the phases in order, and returns when all their tasks are done.
  void run(const std::vector<Phase*>& phases) {
    std::lock_guard<std::mutex> one_caller(caller_mutex_);
    Job job{phases};
    job_ = &job;
    wake_workers();
    work(job, /*thread=*/0);

    // The job is on this stack, so every worker must let go of it first.
    job_ = nullptr;
    spin_until([&] {
      return busy_workers_ == 0;
    });
  }

 private:
  // A job is one call of `run`, with counts of the tasks that were drawn and that are done.
  struct Job {
    const std::vector<Phase*>& phases;
    alignas(kCacheLine) std::atomic<int64_t> drawn{0};
    alignas(kCacheLine) std::atomic<int64_t> done{0};
  };

  // This holds the worker threads and what they sleep on, which a forked child must not touch.
  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  // This is long enough to bridge the Python between two steps, and short enough to leave torch
  // the cores.
  static constexpr std::chrono::microseconds kSpinBeforeSleep{500};
  static constexpr int kSpinsBeforeYield = 2000;

  // Waits without sleeping until `reached()` is true.
  template <class Condition>
  static void spin_until(Condition reached) {
    for (int spins = 0; !reached(); spins = std::min(spins + 1, kSpinsBeforeYield)) {
      if (spins == kSpinsBeforeYield) {
        std::this_thread::yield();
      }
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
  }

  // Draws and runs tasks until the job has none left.
  static void work(Job& job, int thread) {
    [[maybe_unused]] FlushDenormals flush;
    int64_t phase_start = 0;
    int64_t ticket = job.drawn++;
    for (Phase* phase : job.phases) {
      for (; ticket < phase_start + phase->num_tasks; ticket = job.drawn++) {
        const int task = ticket - phase_start;
        if (job.done < phase_start) {
          phase->warm(task);
          spin_until([&] {
            return job.done >= phase_start;
          });
        }
        phase->run(task, thread);
        job.done++;
      }
      phase_start += phase->num_tasks;
    }
  }

  // Runs a worker: it waits to be woken and helps with the current job, until the pool stops.
  void serve(int thread) {
    uint64_t seen = 0;
    while (true) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
      spin_until([&] {
        return wakeups_ != seen || std::chrono::steady_clock::now() > deadline;
      });
      if (wakeups_ == seen) {
        std::unique_lock<std::mutex> lock(workers_->mutex);
        workers_->wake.wait(lock, [&] {
          return wakeups_ != seen;
        });
      }
      seen = wakeups_;
      if (stopping_) {
        return;
      }

      busy_workers_++;
      Job* job = job_;
      if (job) {
        work(*job, thread);
      }
      busy_workers_--;
    }
  }

  // Tells whether this is a forked child, which has no workers and does every task itself.
  bool forked() const {
    return getpid() != process_;
  }

  // Makes every worker look for a job, whether it is spinning or asleep.
  void wake_workers() {
    if (forked()) {
      return;
    }
    {
      std::lock_guard<std::mutex> lock(workers_->mutex);
      wakeups_++;
    }
    workers_->wake.notify_all();
  }

  // Ends the workers and waits for them.
  void stop_workers() {
    if (forked()) {
      // Joining threads that were not copied would hang, so they are leaked.
      static_cast<void>(workers_.release());
      return;
    }
    stopping_ = true;
    wake_workers();
    for (std::thread& worker : workers_->threads) {
      worker.join();
    }
  }

  const int num_threads_;
  const pid_t process_ = getpid();
  std::mutex caller_mutex_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<int> busy_workers_{0};
  std::atomic<uint64_t> wakeups_{0};
  std::atomic<bool> stopping_{false};
  std::unique_ptr<Workers> workers_ = std::make_unique<Workers>();
};

}  // namespace ISA
