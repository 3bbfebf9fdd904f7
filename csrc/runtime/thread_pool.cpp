#include "runtime/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace longstride {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Spinning covers the wait at a barrier, and yielding covers the host's work between two steps.
constexpr auto SPIN_TIME = 20us;
constexpr auto YIELD_TIME = 2000us;
constexpr int SPINS_PER_CLOCK_READ = 32;

// A yield to another busy program costs a whole time slice, whereas a sleeping thread is woken ahead of that program.
// So a thread that has had a slow yield does not yield again for a while.
constexpr auto SLOW_YIELD = 500us;
constexpr auto YIELD_BACKOFF = 100'000us;
thread_local Clock::time_point next_yield_time;

// Another process cannot wake a sleeping thread, so the thread polls, at growing intervals.
constexpr auto FIRST_POLL_INTERVAL = 16us;
constexpr auto MAX_POLL_INTERVAL = 1000us;

// FloatModeGuard gives every thread the same rounding. It also flushes subnormal numbers to zero, since arithmetic on
// them can be 100 times slower.
#ifdef __x86_64__
void cpu_relax() { _mm_pause(); }

class FloatModeGuard {
 public:
  FloatModeGuard() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | DENORMALS_ARE_ZERO); }
  ~FloatModeGuard() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned DENORMALS_ARE_ZERO = 0x40;
  const unsigned saved_ = _mm_getcsr();
};
#elif defined(__aarch64__)
void cpu_relax() { asm volatile("isb"); }  // `yield` takes no time on most cores

class FloatModeGuard {
 public:
  FloatModeGuard() { asm volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(saved_) : "r"(FLUSH_TO_ZERO) : "memory"); }
  ~FloatModeGuard() { asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory"); }

 private:
  static constexpr std::uint64_t FLUSH_TO_ZERO = 1 << 24;
  std::uint64_t saved_;
};
#else
void cpu_relax() {}
struct FloatModeGuard {};
#endif

// Spins and then yields until `is_ready()`. Returns false when it is time to sleep instead.
bool busy_wait(bool may_spin, auto is_ready) {
  if (is_ready()) return true;
  const auto start = Clock::now();
  auto now = start;

  while (may_spin && now - start < SPIN_TIME) {
    for (int i = 0; i < SPINS_PER_CLOCK_READ; ++i) {
      if (is_ready()) return true;
      cpu_relax();
    }
    now = Clock::now();
  }

  while (now - start < YIELD_TIME && now >= next_yield_time) {
    if (is_ready()) return true;
    const auto before_yield = now;
    std::this_thread::yield();
    now = Clock::now();
    if (now - before_yield > SLOW_YIELD) next_yield_time = now + YIELD_BACKOFF;
  }
  return false;
}

}  // namespace

void EventCount::increment() {
  value_.fetch_add(1);
  if (num_sleepers_.load() == 0) return;

  // Once the mutex has been free, a sleeper that saw the old value is waiting, and cannot miss the notification.
  mutex_.lock();
  mutex_.unlock();
  changed_.notify_all();
}

void EventCount::wait_for_change(std::uint32_t old_value, bool may_spin) {
  if (busy_wait(may_spin, [&] { return value() != old_value; })) return;

  std::unique_lock lock(mutex_);
  num_sleepers_.fetch_add(1);
  changed_.wait(lock, [&] { return value_.load() != old_value; });
  num_sleepers_.fetch_sub(1);
}

void* ScratchBuffer::reserve(Size num_bytes) {
  if (num_bytes > size_) {
    size_ = 2 * num_bytes;  // what is never touched costs nothing
    lines_.reset(new CacheLine[size_ / sizeof(CacheLine) + 1]);
  }
  return lines_.get();
}

ThreadPool::ThreadPool(Size num_threads, bool oversubscribed)
    : num_threads_(num_threads),
      may_spin_(!oversubscribed),
      owner_pid_(getpid()),
      thread_scratch_(num_threads),
      task_counters_(num_threads) {
  try {
    for (Size index = 1; index < num_threads_; ++index) threads_.emplace_back(&ThreadPool::thread_main, this, index);
  } catch (...) {
    stop_threads();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop_threads(); }

bool ThreadPool::is_forked() const { return getpid() != owner_pid_; }

void ThreadPool::stop_threads() {
  calls_ = nullptr;
  programs_started_.increment();
  for (auto& thread : threads_) thread.join();
}

void ThreadPool::run(const std::vector<KernelCall>& calls) {
  if (is_forked()) throw std::runtime_error("the CPU threads do not survive a fork; load the model after it");
  if (calls.empty()) return;

  std::lock_guard lock(run_mutex_);
  calls_ = &calls;
  programs_started_.increment();
  execute_calls(0);

  const char* error_message = error_message_.exchange(nullptr);
  if (error_message) throw std::invalid_argument(error_message);
}

void ThreadPool::thread_main(Size index) {
  for (std::uint32_t num_programs = 0;; ++num_programs) {
    programs_started_.wait_for_change(num_programs, may_spin_);
    if (!calls_) return;
    execute_calls(index);
  }
}

void ThreadPool::execute_calls(Size index) {
  [[maybe_unused]] FloatModeGuard float_mode;
  Worker worker{this, index, num_threads_};

  // The program may be freed as soon as the last barrier opens, so the loop must not look at `calls_` again.
  const KernelCall* const begin = calls_->data();
  const KernelCall* const end = begin + calls_->size();
  for (const KernelCall* call = begin; call != end; ++call) {
    (*call)(worker);
    worker.barrier();
  }
}

Range Worker::static_range(Size total) const {
  return {total * index / num_threads, total * (index + 1) / num_threads};
}

Size Worker::claim_task(Size owner) {
  auto& counter = pool->task_counters_[owner][pool->barriers_passed_.value() % 2];
  return counter.next.fetch_add(1, std::memory_order_relaxed);
}

void* Worker::thread_scratch(Size num_bytes) { return pool->thread_scratch_[index].reserve(num_bytes); }

void* Worker::shared_scratch(Size num_bytes) {
  if (num_bytes > pool->shared_scratch_.size()) {
    barrier();  // every thread has now seen that it is too small
    if (index == 0) pool->shared_scratch_.reserve(num_bytes);
    barrier();
  }
  return pool->shared_scratch_.reserve(num_bytes);
}

void Worker::fail(const char* message) { pool->error_message_.store(message); }

void Worker::barrier() { wait(arrive()); }

BarrierToken Worker::arrive() {
  const std::uint32_t generation = pool->barriers_passed_.value();
  const Size num_arrived = pool->num_arrived_.fetch_add(1, std::memory_order_acq_rel) + 1;
  if (num_arrived == num_threads) {
    pool->num_arrived_.store(0, std::memory_order_relaxed);
    pool->barriers_passed_.increment();
  }
  return BarrierToken{generation};
}

bool Worker::all_arrived(BarrierToken token) const { return BarrierToken{pool->barriers_passed_.value()} != token; }

void Worker::wait(BarrierToken token) {
  const auto generation = std::uint32_t(token);
  pool->barriers_passed_.wait_for_change(generation, pool->may_spin_);
  pool->task_counters_[index][generation % 2].next.store(0, std::memory_order_relaxed);
}

bool Worker::wait_for_counter(const std::uint32_t* counter, std::uint32_t target, const std::uint32_t* stop_flag) {
  const auto is_stopped = [&] { return __atomic_load_n(stop_flag, __ATOMIC_RELAXED) != 0; };
  const auto is_ready = [&] {
    const auto lead = std::int32_t(__atomic_load_n(counter, __ATOMIC_ACQUIRE) - target);  // the counter may wrap
    return lead >= 0 || is_stopped();
  };

  if (!busy_wait(pool->may_spin_, is_ready)) {
    auto interval = FIRST_POLL_INTERVAL;
    while (!is_ready()) {
      std::this_thread::sleep_for(interval);
      interval = std::min(interval + interval / 8, MAX_POLL_INTERVAL);
    }
  }
  return !is_stopped();
}

bool Worker::wait_for_flag(const std::uint32_t* flag) {
  return busy_wait(pool->may_spin_, [&] { return __atomic_load_n(flag, __ATOMIC_ACQUIRE) != 0; });
}

}  // namespace longstride
