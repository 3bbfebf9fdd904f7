#include "runtime/team.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace longstride {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Spinning covers the wait at a barrier, and yielding the host's work between two steps.
constexpr auto SPIN = 20us, YIELD = 2000us;

// A yield to another busy program costs a whole time slice, whereas a sleeper is woken ahead of it. So a thread that
// has lost its core for this long does not yield again for a while.
constexpr auto LOST_CORE = 500us, NO_YIELD = 100'000us;
thread_local Clock::time_point yields_resume;

// Another process does not wake a sleeper, which looks again after each nap.
constexpr auto FIRST_NAP = 16us, LONGEST_NAP = 1000us;

#ifdef __x86_64__
void relax() { _mm_pause(); }

// Gives every thread the same rounding, and flushes subnormal numbers, on which arithmetic can be 100 times slower.
class FloatMode {
 public:
  FloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | DENORMALS_ARE_ZERO); }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned DENORMALS_ARE_ZERO = 0x40;
  const unsigned saved_ = _mm_getcsr();
};
#elif defined(__aarch64__)
void relax() { asm volatile("isb"); }  // `yield` takes no time on most cores

class FloatMode {
 public:
  FloatMode() { asm volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(saved_) : "r"(FLUSH_TO_ZERO) : "memory"); }
  ~FloatMode() { asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory"); }

 private:
  static constexpr std::uint64_t FLUSH_TO_ZERO = 1 << 24;
  std::uint64_t saved_;
};
#else
void relax() {}
struct FloatMode {};
#endif

// Spins and then yields until `ready`. Returns false when it is time to sleep instead.
bool wait_awake(bool spin, auto ready) {
  if (ready()) return true;
  const auto start = Clock::now();
  auto now = start;
  for (; spin && now - start < SPIN; now = Clock::now()) {
    for (int i = 0; i < 32; ++i, relax()) {
      if (ready()) return true;
    }
  }
  while (now - start < YIELD && now >= yields_resume) {
    if (ready()) return true;
    std::this_thread::yield();
    const auto before = std::exchange(now, Clock::now());
    if (now - before > LOST_CORE) yields_resume = now + NO_YIELD;
  }
  return false;
}

}  // namespace

void Signal::advance() {
  value_.fetch_add(1);
  if (sleepers_.load() == 0) return;
  mutex_.lock();  // a sleeper that saw the old value is now waiting
  mutex_.unlock();
  advanced_.notify_all();
}

void Signal::wait_past(std::uint32_t seen, bool spin) {
  if (wait_awake(spin, [&] { return value() != seen; })) return;
  std::unique_lock lock(mutex_);
  sleepers_.fetch_add(1);
  advanced_.wait(lock, [&] { return value_.load() != seen; });
  sleepers_.fetch_sub(1);
}

void* Buffer::reserve(Size bytes) {
  if (bytes > size_) {
    size_ = 2 * bytes;  // what is never touched costs nothing
    lines_.reset(new Line[size_ / sizeof(Line) + 1]);
  }
  return lines_.get();
}

Team::Team(Size threads, bool crowded)
    : count_(threads), spin_(!crowded), process_(getpid()), scratch_(threads), counters_(threads) {
  try {
    for (Size index = 1; index < count_; ++index) threads_.emplace_back(&Team::serve, this, index);
  } catch (...) {
    stop();
    throw;
  }
}

Team::~Team() { stop(); }

bool Team::forked() const { return getpid() != process_; }

void Team::stop() {
  calls_ = nullptr;
  started_.advance();
  for (auto& thread : threads_) thread.join();
}

void Team::run(const std::vector<Call>& calls) {
  if (forked()) throw std::runtime_error("the CPU threads do not survive a fork; load the model after it");
  if (calls.empty()) return;
  std::lock_guard lock(turn_);
  calls_ = &calls;
  started_.advance();
  execute(0);
  if (const char* why = failure_.exchange(nullptr)) throw std::invalid_argument(why);
}

void Team::serve(Size index) {
  for (std::uint32_t seen = 0;; ++seen) {
    started_.wait_past(seen, spin_);
    if (!calls_) return;
    execute(index);
  }
}

void Team::execute(Size index) {
  [[maybe_unused]] FloatMode mode;
  Worker worker{this, index, count_};
  // The program may be freed as soon as the last barrier opens, so the loop must not look at it again.
  for (const Call *call = calls_->data(), *end = call + calls_->size(); call != end; ++call) {
    (*call)(worker);
    worker.barrier();
  }
}

void Worker::barrier() { leave(arrive()); }

Ticket Worker::arrive() {
  const std::uint32_t seen = team->passed_.value();
  if (team->arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == count) {
    team->arrived_.store(0, std::memory_order_relaxed);
    team->passed_.advance();
  }
  return Ticket{seen};
}

bool Worker::may_leave(Ticket ticket) const { return Ticket{team->passed_.value()} != ticket; }

void Worker::leave(Ticket ticket) {
  const auto seen = std::uint32_t(ticket);
  team->passed_.wait_past(seen, team->spin_);
  team->counters_[index][seen % 2].next.store(0, std::memory_order_relaxed);
}

bool Worker::wait_for(const std::uint32_t* count, std::uint32_t target, const std::uint32_t* stop) {
  const auto stopped = [&] { return __atomic_load_n(stop, __ATOMIC_RELAXED) != 0; };
  const auto ready = [&] { return std::int32_t(__atomic_load_n(count, __ATOMIC_ACQUIRE) - target) >= 0 || stopped(); };
  if (!wait_awake(team->spin_, ready)) {
    for (auto nap = FIRST_NAP; !ready(); nap = std::min(nap + nap / 8, LONGEST_NAP)) std::this_thread::sleep_for(nap);
  }
  return !stopped();
}

bool Worker::watch(const std::uint32_t* flag) {
  return wait_awake(team->spin_, [&] { return __atomic_load_n(flag, __ATOMIC_ACQUIRE) != 0; });
}

Range Worker::share(Size total) const { return {total * index / count, total * (index + 1) / count}; }

Size Worker::claim(Size owner) {
  return team->counters_[owner][team->passed_.value() % 2].next.fetch_add(1, std::memory_order_relaxed);
}

void* Worker::scratch(Size bytes) { return team->scratch_[index].reserve(bytes); }

void* Worker::shared(Size bytes) {
  if (bytes > team->shared_.size()) {
    barrier();  // every thread has now seen that it is too small
    if (index == 0) team->shared_.reserve(bytes);
    barrier();
  }
  return team->shared_.reserve(bytes);
}

void Worker::fail(const char* why) { team->failure_.store(why); }

}  // namespace longstride
