// A ring of stages in shared memory, which producer warps fill by TMA and consumer warps empty.
#pragma once
#include "ptx.cuh"

template <class Stage, int SIZE>
struct Ring {
  Stage stages[SIZE];
  Mbarrier full[SIZE];
  Mbarrier empty[SIZE];

  // One thread calls this. A stage is free again once each of `num_consumer_warps` has released it.
  DEVICE void init(int num_producers, int num_consumer_warps) {
    for (int index = 0; index < SIZE; ++index) {
      full[index].init(num_producers);
      empty[index].init(num_consumer_warps);
    }
    fence_barrier_init();
  }
};

// One producer's or consumer's place in a ring.
template <class Stage, int SIZE>
class RingCursor {
 public:
  DEVICE explicit RingCursor(Ring<Stage, SIZE>& ring) : ring_(ring) {}

  DEVICE Stage& wait_until_free() {
    ring_.empty[index_].wait(parity_ ^ 1);
    return ring_.stages[index_];
  }

  // For a producer: waits until the stage is free, and announces the bytes that it will load by TMA.
  DEVICE Stage& acquire(int num_bytes) {
    Stage& stage = wait_until_free();
    ring_.full[index_].arrive_and_expect(num_bytes);
    return stage;
  }

  // For a whole producer warp that has filled its part of the stage with ordinary stores.
  DEVICE void publish() {
    __syncwarp();
    if (lane_index() == 0) ring_.full[index_].arrive();
  }

  DEVICE Mbarrier& full_barrier() { return ring_.full[index_]; }

  // For a consumer: waits until the stage is loaded.
  DEVICE Stage& wait() {
    ring_.full[index_].wait(parity_);
    return ring_.stages[index_];
  }

  // For a whole consumer warp: frees the stage, in each of the blocks whose producers write to it.
  //
  // TMA can overtake an ordinary load that is still on its way. So each such load from the stage must have fed a
  // finished wgmma, or be followed by `fence_async_proxy`.
  template <int NUM_BLOCKS = 1>
  DEVICE void release() {
    __syncwarp();
    if constexpr (NUM_BLOCKS == 1) {
      if (lane_index() == 0) ring_.empty[index_].arrive();
    } else {
      if (lane_index() < NUM_BLOCKS) ring_.empty[index_].arrive_in_block(lane_index());
    }
  }

  DEVICE void advance() {
    if (++index_ == SIZE) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  Ring<Stage, SIZE>& ring_;
  int index_ = 0;
  int parity_ = 0;
};

// One warpgroup zeroes the last rows of a swizzled tile. They may hold NaN, which a factor of 0 would not cancel.
template <int NUM_BLOCKS, int NUM_ROWS>
DEVICE void clear_rows_from(u8 (&tile)[NUM_BLOCKS][NUM_ROWS][K_BLOCK_BYTES], int first_row, int warpgroup) {
  constexpr int CHUNKS_PER_ROW = K_BLOCK_BYTES / sizeof(uint4);
  int first_chunk = first_row * CHUNKS_PER_ROW + threadIdx.x % WARPGROUP_SIZE;
  for (int chunk = first_chunk; chunk < NUM_ROWS * CHUNKS_PER_ROW; chunk += WARPGROUP_SIZE) {
    UNROLL
    for (int block = 0; block < NUM_BLOCKS; ++block) {
      reinterpret_cast<uint4*>(tile[block])[chunk] = make_uint4(0, 0, 0, 0);
    }
  }
  fence_async_proxy();
  warpgroup_sync(warpgroup);
}

// The block's dynamic shared memory, which is aligned as the swizzle needs since no kernel has any other.
template <class Storage>
DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= SHARED_BYTES, "the launch gives too little shared memory");
  extern __shared__ __align__(1024) u8 shared_memory[];
  return *reinterpret_cast<Storage*>(shared_memory);
}
