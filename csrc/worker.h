// What a kernel can ask of the thread pool that runs it. Like types.h, this header holds no function bodies.
#pragma once

#include "types.h"

namespace longstride {

class ThreadPool;

// Identifies the barrier at which a thread has arrived.
enum class BarrierToken : std::uint32_t {};

// One thread of the pool. Every thread runs every op, and a barrier follows each op.
struct Worker {
  ThreadPool* pool;
  Size index;
  Size num_threads;

  // Returns this thread's even part of [0, total).
  Range static_range(Size total) const;

  // Takes 0, 1, 2, ... from the atomic counter of thread `owner`. The counters start again after each barrier.
  Size claim_task(Size owner = 0);

  // Returns this thread's own memory, which is valid until it asks again.
  void* thread_scratch(Size num_bytes);

  // Returns memory that all threads see. All of them must ask, for the same size.
  void* shared_scratch(Size num_bytes);

  // Makes the program raise once it ends. The caller skips the item at fault, and must still reach every barrier.
  void fail(const char* message);

  void barrier();

  // The barrier in two halves, for a thread that has something to do while it waits.
  BarrierToken arrive();
  bool all_arrived(BarrierToken) const;
  void wait(BarrierToken);

  // Waits until another process has raised `counter` to `target`. Returns false, at once, if `stop_flag` is set.
  bool wait_for_counter(const std::uint32_t* counter, std::uint32_t target, const std::uint32_t* stop_flag);

  // Waits until a GPU has set `flag`. Returns false if that takes longer than a thread stays awake.
  bool wait_for_flag(const std::uint32_t* flag);
};

}  // namespace longstride
