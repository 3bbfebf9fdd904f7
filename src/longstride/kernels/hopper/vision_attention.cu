// A vision tower's attention, in which every patch of an image sees all the others, after FlashAttention-3.
//
// A work item is 64 queries of one head for each consumer warpgroup. A producer warp streams the head's keys and values
// through a ring, 64 patches at a time. TMA pads a head to whole k-blocks, and the last patches to a tile, with zeros.
#include "attention.cuh"

constexpr int QUERIES_PER_ITEM = NUM_CONSUMERS * WGMMA_M;

struct Queries {
  Tile parts[NUM_CONSUMERS];
};

struct Storage {
  Ring<Queries, 1> queries;
  Ring<Tile, NUM_STAGES> pages;  // K and V in turn
};

struct VisionArguments {
  u16* out;  // dense [queries, heads, head_dim]
  int first_query;
  int num_queries;
  int num_patches;
  int num_heads;
  float scale_log2;  // the softmax scale times log2(e)

  DEVICE int items_per_head() const { return ceil_div(num_queries, QUERIES_PER_ITEM); }
  DEVICE int num_items() const { return num_heads * items_per_head(); }
};

// The heads of the queries, the keys and the values are numbered in turn.
DEVICE void load_tile(Tile& tile, const TensorMap& qkv, Mbarrier& barrier, int head, int patch) {
  UNROLL
  for (int block = 0; block < HEAD_K_BLOCKS; ++block)
    tma_load_rows(tile.blocks[block], qkv, barrier, head, patch, block);
}

DEVICE void produce(Storage& storage, const TensorMap& qkv, const VisionArguments& args) {
  RingCursor<Queries, 1> queries(storage.queries);
  PageCursor pages(storage.pages);
  for (int item = blockIdx.x; item < args.num_items(); item += gridDim.x) {
    int head = item / args.items_per_head();
    int first_query = args.first_query + item % args.items_per_head() * QUERIES_PER_ITEM;
    Queries& target = queries.acquire(sizeof(Queries));
    for (int part = 0; part < NUM_CONSUMERS; ++part) {
      load_tile(target.parts[part], qkv, queries.full_barrier(), head, first_query + part * WGMMA_M);
    }
    queries.advance();

    for (int patch = 0; patch < args.num_patches; patch += PAGE_SIZE) {
      for (int kind = 1; kind <= 2; ++kind) {
        Tile& tile = pages.acquire(sizeof(Tile));
        load_tile(tile, qkv, pages.full_barrier(), kind * args.num_heads + head, patch);
        pages.advance();
      }
    }
  }
}

DEVICE void store_queries(const OnlineSoftmax& softmax, const VisionArguments& args, int head, int own_query) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    float inverse_sum = 1.0f / softmax.total(h);
    i64 query = own_query + 8 * h;
    if (query >= args.num_queries) continue;

    u32* out = reinterpret_cast<u32*>(args.out + (query * args.num_heads + head) * HEAD_DIM) + lane_index() % 4;
    UNROLL
    for (int j = 0; j < HEAD_DIM / 8; ++j) {
      out[4 * j] = pack_halves(softmax.acc[4 * j + 2 * h] * inverse_sum, softmax.acc[4 * j + 2 * h + 1] * inverse_sum);
    }
  }
}

DEVICE void consume(Storage& storage, const VisionArguments& args, int warp) {
  int warpgroup = warp / 4;
  RingCursor<Queries, 1> queries(storage.queries);
  PageCursor pages(storage.pages);
  for (int item = blockIdx.x; item < args.num_items(); item += gridDim.x) {
    OnlineSoftmax softmax;
    int keys_left = args.num_patches;
    attend(softmax, queries.wait().parts[warpgroup], pages, args.scale_log2, warpgroup, [&](Scores& scores) {
      if (keys_left > PAGE_SIZE) {
        keys_left -= PAGE_SIZE;
        return 0;
      }
      queries.release();
      queries.advance();
      apply_causal_mask(scores, {keys_left - 1, keys_left - 1});
      return PAGE_SIZE;  // the values past the last patch are zeros already
    });

    int own_query = item % args.items_per_head() * QUERIES_PER_ITEM + 16 * warp + lane_index() / 4;
    store_queries(softmax, args, item / args.items_per_head(), own_query);
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ TensorMap qkv, const VisionArguments args) {
  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    storage.queries.init(1, NUM_CONSUMER_WARPS);
    storage.pages.init(1, NUM_CONSUMER_WARPS);
  }
  __syncthreads();
  pdl_wait();

  int warp = warp_index();
  if (warp < NUM_CONSUMER_WARPS) {
    consume(storage, args, warp);
  } else if (lane_index() == 0) {
    produce(storage, qkv, args);
  }
}
