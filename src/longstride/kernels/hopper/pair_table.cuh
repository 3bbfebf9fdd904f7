// A codebook in shared memory, which gives a pair of codes for one load, as in FLUTE (arXiv:2407.10960).
//
// An entry has ENTRY_PAIRS pairs, of which a lane wants pair lane % ENTRY_PAIRS. Its row of the table repeats them, up
// to once for each bank, so that lanes with different entries seldom or never wait for each other. A dot-product
// instruction takes the index out of its word and makes the address, all at once.
#pragma once
#include "pipeline.cuh"

constexpr u32 TABLE_ROW_BYTES = ROW_PAIRS * sizeof(u32);

// Each code is a sign and a magnitude, as in a subnormal bfloat16.
__device__ const u32 PAIRS[] = {TABLE_PAIRS};

// The table ends the block's shared memory.
DEVICE u8* pair_table() { return &shared_storage<u8>() + SHARED_BYTES - TABLE_BYTES; }

// The block's first NUM_FILLERS threads call this before their first lookup.
template <int NUM_FILLERS>
DEVICE void fill_pair_table() {
  _Pragma("unroll 8") for (int round = 0; round < ceil_div(TABLE_BYTES, sizeof(uint4) * NUM_FILLERS); ++round) {
    u32 chunk = min(round * NUM_FILLERS + threadIdx.x, u32(TABLE_BYTES / sizeof(uint4) - 1));
    u32 pairs[4];
    UNROLL
    for (u32 i = 0; i < 4; ++i) pairs[i] = PAIRS[(4 * chunk + i) / ROW_PAIRS * ENTRY_PAIRS + i % ENTRY_PAIRS];
    reinterpret_cast<uint4*>(pair_table())[chunk] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  }
  asm volatile("bar.sync 1, %0;" ::"n"(NUM_FILLERS) : "memory");
}

DEVICE u32 own_table_column() { return shared_address(pair_table()) + lane_index() % ROW_PAIRS * sizeof(u32); }

DEVICE u32 load_pair(u32 address) {
  u32 pair;
  asm("ld.shared.u32 %0, [%1];" : "=r"(pair) : "r"(address));
  return pair;
}

// Looks up one of a word's four bytes.
DEVICE u32 look_up_byte(u32 indices, int byte) {
  u32 address;
  asm("dp4a.u32.u32 %0, %1, %2, %3;"
      : "=r"(address)
      : "r"(indices), "r"(TABLE_ROW_BYTES << 8 * byte), "r"(own_table_column()));
  return load_pair(address);
}

// Looks up one of a word's two halves.
DEVICE u32 look_up_half(u32 indices, int half) {
  u32 address;
  asm("dp2a.lo.u32.u32 %0, %1, %2, %3;"
      : "=r"(address)
      : "r"(indices), "r"(TABLE_ROW_BYTES << 8 * half), "r"(own_table_column()));
  return load_pair(address);
}
