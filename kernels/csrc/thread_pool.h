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

struct Phase {
  virtual ~Phase() = default;
  virtual void run(int task, int thread) = 0;
  // A hint, given to a thread that holds `task` while earlier phases are still finishing.
  virtual void warm(int /*task*/) {}
  int tasks = 0;
};

// Every thread must treat denormals alike, or a result would depend on which one computed it.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(0x9fc0); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

// Tasks are numbered through all phases and drawn from one counter. A task starts once those of
// earlier phases are done, so no one waits for a thread that is asleep or has lost its core.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {
    try {
      for (int i = 1; i < threads; i++) crew_->workers.emplace_back([this, i] { serve(i); });
    } catch (...) {
      dismiss();
      throw;
    }
  }

  ~ThreadPool() { dismiss(); }

  int threads() const { return threads_; }

  void run(const std::vector<Phase*>& phases) {
    std::lock_guard<std::mutex> one_caller(caller_);
    Job job{phases};
    job_ = &job;
    announce();
    work(job, 0);
    job_ = nullptr;
    spin_until([&] { return visitors_ == 0; });
  }

 private:
  struct Job {
    const std::vector<Phase*>& phases;
    alignas(kCacheLine) std::atomic<int64_t> drawn{0};
    alignas(kCacheLine) std::atomic<int64_t> done{0};
  };

  struct Crew {
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
  };

  // Long enough to bridge the Python between two steps, short enough to leave torch the cores.
  static constexpr std::chrono::microseconds kSpinBeforeSleep{500};

  template <class Condition>
  static void spin_until(Condition reached) {
    for (int spins = 0; !reached(); spins += spins < 2000) {
      if (spins == 2000) std::this_thread::yield();
#if defined(__x86_64__)
      _mm_pause();
#endif
    }
  }

  static void work(Job& job, int thread) {
    [[maybe_unused]] FlushDenormals flush;
    int64_t first = 0, ticket = job.drawn++;
    for (Phase* phase : job.phases) {
      for (; ticket < first + phase->tasks; ticket = job.drawn++) {
        if (job.done < first) {
          phase->warm(ticket - first);
          spin_until([&] { return job.done >= first; });
        }
        phase->run(ticket - first, thread);
        job.done++;
      }
      first += phase->tasks;
    }
  }

  void serve(int thread) {
    for (uint64_t seen = 0;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
      spin_until([&] { return announced_ != seen || std::chrono::steady_clock::now() > deadline; });
      if (announced_ == seen) {
        std::unique_lock<std::mutex> lock(crew_->mutex);
        crew_->wake.wait(lock, [&] { return announced_ != seen; });
      }
      seen = announced_;
      if (dismissed_) return;
      visitors_++;
      if (Job* job = job_) work(*job, thread);
      visitors_--;
    }
  }

  // A forked child has no workers, and does every task on the calling thread.
  bool forked() const { return getpid() != process_; }

  void announce() {
    if (forked()) return;
    {
      std::lock_guard<std::mutex> lock(crew_->mutex);
      announced_++;
    }
    crew_->wake.notify_all();
  }

  void dismiss() {
    if (forked()) return void(crew_.release());  // joining threads that were not copied would hang
    dismissed_ = true;
    announce();
    for (std::thread& worker : crew_->workers) worker.join();
  }

  const int threads_;
  const pid_t process_ = getpid();
  std::mutex caller_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<int> visitors_{0};
  std::atomic<uint64_t> announced_{0};
  std::atomic<bool> dismissed_{false};
  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
};

}  // namespace ISA
