// Copies of 16 bytes from global to shared memory by cp.async, which unlike TMA can gather. They bypass the L1 cache.
#pragma once
#include "ptx.cuh"

constexpr int COPY_BYTES = 16;

// A copy that is not `in_bounds` reads nothing, and writes zeros. It takes no L2 cache hint: with one, and a target
// that is partly in a uniform register, ptxas writes an illegal instruction.
DEVICE void start_copy(u32 target, const void* source, bool in_bounds = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(in_bounds ? COPY_BYTES : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most NUM_PENDING of the warp's committed groups of copies are still under way.
template <int NUM_PENDING>
DEVICE void wait_for_warp_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(NUM_PENDING) : "memory");
  __syncwarp();
}

// Counts as this thread's arrival once all its copies so far have landed.
DEVICE void arrive_after_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
