// Causal prefill attention over a paged KV cache, after FlashAttention-3 (arXiv:2407.08608).
//
// A work item is one chunk of up to 64 tokens, which ends at the end of a page at the latest, in a few query heads that
// share a KV head. Each head has a consumer warpgroup, and one's softmax runs beside the others' wgmmas. A producer
// warp streams the slot's K and V pages through a ring by TMA. An FP8 cache's pages arrive in a ring of their own, and
// three more warps convert them to float16.
//
// A token reads its keys a page at a time, in order, so its bits do not depend on the chunk or the batch.
#include "attention.cuh"
#include "attention_shape.cuh"
#include "block_mask.cuh"

constexpr int HEADS_PER_ITEM = NUM_CONSUMERS / NUM_SLICES;
constexpr int ITEMS_PER_GROUP = ceil_div(GROUP_SIZE, HEADS_PER_ITEM);  // the last may leave consumers idle
constexpr int ITEMS_PER_CHUNK = NUM_KV_HEADS * ITEMS_PER_GROUP;
constexpr int NUM_CONVERTER_WARPS = 3;

struct Queries {
  HeadTiles heads[HEADS_PER_ITEM];
};

#if NUM_FP8_STAGES
using CacheTile = Fp8Page<SLICE_DIM>;
constexpr int NUM_CACHE_STAGES = NUM_FP8_STAGES;
#else
using CacheTile = Tile;
constexpr int NUM_CACHE_STAGES = NUM_STAGES;
#endif

using QueryCursor = RingCursor<Queries, NUM_QUERY_STAGES>;
using CacheCursor = RingCursor<CacheTile, NUM_CACHE_STAGES>;

struct Storage {
  Ring<Queries, NUM_QUERY_STAGES> queries;
  Ring<Tile, NUM_STAGES> pages;  // K and V in turn
#if NUM_FP8_STAGES
  Ring<CacheTile, NUM_FP8_STAGES> fp8_pages;
  DEVICE auto& cache_ring() { return fp8_pages; }
#else
  DEVICE auto& cache_ring() { return pages; }
#endif
};

struct AttentionArguments {
  AttentionOutput out;
  WorkList chunks;
  const int* page_table;
  int page_table_stride;
  float scale_log2;  // the softmax scale, times log2(e) and an FP8 cache's key scale
  float value_scale;
  const u32* block_masks;  // or null
};

struct WorkItem {
  int token;     // the first one's index in the step
  int position;  // and in its sequence
  int length;
  int slot;
  int kv_head;
  int offset_in_group;  // of the first head

  DEVICE int head() const { return kv_head * GROUP_SIZE + offset_in_group; }
  DEVICE bool is_past_masks() const { return IS_SPARSE && position >= NUM_MASK_PAGES * PAGE_SIZE; }
  DEVICE int first_page() const { return first_visible_page(position); }
  DEVICE int num_pages() const { return position / PAGE_SIZE + 1 - first_page(); }
};

// The last chunks, which read the most keys, come first.
DEVICE WorkItem work_item(const AttentionArguments& args, int index) {
  Span chunk = args.chunks[args.chunks.size() - 1 - index / ITEMS_PER_CHUNK];
  int position = chunk.position();
  int length = chunk_length(position, chunk.num_remaining());
  int kv_head = index / ITEMS_PER_GROUP % NUM_KV_HEADS;
  return {chunk.first_token(), position, length, chunk.slot(), kv_head, index % ITEMS_PER_GROUP * HEADS_PER_ITEM};
}

// The block's work item in a round. Rounds run forwards and backwards in turn, which evens out the blocks' work.
DEVICE int item_index(int round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

DEVICE void produce(Storage& storage, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                    const AttentionArguments& args, int num_items) {
  constexpr int TILE_K_BLOCKS = sizeof(CacheTile) / (PAGE_SIZE * K_BLOCK_BYTES);
  QueryCursor queries(storage.queries);
  CacheCursor pages(storage.cache_ring());
  for (int round = 0; item_index(round) < num_items; ++round) {
    WorkItem item = work_item(args, item_index(round));
    if (item.is_past_masks()) continue;
    const int* page_table = args.page_table + i64(item.slot) * args.page_table_stride + item.first_page();
    int page = __ldcg(page_table);

    Queries& target = queries.acquire(sizeof(Queries));
    tma_load_swizzled(&target, q, queries.full_barrier(), item.token, item.head() * HEAD_K_BLOCKS);
    queries.advance();

    for (int index = 0; index < item.num_pages(); ++index) {
      int row = (page * NUM_KV_HEADS + item.kv_head) * PAGE_SIZE;
      if (index + 1 < item.num_pages()) page = __ldcg(page_table + index + 1);
      UNROLL
      for (int tile = 0; tile < TILES_PER_PAGE; ++tile) {
        CacheTile& stage = pages.acquire(sizeof(CacheTile));
        int k_block = tile % NUM_SLICES * TILE_K_BLOCKS;
        tma_load_swizzled(&stage, tile < NUM_SLICES ? k : v, pages.full_barrier(), row, k_block);
        pages.advance();
      }
    }
  }
}

#if NUM_FP8_STAGES
DEVICE uint4 eight_to_float16(u32 low, u32 high) {
  return {fp8_pair_to_float16(low), fp8_pair_to_float16(low >> 16), fp8_pair_to_float16(high),
          fp8_pair_to_float16(high >> 16)};
}

// The warps take groups of 8 tokens in turn, and load the next group while they convert one. Eight consecutive lanes
// have one token each, which avoids bank conflicts.
DEVICE void convert_tile(Tile& target, const CacheTile& source, int converter) {
  constexpr int GROUP_STRIDE = 8 * NUM_CONVERTER_WARPS;
  constexpr int NUM_ROUNDS = ceil_div(PAGE_SIZE, GROUP_STRIDE);
  constexpr int ROUND_CHUNKS = GROUP_STRIDE * K_BLOCK_BYTES / sizeof(uint4);
  constexpr int BLOCK_CHUNKS = PAGE_SIZE * K_BLOCK_BYTES / sizeof(uint4);
  int token = 8 * converter + lane_index() % 8;
  int chunk = lane_index() / 8;
  const uint4* sources[2] = {source.chunk(token, chunk), source.chunk(token, chunk + 4)};
  uint4* targets[2] = {&target.chunk(token, 2 * chunk), &target.chunk(token, 2 * chunk + 1)};
  auto has_round = [&](int round) { return round < NUM_ROUNDS - 1 || token + round * GROUP_STRIDE < PAGE_SIZE; };

  uint4 codes[NUM_ROUNDS][SLICE_K_BLOCKS] = {};
  auto load = [&](int round) {
    UNROLL
    for (int block = 0; block < SLICE_K_BLOCKS; ++block) {
      codes[round][block] = sources[block % 2][round * ROUND_CHUNKS + block / 2 * BLOCK_CHUNKS];
    }
  };
  load(0);
  UNROLL
  for (int round = 0; round < NUM_ROUNDS && has_round(round); ++round) {
    if (round + 1 < NUM_ROUNDS && has_round(round + 1)) load(round + 1);
    UNROLL
    for (int block = 0; block < SLICE_K_BLOCKS; ++block) {
      uint4 own = codes[round][block];
      targets[0][round * ROUND_CHUNKS + block * BLOCK_CHUNKS] = eight_to_float16(own.x, own.y);
      targets[1][round * ROUND_CHUNKS + block * BLOCK_CHUNKS] = eight_to_float16(own.z, own.w);
    }
  }
}

DEVICE void convert_pages(Storage& storage, const AttentionArguments& args, int num_items, int converter) {
  CacheCursor sources(storage.fp8_pages);
  PageCursor targets(storage.pages);
  for (int round = 0; item_index(round) < num_items; ++round) {
    WorkItem item = work_item(args, item_index(round));
    if (item.is_past_masks()) continue;
    int num_tiles = item.num_pages() * TILES_PER_PAGE;
    for (int tile = 0; tile < num_tiles; ++tile) {
      const CacheTile& source = sources.wait();
      convert_tile(targets.wait_until_free(), source, converter);
      fence_async_proxy();
      targets.publish();
      targets.advance();
      sources.release();
      sources.advance();
    }
  }
}
#endif

// Converts the warpgroup's slice of bfloat16 queries to float16, in place.
DEVICE void convert_queries(HeadTiles& queries, int warpgroup) {
  uint4* chunks = reinterpret_cast<uint4*>(&queries[warpgroup % NUM_SLICES]) + threadIdx.x % WARPGROUP_SIZE;
  UNROLL
  for (int index = 0; index < WGMMA_M * CHUNKS_PER_ROW; index += WARPGROUP_SIZE) {
    uint4 pairs = chunks[index];
    chunks[index] = {bfloat16_pair_to_halves(pairs.x), bfloat16_pair_to_halves(pairs.y),
                     bfloat16_pair_to_halves(pairs.z), bfloat16_pair_to_halves(pairs.w)};
  }
  fence_async_proxy();
  sync_slices(warpgroup);
}

DEVICE void store_head(const OnlineSoftmax& softmax, const AttentionArguments& args, const WorkItem& item, int row,
                       int warpgroup) {
  int head = item.head() + warpgroup / NUM_SLICES;
  int first_dim = warpgroup % NUM_SLICES * SLICE_DIM;
  UNROLL
  for (int h = 0; h < 2; ++h) {
    float sum = softmax.total(h);
    if (row + 8 * h >= item.length) continue;

    // A sink far above every score makes the sum infinite and the output zero, which is right.
    if (args.out.sinks) sum += fast_exp2(fmaf(args.out.sinks[head], LOG2_E, -softmax.running_max[h]));
    float factor = (NUM_FP8_STAGES ? args.value_scale : 1.0f) / sum;
    i64 token = item.token + row + 8 * h;
    int quad_lane = lane_index() % 4;
    u32* out = reinterpret_cast<u32*>(args.out.head(token, head) + first_dim) + quad_lane;
    u32 gates[SLICE_DIM / 8];
    if constexpr (HAS_GATE) {
      const u16* gate = args.out.gate_of(token, head) + first_dim;
      UNROLL
      for (int j = 0; j < SLICE_DIM / 8; ++j) gates[j] = reinterpret_cast<const u32*>(gate)[4 * j + quad_lane];
    }
    UNROLL
    for (int j = 0; j < SLICE_DIM / 8; ++j) {
      float first = softmax.acc[4 * j + 2 * h] * factor;
      float second = softmax.acc[4 * j + 2 * h + 1] * factor;
      if constexpr (HAS_GATE) {
        first *= sigmoid(unpack_half<Q_IS_BFLOAT16>(gates[j], 0));
        second *= sigmoid(unpack_half<Q_IS_BFLOAT16>(gates[j], 1));
      }
      out[4 * j] = pack_halves<Q_IS_BFLOAT16>(first, second);
    }
  }
}

DEVICE void consume(Storage& storage, const AttentionArguments& args, int num_items, int warp) {
  int warpgroup = warp / 4;
  int row = 16 * (warp % 4) + lane_index() / 4;
  QueryCursor queries(storage.queries);
  PageCursor pages(storage.pages);
  for (int round = 0; item_index(round) < num_items; ++round) {
    WorkItem item = work_item(args, item_index(round));
    if (item.is_past_masks()) continue;
    int num_written = item.position % PAGE_SIZE + item.length;  // in the last page
    HeadTiles& own_queries = queries.wait().heads[warpgroup / NUM_SLICES];
    if (GROUP_SIZE % HEADS_PER_ITEM != 0 && item.offset_in_group + warpgroup >= GROUP_SIZE) {
      queries.release();
      queries.advance();
      skip_tiles(pages, item.num_pages() * TILES_PER_PAGE);
      continue;
    }
    if constexpr (Q_IS_BFLOAT16 && !IS_BFLOAT16) convert_queries(own_queries, warpgroup);

    OnlineSoftmax softmax;
    BlockMask block_mask(args.block_masks, item.token + row);
    int pages_left = item.num_pages();
    auto mask_page = [&](Scores& scores) {
      block_mask.apply(scores);
      --pages_left;
      int first_position = item.position % PAGE_SIZE + pages_left * PAGE_SIZE;  // from this page's start
      int position = first_position + row;
      if (window_cuts_page(first_position + item.length - 1)) {
        apply_window_mask(scores, {window_start(position), window_start(position + 8)});
      }
      if (pages_left > 0) return 0;

      queries.release();
      queries.advance();
      apply_causal_mask(scores, {position, position + 8});
      return num_written;
    };
    attend(softmax, own_queries, pages, args.scale_log2, warpgroup, mask_page);
    store_head(softmax, args, item, row, warpgroup);
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                const __grid_constant__ TensorMap v, const AttentionArguments args) {
  pdl_launch_dependents();
  int num_items = args.chunks.size() * ITEMS_PER_CHUNK;
  if (is_spare_block(num_items)) return;

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    storage.queries.init(1, NUM_CONSUMER_WARPS);
#if NUM_FP8_STAGES
    storage.fp8_pages.init(1, NUM_CONVERTER_WARPS);
#endif
    storage.pages.init(NUM_FP8_STAGES ? NUM_CONVERTER_WARPS : 1, NUM_CONSUMER_WARPS);
  }
  __syncthreads();
  pdl_wait();

  int warp = warp_index();
  if (warp < NUM_CONSUMER_WARPS) {
    take_consumer_registers<CONSUMER_REGISTERS>();
    consume(storage, args, num_items, warp);
  } else {
    keep_producer_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == NUM_CONSUMER_WARPS * WARP_SIZE) produce(storage, q, k, v, args, num_items);
#if NUM_FP8_STAGES
    if (warp > NUM_CONSUMER_WARPS) convert_pages(storage, args, num_items, warp - NUM_CONSUMER_WARPS - 1);
#endif
  }
}
