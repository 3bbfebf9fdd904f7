// How an item's queries reach shared memory in decode_attention.cu. The tile's other rows keep whatever they held.
//
// With NUM_QUERY_STAGES the producer copies them ahead, through a ring. Wider heads have no room for one, and their
// consumers load their own.
#pragma once
#include "async_copy.cuh"
#include "attention.cuh"
#include "decode_items.cuh"

#if NUM_QUERY_STAGES

static_assert(NUM_CONSUMERS == 1);

struct QueryStorage : Ring<HeadTiles, NUM_QUERY_STAGES> {
  DEVICE void init() { Ring::init(WARP_SIZE, NUM_CONSUMER_WARPS); }
};

class QueryCursor {
 public:
  DEVICE QueryCursor(QueryStorage& storage, int) : cursor_(storage) {}

  // For the whole producer warp.
  DEVICE void produce(const DecodeArguments& args, const ItemCursor& item) {
    Tile& tile = cursor_.wait_until_free()[0];
    for (int index = lane_index(); index < item.num_queries() * CHUNKS_PER_ROW; index += WARP_SIZE) {
      const u16* source = query_pointer(args, item, item.first_token(), index / CHUNKS_PER_ROW);
      uint4& target = tile.chunk(index / CHUNKS_PER_ROW, index % CHUNKS_PER_ROW);
      start_copy(shared_address(&target), reinterpret_cast<const uint4*>(source) + index % CHUNKS_PER_ROW);
    }
    arrive_after_copies(cursor_.full_barrier());
    cursor_.advance();
  }

  DEVICE void finish_producing() {
    commit_copies();
    wait_for_warp_copies<0>();
  }

  DEVICE const HeadTiles& acquire(const DecodeArguments&, const ItemCursor&, int, int) {
    const HeadTiles& tiles = cursor_.wait();
    fence_async_proxy();
    return tiles;
  }

  DEVICE void release() {
    cursor_.release();
    cursor_.advance();
  }

 private:
  RingCursor<HeadTiles, NUM_QUERY_STAGES> cursor_;
};

#else

struct QueryStorage {
  HeadTiles tiles[MAX_QUERIES / WGMMA_M];

  DEVICE void init() {}
};

class QueryCursor {
 public:
  DEVICE QueryCursor(QueryStorage& storage, int warpgroup) : tiles_(storage.tiles[warpgroup / NUM_SLICES]) {}

  DEVICE void produce(const DecodeArguments&, const ItemCursor&) {}
  DEVICE void finish_producing() {}

  // Loads the warpgroup's slice.
  DEVICE const HeadTiles& acquire(const DecodeArguments& args, const ItemCursor& item, int first_query, int warpgroup) {
    int num_queries = min(item.num_queries() - first_query, WGMMA_M);
    int first_token = item.first_token();
    int slice = warpgroup % NUM_SLICES;
    pdl_wait();
    sync_slices(warpgroup);  // every warp has finished with the last item's

    _Pragma("unroll 4") for (int index = threadIdx.x % WARPGROUP_SIZE; index < num_queries * CHUNKS_PER_ROW;
                             index += WARPGROUP_SIZE) {
      const u16* source = query_pointer(args, item, first_token, first_query + index / CHUNKS_PER_ROW);
      uint4 chunk = __ldcg(reinterpret_cast<const uint4*>(source + slice * SLICE_DIM) + index % CHUNKS_PER_ROW);
      tiles_[slice].chunk(index / CHUNKS_PER_ROW, index % CHUNKS_PER_ROW) = chunk;
    }
    fence_async_proxy();
    sync_slices(warpgroup);
    return tiles_;
  }

  DEVICE void release() {}

 private:
  HeadTiles& tiles_;
};

#endif
