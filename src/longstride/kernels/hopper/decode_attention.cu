// Split-KV attention for decode rows, whose splits and merge are those of triton/attention/decode.py.
//
// A work item is one split of one KV head's keys, for as many tokens of a row as make 128 queries. So a verify row
// reads the cache once. If an item has at most 64 queries, the two consumer warpgroups take items in turn.
//
// A 16-bit cache arrives by TMA as wgmma reads it. An FP8 cache arrives in a ring of its own, and the producer
// warpgroup converts it to float16.
#include "attention.cuh"

constexpr int GROUP_SIZE = NUM_HEADS / NUM_KV_HEADS;
constexpr int TOKENS_PER_ITEM = NUM_CONSUMERS * WGMMA_M / GROUP_SIZE;
constexpr int PARTITION_PAGES = PARTITION_SIZE / PAGE_SIZE;
constexpr int CHUNKS_PER_ROW = HEAD_DIM / 8;  // a chunk is 16 bytes of a tile

struct alignas(128) Fp8Tile {
  uint2 chunks[PAGE_SIZE * CHUNKS_PER_ROW];
};

struct Storage {
  Tile queries[NUM_CONSUMERS];
  Ring<Tile, NUM_STAGES> pages;  // K and V in turn
#if IS_FP8_CACHE
  Ring<Fp8Tile, NUM_FP8_STAGES> fp8_pages;
#endif
};

struct DecodeArguments {
  const u16* q;
  const Fp8Tile* fp8_keys;
  const Fp8Tile* fp8_values;
  float* split_out;
  float* split_lse;
  WorkList rows;
  const int* page_table;
  int page_table_stride;
  int q_token_stride;
  float scale_log2;  // the softmax scale, times log2(e) and an FP8 cache's key scale
  float value_scale;
};

// Walks a block's work items, and the pages of each. Every role in the block has one of its own.
class ItemCursor {
 public:
  int split;
  int kv_head;
  int offset = 0;  // of the item's first token in its row
  int page_index;

  DEVICE ItemCursor(const DecodeArguments& args, int count)
      : rows_(args.rows), num_rows_(args.rows.size()), count_(count) {
    load_row();
    skip_empty_items();
  }

  DEVICE bool has_item() const { return index_ < count_; }
  DEVICE Span row() const { return rows_[index_ / NUM_KV_HEADS % num_rows_]; }
  DEVICE int position() const { return row_position_ + offset; }
  DEVICE int length() const { return min(row_length_ - offset, TOKENS_PER_ITEM); }
  DEVICE int end() const { return position() + length(); }

  DEVICE bool has_page() const { return page_index * PAGE_SIZE < end(); }

  DEVICE void next_page() {
    ++page_index;
    if (page_index % PARTITION_PAGES == 0) page_index += (NUM_SPLITS - 1) * PARTITION_PAGES;
  }

  DEVICE void next_item() {
    step();
    skip_empty_items();
  }

 private:
  DEVICE void load_row() {
    if (!has_item()) return;
    split = index_ / NUM_KV_HEADS / num_rows_;
    kv_head = index_ % NUM_KV_HEADS;
    row_position_ = row().position();
    row_length_ = row().num_remaining();
  }

  DEVICE void step() {
    offset += TOKENS_PER_ITEM;
    if (offset < row_length_) return;
    offset = 0;
    index_ += gridDim.x;
    load_row();
  }

  DEVICE void skip_empty_items() {
    while (has_item() && split * PARTITION_SIZE >= end()) step();
    page_index = split * PARTITION_PAGES;
  }

  WorkList rows_;
  int num_rows_;
  int count_;
  int index_ = blockIdx.x;
  int row_position_;
  int row_length_;
};

// The block's pages in order, each as its index among [pages, KV heads]. A whole warp walks them, and reads 32 entries
// of the page table at a time: one by one, each read would wait behind the loads of keys and values.
class PageStream {
 public:
  DEVICE PageStream(const DecodeArguments& args, int count) : args_(args), item_(args, count) { read_page_table(); }

  DEVICE bool has_page() const { return item_.has_item(); }
  DEVICE i64 page() const { return i64(__shfl_sync(~0u, own_page_, next_lane_)) * NUM_KV_HEADS + item_.kv_head; }

  DEVICE void advance() {
    item_.next_page();
    bool ends_item = !item_.has_page();
    if (ends_item) item_.next_item();
    ++next_lane_;
    if (ends_item || next_lane_ == WARP_SIZE) read_page_table();
  }

 private:
  // It is called at the start of a partition.
  DEVICE void read_page_table() {
    next_lane_ = 0;
    if (!has_page()) return;
    int lane = lane_index();
    int index = item_.page_index + lane / PARTITION_PAGES * (NUM_SPLITS * PARTITION_PAGES) + lane % PARTITION_PAGES;
    const int* table = args_.page_table + i64(item_.row().slot()) * args_.page_table_stride;
    if (index * PAGE_SIZE < item_.end()) own_page_ = __ldcg(table + index);
  }

  const DecodeArguments& args_;
  ItemCursor item_;
  int own_page_ = 0;
  int next_lane_;
};

// The place of 8 dimensions of a row in a swizzled tile.
DEVICE uint4& tile_chunk(Tile& tile, int row, int chunk) {
  return reinterpret_cast<uint4*>(tile.blocks[chunk / 8][row])[chunk % 8 ^ row % 8];
}

#if IS_FP8_CACHE
DEVICE u32 fp8_pair_to_float16(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

DEVICE void convert_tile(Tile& target, const Fp8Tile& source) {
  constexpr int BATCH = 4;  // loads that are on their way at once
  UNROLL
  for (int first = 0; first < PAGE_SIZE * CHUNKS_PER_ROW; first += BATCH * WARPGROUP_SIZE) {
    uint2 codes[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; ++i) codes[i] = source.chunks[first + i * WARPGROUP_SIZE + threadIdx.x % WARPGROUP_SIZE];
    UNROLL
    for (int i = 0; i < BATCH; ++i) {
      u32 index = first + i * WARPGROUP_SIZE + threadIdx.x % WARPGROUP_SIZE;
      tile_chunk(target, index / CHUNKS_PER_ROW, index % CHUNKS_PER_ROW) = {
          fp8_pair_to_float16(codes[i].x), fp8_pair_to_float16(codes[i].x >> 16), fp8_pair_to_float16(codes[i].y),
          fp8_pair_to_float16(codes[i].y >> 16)};
    }
  }
}

// All threads convert. One also loads, as many pages ahead as the ring holds.
DEVICE void produce(Storage& storage, const TensorMap& k, const TensorMap& v, const DecodeArguments& args, int count) {
  RingCursor<Fp8Tile, NUM_FP8_STAGES> loading(storage.fp8_pages);
  RingCursor<Fp8Tile, NUM_FP8_STAGES> converting(storage.fp8_pages);
  RingCursor<Tile, NUM_STAGES> pages(storage.pages);
  PageStream stream(args, count);
  int num_loaded = 0;  // tiles, of which even ones are keys
  pdl_wait();

  for (int num_converted = 0; stream.has_page() || num_converted < num_loaded; ++num_converted) {
    for (; stream.has_page() && num_loaded < num_converted + NUM_FP8_STAGES; ++num_loaded) {
      i64 page = stream.page();
      if (threadIdx.x % WARPGROUP_SIZE == 0) {
        const Fp8Tile* source = (num_loaded % 2 ? args.fp8_values : args.fp8_keys) + page;
        Fp8Tile& target = loading.acquire(sizeof(Fp8Tile));
        tma_load_bytes(&target, source, sizeof(Fp8Tile), loading.full_barrier(), EVICT_FIRST);
      }
      loading.advance();
      if (num_loaded % 2) stream.advance();
    }

    convert_tile(pages.wait_until_free(), converting.wait());
    fence_async_proxy();
    pages.publish();
    pages.advance();
    converting.release();
    converting.advance();
  }
}
#else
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
#endif

// Query i of an item is head i % GROUP_SIZE of token i / GROUP_SIZE. The tile's other rows keep whatever they held.
DEVICE void load_queries(Tile& tile, const DecodeArguments& args, const ItemCursor& item, int first_query,
                         int warpgroup) {
  int num_queries = min(item.length() * GROUP_SIZE - first_query, WGMMA_M);
  int first_token = item.row().first_token() + item.offset;
  pdl_wait();
  warpgroup_sync(warpgroup);  // every warp has finished with the last item's

  _Pragma("unroll 4") for (int index = threadIdx.x % WARPGROUP_SIZE; index < num_queries * CHUNKS_PER_ROW;
                           index += WARPGROUP_SIZE) {
    int query = first_query + index / CHUNKS_PER_ROW;
    int head = item.kv_head * GROUP_SIZE + query % GROUP_SIZE;
    const u16* source = args.q + i64(first_token + query / GROUP_SIZE) * args.q_token_stride + head * HEAD_DIM;
    uint4 chunk = __ldcg(reinterpret_cast<const uint4*>(source) + index % CHUNKS_PER_ROW);
    if constexpr (Q_IS_BFLOAT16 && !IS_BFLOAT16) {
      auto convert = [](u32 pair) {
        return pack_halves(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000));
      };
      chunk = {convert(chunk.x), convert(chunk.y), convert(chunk.z), convert(chunk.w)};
    }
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
    if (query >= item.length() * GROUP_SIZE) continue;

    int head = item.kv_head * GROUP_SIZE + query % GROUP_SIZE;
    i64 place = (i64(first_decode_index + query / GROUP_SIZE) * NUM_HEADS + head) * NUM_SPLITS + item.split;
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
    if (first_query >= item.length() * GROUP_SIZE) {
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
  int num_splits = min(args.rows.max_position() / PARTITION_SIZE + 1, NUM_SPLITS);
  int count = num_splits * args.rows.size() * NUM_KV_HEADS;
  if (is_spare_block(count)) return;

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
#if IS_FP8_CACHE
    storage.fp8_pages.init(1, WARPGROUP_SIZE / WARP_SIZE);
#endif
    storage.pages.init(IS_FP8_CACHE ? WARPGROUP_SIZE / WARP_SIZE : 1, NUM_CONSUMER_WARPS);
  }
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
