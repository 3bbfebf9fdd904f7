// What the first kernel of the chunked gated delta rule hands to the second. triton/gdn/chunked.py gives the equations.
#pragma once
#include "gdn.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int HEAD_K_BLOCKS = HEAD_DIM * 2 / K_BLOCK_BYTES;
using HeadTile = u8[HEAD_K_BLOCKS][CHUNK_SIZE][K_BLOCK_BYTES];

// With G the running sum of a chunk's log decays. Each includes the factor that normalises q or k.
struct alignas(16) TokenFactors {
  float q_decay;      // exp(G[i])
  float k_decay;      // exp(G[i])
  float k_tail;       // exp(G[last] - G[i])
  float chunk_decay;  // exp(G[last]), with no such factor
};

struct ChunkArguments {
  WorkList spans;         // the chunks for the first kernel, and the rows for the second
  u16* matrices;          // [tokens, value heads, 2, CHUNK_SIZE]: a token's row of `solve` and of `scores`
  TokenFactors* factors;  // [value heads, tokens]
};

// In a 64 x 64 matrix, element 4j + 2h + e of a thread is row 16 * warp + lane / 4 + 8h, and this column.
using ChunkMatrix = float[CHUNK_SIZE / 2];
DEVICE int column_of(int element) { return 8 * (element / 4) + 2 * (lane_index() % 4) + element % 2; }

// Where the MMA of this index finds its 16 dimensions in a tile.
DEVICE constexpr int head_offset(int mma) {
  return mma / MMAS_PER_K_BLOCK * CHUNK_SIZE * K_BLOCK_BYTES + mma % MMAS_PER_K_BLOCK * MMA_K_BYTES;
}
