// A vision tower's attention, in which every patch of an image sees all the others: FlashAttention with the conditional
// rescaling of FlashAttention-4.
//
// A block takes one head, and each of its warpgroups 64 queries. While one computes a softmax, the tensor cores serve
// the others. Heads of 72 fit no swizzle, so a tile of patches lies in memory as wgmma reads it unswizzled, and arrives
// in one piece. The warpgroups take turns at loading, since a producer warp would cost all others registers.
#include "eight.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int NUM_WARPS = NUM_THREADS / WARP_SIZE;
constexpr int NUM_WARPGROUPS = NUM_THREADS / WARPGROUP_SIZE;
constexpr int QUERIES_PER_BLOCK = NUM_WARPGROUPS * WGMMA_M;
constexpr int NUM_CHUNKS = HEAD_DIM / 8;
constexpr int DIM_STEPS = ceil_div(HEAD_DIM, 16);
constexpr int KEY_STEPS = TILE_PATCHES / 16;
constexpr int TILES_AHEAD = NUM_STAGES / 2;                    // the other stages let the warpgroups drift apart
constexpr float MAX_EXPONENT = IS_BFLOAT16 ? 48 : 8;           // of a score that needs no reference, in magnitude
constexpr float MAX_TILE_SUM = IS_BFLOAT16 ? 0x1p53 : 0x1p13;  // of a lane's probabilities, before sums are rescaled

// One head's queries, keys or values for some patches, in chunks of 8 dimensions.
struct alignas(128) Tile {
  uint4 chunks[NUM_CHUNKS][TILE_PATCHES];
};
constexpr int CHUNK_BYTES = sizeof(Tile) / NUM_CHUNKS;
constexpr int EIGHT_PATCHES_BYTES = 128;

// With an odd number of chunks, the scores' last step reads the values' first chunk too, and multiplies it by zero.
struct Stage {
  Tile keys;
  Tile values;
};
using Cursor = RingCursor<Stage, NUM_STAGES>;

// A warpgroup's queries. They would fit in registers, but ptxas 13.0 then gives those to the probabilities too.
struct alignas(128) Queries {
  uint4 chunks[2 * DIM_STEPS][WGMMA_M];
};

struct Storage {
  Ring<Stage, NUM_STAGES> ring;
  Queries queries[NUM_WARPGROUPS];
};

struct VisionArguments {
  const Tile* qkv;  // [3, heads, tiles], with zeros past the last patch; the queries are times scale * log2(e)
  u16* out;         // dense [queries, heads, head_dim]
  int first_query;
  int num_queries;
  int num_patches;
  int num_heads;

  DEVICE int num_tiles() const { return ceil_div(num_patches, TILE_PATCHES); }
  DEVICE const Tile* tiles(int kind, int head) const { return qkv + (kind * num_heads + head) * num_tiles(); }
};

// Element 4j + 2h + e of a thread's scores or sums belongs to its query h, and to key or dimension 8j + 2 (lane % 4) +
// e.
using Scores = float[TILE_PATCHES / 2];
using Probabilities = u32[KEY_STEPS][4];

// An online softmax that subtracts a reference score in place of the running max, so most tiles need no maximum.
//
// While the scores are moderate, the reference is zero and the subtraction is skipped: every instruction here also
// slows the tensor cores.
struct LazySoftmax {
  float acc[HEAD_DIM / 2] = {};
  float reference[2];
  float running_sum[2] = {};  // over this lane's keys
  bool has_reference;         // whether any query of the warp has a reference other than zero

  DEVICE void start(const Scores& scores) {
    UNROLL
    for (int h = 0; h < 2; ++h) {
      float maximum = find_maximum(scores, h);
      reference[h] = fabsf(maximum) > MAX_EXPONENT ? maximum : 0.0f;
    }
    has_reference = __any_sync(~0u, reference[0] != 0.0f || reference[1] != 0.0f);
  }

  // Tries a tile with the present reference. Only if a probability comes out too large does it look for the maximum.
  DEVICE void add_tile(Probabilities& probabilities, Scores& scores) {
    if (has_reference) subtract(scores, reference);
    float tile_sum[2];
    exponentiate(probabilities, tile_sum, scores);
    if (__any_sync(~0u, fmaxf(tile_sum[0], tile_sum[1]) > MAX_TILE_SUM)) {
      move_reference(scores, tile_sum);
      exponentiate(probabilities, tile_sum, scores);
    }
    UNROLL
    for (int h = 0; h < 2; ++h) running_sum[h] += tile_sum[h];
  }

  // Moves the reference to the tile's maximum, for a query that needs it. The other queries keep their bits.
  DEVICE void move_reference(Scores& scores, const float (&tile_sum)[2]) {
    float shift[2];
    UNROLL
    for (int h = 0; h < 2; ++h) {
      float maximum = find_maximum(scores, h);
      shift[h] = max_over_lanes<4>(tile_sum[h]) > MAX_TILE_SUM ? maximum : 0.0f;
      float correction = fast_exp2(-shift[h]);
      reference[h] += shift[h];
      running_sum[h] *= correction;
      UNROLL
      for (int i = 0; i < HEAD_DIM / 4; ++i) acc[i / 2 * 4 + 2 * h + i % 2] *= correction;
    }
    subtract(scores, shift);
    has_reference = true;
  }

  DEVICE static void subtract(Scores& scores, const float (&of_query)[2]) {
    UNROLL
    for (int i = 0; i < TILE_PATCHES / 2; ++i) scores[i] -= of_query[i / 2 % 2];
  }

  DEVICE static void exponentiate(Probabilities& probabilities, float (&tile_sum)[2], const Scores& scores) {
    UNROLL
    for (int i = 0; i < TILE_PATCHES / 4; ++i) {
      float first = fast_exp2(scores[2 * i]);
      float second = fast_exp2(scores[2 * i + 1]);
      tile_sum[i % 2] = i < 2 ? first + second : tile_sum[i % 2] + (first + second);
      probabilities[i / 4][i % 4] = pack_halves(first, second);
    }
  }

  DEVICE static float find_maximum(const Scores& scores, int h) {
    float maximum = NEGATIVE_INFINITY;
    UNROLL
    for (int i = 2 * h; i < TILE_PATCHES / 2; i += 4) maximum = fmaxf(maximum, fmaxf(scores[i], scores[i + 1]));
    return max_over_lanes<4>(maximum);
  }
};

// Describes an unswizzled operand, whose 8 by 8 matrices are these many bytes apart along K and along its width.
DEVICE u64 plain_descriptor(const void* operand, int k_stride, int width_stride) {
  return u64(width_stride / 16) << 32 | u64(k_stride / 16) << 16 | (shared_address(operand) & 0x3FFFF) / 16;
}

DEVICE void start_scores(Scores& scores, const Queries& queries, const Tile& keys) {
  UNROLL
  for (int step = 0; step < DIM_STEPS; ++step) {
    u64 q = plain_descriptor(&queries, sizeof(queries.chunks[0]), EIGHT_PATCHES_BYTES);
    u64 k = plain_descriptor(&keys, CHUNK_BYTES, EIGHT_PATCHES_BYTES);
    q = advance_descriptor(q, step * 2 * sizeof(queries.chunks[0]));
    wgmma(scores, q, advance_descriptor(k, step * 2 * CHUNK_BYTES), step > 0);
  }
}

DEVICE void start_values(float (&acc)[HEAD_DIM / 2], const Probabilities& probabilities, const Tile& values) {
  u64 descriptor = plain_descriptor(&values, EIGHT_PATCHES_BYTES, CHUNK_BYTES);
  UNROLL
  for (int step = 0; step < KEY_STEPS; ++step) {
    wgmma_transposed(acc, probabilities[step], advance_descriptor(descriptor, step * 2 * EIGHT_PATCHES_BYTES), true);
  }
}

DEVICE void mask_keys_from(Scores& scores, int num_keys) {
  UNROLL
  for (int i = 0; i < TILE_PATCHES / 2; ++i) {
    if (8 * (i / 4) + 2 * (lane_index() % 4) + i % 2 >= num_keys) scores[i] = NEGATIVE_INFINITY;
  }
}

DEVICE void load_queries(Queries& queries, const VisionArguments& args, int head, int first_query) {
  int row = threadIdx.x % WGMMA_M;
  int patch = args.first_query + min(first_query + row, args.num_queries - 1);
  const Tile& tile = args.tiles(0, head)[patch / TILE_PATCHES];
  UNROLL
  for (int step = 0; step < DIM_STEPS; ++step) {
    int chunk = 2 * step + threadIdx.x / WGMMA_M % 2;
    queries.chunks[chunk][row] = chunk < NUM_CHUNKS ? tile.chunks[chunk][patch % TILE_PATCHES] : make_uint4(0, 0, 0, 0);
  }
  fence_async_proxy();
}

DEVICE void load_tile(Ring<Stage, NUM_STAGES>& ring, const VisionArguments& args, int head, int tile) {
  if (tile >= args.num_tiles() || lane_index() != 0) return;
  Stage& stage = ring.stages[tile % NUM_STAGES];
  Mbarrier& full = ring.full[tile % NUM_STAGES];
  ring.empty[tile % NUM_STAGES].wait(tile / NUM_STAGES % 2 ^ 1);
  full.arrive_and_expect(sizeof(Stage));
  tma_load_bytes(&stage.keys, args.tiles(1, head) + tile, sizeof(Tile), full, EVICT_NORMAL);
  tma_load_bytes(&stage.values, args.tiles(2, head) + tile, sizeof(Tile), full, EVICT_NORMAL);
}

DEVICE void store_queries(const LazySoftmax& softmax, const VisionArguments& args, int head, int own_query) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    float inverse_sum = 1.0f / sum_over_lanes<4>(softmax.running_sum[h]);
    i64 query = own_query + 8 * h;
    if (query >= args.num_queries) continue;

    u32* out = reinterpret_cast<u32*>(args.out + (query * args.num_heads + head) * HEAD_DIM) + lane_index() % 4;
    UNROLL
    for (int j = 0; j < NUM_CHUNKS; ++j) {
      out[4 * j] = pack_halves(softmax.acc[4 * j + 2 * h] * inverse_sum, softmax.acc[4 * j + 2 * h + 1] * inverse_sum);
    }
  }
}

// Staggers the warpgroups' starts, so that one's softmax overlaps another's wgmmas.
DEVICE void wait_for_start(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup), "n"(2 * WARPGROUP_SIZE) : "memory");
}

DEVICE void allow_start(int warpgroup) {
  asm volatile("bar.arrive %0, %1;" ::"r"(warpgroup), "n"(2 * WARPGROUP_SIZE) : "memory");
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1) KERNEL_NAME(const VisionArguments args) {
  Storage& storage = shared_storage<Storage>();
  int warp = warp_index();
  int warpgroup = warp / 4;
  int blocks_per_head = ceil_div(args.num_queries, QUERIES_PER_BLOCK);
  int head = blockIdx.x / blocks_per_head;
  int first_query = blockIdx.x % blocks_per_head * QUERIES_PER_BLOCK + warpgroup * WGMMA_M;
  Queries& queries = storage.queries[warpgroup];
  pdl_wait();

  if (threadIdx.x == 0) {
    storage.ring.init(1, NUM_WARPS);
    fence_async_proxy();
    for (int tile = 0; tile < TILES_AHEAD; ++tile) load_tile(storage.ring, args, head, tile);
  }
  load_queries(queries, args, head, first_query);
  __syncthreads();

  LazySoftmax softmax;
  Scores scores;
  Probabilities probabilities;
  Cursor current(storage.ring);
  const Stage* stage = &current.wait();
  if (warpgroup > 0) wait_for_start(warpgroup);
  wgmma_fence();
  start_scores(scores, queries, stage->keys);
  wgmma_commit_and_wait();
  pin_registers(scores);
  mask_keys_from(scores, args.num_patches);
  softmax.start(scores);
  pin_registers(softmax.reference);
  if (warpgroup < NUM_WARPGROUPS - 1) allow_start(warpgroup + 1);

  // Each pass multiplies a tile's values, and the next tile's keys. The last multiplies its own keys again, in vain.
  for (int tile = 0; tile < args.num_tiles(); ++tile) {
    bool is_last = tile == args.num_tiles() - 1;
    if (is_last) mask_keys_from(scores, args.num_patches - tile * TILE_PATCHES);
    softmax.add_tile(probabilities, scores);

    Cursor earlier = current;
    const Tile& values = stage->values;
    if (!is_last) current.advance();
    stage = &current.wait();
    pin_registers(softmax.acc);
    pin_registers(probabilities);
    wgmma_fence();
    start_scores(scores, queries, stage->keys);
    start_values(softmax.acc, probabilities, values);
    wgmma_commit();

    if (warp == 4 * (tile % NUM_WARPGROUPS)) load_tile(storage.ring, args, head, tile + TILES_AHEAD);
    __syncwarp();
    wgmma_wait();
    pin_registers(scores);
    pin_registers(softmax.acc);
    earlier.release();
  }
  store_queries(softmax, args, head, first_query + 16 * (warp % 4) + lane_index() / 4);
}
