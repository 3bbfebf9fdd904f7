// Split-KV attention for decode rows, over a 16-bit cache that arrives by TMA as wgmma reads it.
//
// Each of two consumer warpgroups takes 64 of an item's queries. If it has no more than that, they take items in turn.
#include "attention.cuh"
#include "decode_items.cuh"

static_assert(MAX_QUERIES == NUM_CONSUMERS * WGMMA_M);
constexpr int CHUNKS_PER_ROW = HEAD_DIM / 8;  // a chunk is 16 bytes of a tile

struct Storage {
  Tile queries[NUM_CONSUMERS];
  Ring<Tile, NUM_STAGES> pages;  // K and V in turn
};

// The place of 8 dimensions of a row in a swizzled tile.
DEVICE uint4& tile_chunk(Tile& tile, int row, int chunk) {
  return reinterpret_cast<uint4*>(tile.blocks[chunk / 8][row])[chunk % 8 ^ row % 8];
}

DEVICE void produce(Storage& storage, const TensorMap& k, const TensorMap& v, const DecodeArguments& args, int count) {
  if (threadIdx.x % WARPGROUP_SIZE >= WARP_SIZE) return;
  prefetch_tensor_map(k);
  prefetch_tensor_map(v);
  RingCursor<Tile, NUM_STAGES> pages(storage.pages);
  PageStream stream(args, count);
  pdl_wait();

  for (; stream.has_page(); stream.advance()) {
    int row = stream.page() * PAGE_SIZE;
    if (lane_index() != 0) continue;
    UNROLL
    for (int is_value = 0; is_value < 2; ++is_value) {
      Tile& tile = pages.acquire(sizeof(Tile));
      tma_load_swizzled(&tile, is_value ? v : k, pages.full_barrier(), row, 0, EVICT_FIRST);
      pages.advance();
    }
  }
}

// The tile's other rows keep whatever they held.
DEVICE void load_queries(Tile& tile, const DecodeArguments& args, const ItemCursor& item, int first_query,
                         int warpgroup) {
  int num_queries = min(item.num_queries() - first_query, WGMMA_M);
  int first_token = item.row().first_token() + item.offset;
  pdl_wait();
  warpgroup_sync(warpgroup);  // every warp has finished with the last item's

  _Pragma("unroll 4") for (int index = threadIdx.x % WARPGROUP_SIZE; index < num_queries * CHUNKS_PER_ROW;
                           index += WARPGROUP_SIZE) {
    const u16* source = query_pointer(args, item, first_token, first_query + index / CHUNKS_PER_ROW);
    uint4 chunk = __ldcg(reinterpret_cast<const uint4*>(source) + index % CHUNKS_PER_ROW);
    tile_chunk(tile, index / CHUNKS_PER_ROW, index % CHUNKS_PER_ROW) = chunk;
  }
  fence_async_proxy();
  warpgroup_sync(warpgroup);
}

DEVICE void store_split(const OnlineSoftmax& softmax, const DecodeArguments& args, const ItemCursor& item,
                        int first_decode_index, int own_query) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    int query = own_query + 8 * h;
    float sum = softmax.total(h);
    if (query >= item.num_queries()) continue;

    i64 place = split_place(item, first_decode_index, query);
    float factor = args.value_scale / sum;  // if the token sees no key of this split, the merge does not read it
    float2* out = reinterpret_cast<float2*>(args.split_out + place * HEAD_DIM) + lane_index() % 4;
    UNROLL
    for (int j = 0; j < HEAD_DIM / 8; ++j) {
      out[4 * j] = {softmax.acc[4 * j + 2 * h] * factor, softmax.acc[4 * j + 2 * h + 1] * factor};
    }
    if (lane_index() % 4 == 0) args.split_lse[place] = softmax.running_max[h] + __log2f(sum);
  }
}

DEVICE void consume(Storage& storage, const DecodeArguments& args, int count, int warp) {
  int warpgroup = warp / 4;
  int first_query = WGMMA_M * warpgroup;
  RingCursor<Tile, NUM_STAGES> pages(storage.pages);
  for (ItemCursor item(args, count); item.has_item(); item.next_item(), first_query ^= WGMMA_M) {
    if (first_query >= item.num_queries()) {
      for (; item.has_page(); item.next_page()) {
        UNROLL
        for (int is_value = 0; is_value < 2; ++is_value) {
          pages.wait();
          pages.release();
          pages.advance();
        }
      }
      continue;
    }

    int first_decode_index = item.row().decode_index() + item.offset;
    load_queries(storage.queries[warpgroup], args, item, first_query, warpgroup);
    int own_query = first_query + 16 * (warp % 4) + lane_index() / 4;
    OnlineSoftmax softmax;
    attend(softmax, storage.queries[warpgroup], pages, args.scale_log2, warpgroup, [&](Scores& scores) {
      int first_position = item.position() - item.page_index * PAGE_SIZE;  // of the item's tokens, in this page
      if (first_position < PAGE_SIZE - 1) {
        apply_causal_mask(scores,
                          {first_position + own_query / GROUP_SIZE, first_position + (own_query + 8) / GROUP_SIZE});
      }
      item.next_page();
      return item.has_page() ? 0 : first_position + item.length();
    });
    store_split(softmax, args, item, first_decode_index, own_query);
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                const __grid_constant__ DecodeArguments args) {
  pdl_launch_dependents();
  int count = count_items(args);
  if (is_spare_block(count)) return;

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) storage.pages.init(1, NUM_CONSUMER_WARPS);
  __syncthreads();

  int warp = warp_index();
  if (warp < NUM_CONSUMER_WARPS) {
    take_consumer_registers<224>();
    consume(storage, args, count, warp);
  } else {
    keep_producer_registers<56>();
    produce(storage, k, v, args, count);
  }
}
