// A persistent pool of threads that runs recorded programs.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "worker.h"

namespace longstride {

// A kernel bound to its arguments.
using KernelCall = std::function<void(Worker&)>;

// A counter that only grows, and that threads can wait on. They spin, then yield their core, then sleep.
class EventCount {
 public:
  std::uint32_t value() const { return value_.load(std::memory_order_acquire); }
  void increment();
  void wait_for_change(std::uint32_t old_value, bool may_spin);

 private:
  std::atomic<std::uint32_t> value_ = 0;
  std::atomic<std::uint32_t> num_sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;  // std::atomic::wait would yield before it sleeps
};

// Memory that is aligned to a cache line. It only grows, and loses its contents when it does.
class ScratchBuffer {
 public:
  Size size() const { return size_; }
  void* reserve(Size num_bytes);

 private:
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };

  std::unique_ptr<CacheLine[]> lines_;
  Size size_ = 0;
};

class ThreadPool {
 public:
  // A pool is oversubscribed if it has more threads than cores. Spinning would then keep another thread from running.
  ThreadPool(Size num_threads, bool oversubscribed);
  ~ThreadPool();

  // Runs the calls in order on every thread, with a barrier after each. The caller is thread 0. Callers take turns.
  void run(const std::vector<KernelCall>& calls);

  // Whether this process is a forked child, which has none of the threads: it can neither run the pool nor destroy it.
  bool is_forked() const;

 private:
  friend struct Worker;

  struct alignas(128) TaskCounter {
    std::atomic<Size> next = 0;
  };

  void thread_main(Size index);
  void execute_calls(Size index);
  void stop_threads();

  const Size num_threads_;
  const bool may_spin_;
  const pid_t owner_pid_;
  std::mutex run_mutex_;
  std::vector<std::thread> threads_;
  std::vector<ScratchBuffer> thread_scratch_;
  // Each thread has two counters, which alternate at each barrier, so that one is reset while the other is in use.
  std::vector<std::array<TaskCounter, 2>> task_counters_;
  ScratchBuffer shared_scratch_;
  const std::vector<KernelCall>* calls_ = nullptr;  // null tells the threads to end
  std::atomic<const char*> error_message_ = nullptr;
  alignas(128) EventCount programs_started_;
  alignas(128) EventCount barriers_passed_;
  std::atomic<Size> num_arrived_ = 0;
};

}  // namespace longstride
