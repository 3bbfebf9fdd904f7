// Split-KV attention for decode rows, over a 16-bit cache that arrives by TMA as wgmma reads it.
//
// A consumer warpgroup takes 64 of an item's queries. If there are two and it has no more than that, they take items in
// turn. A narrow head's item is read in less time than it takes to find, so several blocks of one consumer share an SM.
#include "decode_queries.cuh"

static_assert(MAX_QUERIES == NUM_CONSUMERS / NUM_SLICES * WGMMA_M);

struct Storage {
  QueryStorage queries;
  Ring<Tile, NUM_STAGES> pages;  // K and V in turn
};

DEVICE void produce(Storage& storage, const TensorMap& k, const TensorMap& v, const DecodeArguments& args, int count) {
  if (threadIdx.x % WARPGROUP_SIZE >= WARP_SIZE) return;
  prefetch_tensor_map(k);
  prefetch_tensor_map(v);
  RingCursor<Tile, NUM_STAGES> pages(storage.pages);
  QueryCursor queries(storage.queries, 0);
  PageStream stream(args, count);
  pdl_wait();

  for (; stream.has_page(); stream.advance()) {
    if (stream.starts_item()) queries.produce(args, stream.item());
    int row = stream.page() * PAGE_SIZE;
    if (lane_index() != 0) continue;
    UNROLL
    for (int index = 0; index < TILES_PER_PAGE; ++index) {
      Tile& tile = pages.acquire(sizeof(Tile));
      int k_block = index % NUM_SLICES * SLICE_K_BLOCKS;
      tma_load_swizzled(&tile, index < NUM_SLICES ? k : v, pages.full_barrier(), row, k_block, EVICT_FIRST);
      pages.advance();
    }
  }
  queries.finish_producing();
}

DEVICE void store_split(const OnlineSoftmax& softmax, const DecodeArguments& args, const ItemCursor& item,
                        int first_decode_index, int own_query, int slice) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    int query = own_query + 8 * h;
    float sum = softmax.total(h);
    if (query >= item.num_queries()) continue;

    i64 place = split_place(item, first_decode_index, query);
    float factor = args.value_scale / sum;  // if the token sees no key of this split, the merge does not read it
    float2* out = reinterpret_cast<float2*>(args.split_out + place * HEAD_DIM + slice * SLICE_DIM) + lane_index() % 4;
    UNROLL
    for (int j = 0; j < SLICE_DIM / 8; ++j) {
      out[4 * j] = {softmax.acc[4 * j + 2 * h] * factor, softmax.acc[4 * j + 2 * h + 1] * factor};
    }
    if (lane_index() % 4 == 0 && slice == 0) args.split_lse[place] = softmax.running_max[h] + __log2f(sum);
  }
}

DEVICE int next_turn(int first_query) { return MAX_QUERIES > WGMMA_M ? first_query ^ WGMMA_M : 0; }

DEVICE void consume(Storage& storage, const DecodeArguments& args, int count, int warp) {
  int warpgroup = NUM_CONSUMERS > 1 ? warp / 4 : 0;
  QueryCursor queries(storage.queries, warpgroup);
  int first_query = warpgroup / NUM_SLICES * WGMMA_M;
  RingCursor<Tile, NUM_STAGES> pages(storage.pages);
  for (ItemCursor item(args, count); item.has_item(); item.next_item(), first_query = next_turn(first_query)) {
    if (first_query >= item.num_queries()) {
      for (; item.has_page(); item.next_page()) skip_tiles(pages, TILES_PER_PAGE);
      continue;
    }

    int first_decode_index = item.decode_index();
    const HeadTiles& tiles = queries.acquire(args, item, first_query, warpgroup);
    int own_query = first_query + 16 * (warp % 4) + lane_index() / 4;
    OnlineSoftmax softmax;
    attend(softmax, tiles, pages, args.scale_log2, warpgroup, [&](Scores& scores) {
      int first_position = item.position_in_page();
      int positions[2] = {first_position + own_query / GROUP_SIZE, first_position + (own_query + 8) / GROUP_SIZE};
      if (first_position < PAGE_SIZE - 1) apply_causal_mask(scores, positions);
      if (window_cuts_page(first_position + item.length() - 1)) {
        apply_window_mask(scores, {window_start(positions[0]), window_start(positions[1])});
      }
      item.next_page();
      return item.has_page() ? 0 : first_position + item.length();
    });
    queries.release();
    store_split(softmax, args, item, first_decode_index, own_query, warpgroup % NUM_SLICES);
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                const __grid_constant__ DecodeArguments args) {
  pdl_launch_dependents();
  int count = count_items(args);
  if (is_spare_block(count)) return;

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    storage.queries.init();
    storage.pages.init(1, NUM_CONSUMER_WARPS);
  }
  __syncthreads();

  int warp = warp_index();
  if (warp < NUM_CONSUMER_WARPS) {
    if constexpr (NUM_CONSUMERS > 1) take_consumer_registers<224>();
    consume(storage, args, count, warp);
  } else {
    if constexpr (NUM_CONSUMERS > 1) keep_producer_registers<56>();
    produce(storage, k, v, args, count);
  }
}
