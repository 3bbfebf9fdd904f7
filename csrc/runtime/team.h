// A persistent team of threads that runs recorded programs.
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

#include "ops.h"

namespace longstride {

using Call = std::function<void(Worker&)>;

// A count that threads wait on: they spin, then yield their core, then sleep.
class Signal {
 public:
  std::uint32_t value() const { return value_.load(std::memory_order_acquire); }
  void advance();
  void wait_past(std::uint32_t seen, bool spin);

 private:
  std::atomic<std::uint32_t> value_ = 0, sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable advanced_;  // std::atomic::wait would yield before it sleeps
};

// Memory that only grows, and loses its contents when it does.
class Buffer {
 public:
  Size size() const { return size_; }
  void* reserve(Size bytes);

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  Size size_ = 0;
};

class Team {
 public:
  // `crowded` says that there are more threads than cores, so that spinning would keep a teammate from running.
  Team(Size threads, bool crowded);
  ~Team();

  // Runs the calls in order on every thread, of which the caller is the first. Callers take turns.
  void run(const std::vector<Call>& calls);

  // Whether this is a forked child, which has none of the threads: it can neither run the team nor destroy it.
  bool forked() const;

 private:
  friend struct Worker;
  struct alignas(128) Counter {
    std::atomic<Size> next = 0;
  };

  void serve(Size index);
  void execute(Size index);
  void stop();

  const Size count_;
  const bool spin_;
  const pid_t process_;
  std::mutex turn_;
  std::vector<std::thread> threads_;
  std::vector<Buffer> scratch_;
  std::vector<std::array<Counter, 2>> counters_;  // each thread's, for before even and odd barriers
  Buffer shared_;
  const std::vector<Call>* calls_ = nullptr;  // null tells the threads to end
  std::atomic<const char*> failure_ = nullptr;
  alignas(128) Signal started_;
  alignas(128) Signal passed_;
  std::atomic<Size> arrived_ = 0;
};

}  // namespace longstride
