// Causal prefill attention over a paged KV cache, after FlashAttention-3 (arXiv:2407.08608).
//
// A work item is one chunk of up to 64 tokens, which ends at the end of a page at the latest, in two query heads that
// share a KV head. Each head has a consumer warpgroup, and one's softmax runs beside the other's wgmmas. A producer
// warp streams the slot's K and V pages through a ring by TMA.
//
// A token reads its keys a page at a time from the first, so its bits do not depend on the chunk or the batch.
#include "attention.cuh"

constexpr int HEADS_PER_ITEM = NUM_CONSUMERS;

struct Queries {
  Tile heads[HEADS_PER_ITEM];
};

struct Storage {
  Ring<Queries, 1> queries;
  Ring<Tile, NUM_STAGES> pages;  // K and V in turn
};

struct AttentionArguments {
  u16* out;            // dense [tokens, heads, head_dim]
  const u16* gate;     // or null
  const float* sinks;  // or null
  WorkList chunks;
  const int* page_table;
  int page_table_stride;
  int gate_token_stride;
  int gate_head_stride;
  int num_heads;
  int num_kv_heads;
  float scale_log2;  // the softmax scale times log2(e)
};

struct WorkItem {
  int token;     // the first one's index in the step
  int position;  // and in its sequence
  int length;
  int slot;
  int head;  // the first of the two

  DEVICE int num_pages() const { return position / PAGE_SIZE + 1; }
};

// The last chunks, which read the most keys, come first.
DEVICE WorkItem work_item(const AttentionArguments& args, int index) {
  int items_per_chunk = args.num_heads / HEADS_PER_ITEM;
  Span chunk = args.chunks[args.chunks.size() - 1 - index / items_per_chunk];
  int position = chunk.position();
  int head = index % items_per_chunk * HEADS_PER_ITEM;
  return {chunk.first_token(), position, chunk_length(position, chunk.num_remaining()), chunk.slot(), head};
}

// The block's work item in a round. Rounds run forwards and backwards in turn, which evens out the blocks' work.
DEVICE int item_index(int round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

DEVICE void produce(Storage& storage, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                    const AttentionArguments& args, int num_items) {
  RingCursor<Queries, 1> queries(storage.queries);
  RingCursor<Tile, NUM_STAGES> pages(storage.pages);
  for (int round = 0; item_index(round) < num_items; ++round) {
    WorkItem item = work_item(args, item_index(round));
    int kv_head = item.head / (args.num_heads / args.num_kv_heads);
    const int* page_table = args.page_table + i64(item.slot) * args.page_table_stride;
    int page = __ldcg(page_table);

    Queries& target = queries.acquire(sizeof(Queries));
    tma_load_swizzled(&target, q, queries.full_barrier(), item.token, item.head * HEAD_K_BLOCKS);
    queries.advance();

    for (int index = 0; index < item.num_pages(); ++index) {
      int row = (page * args.num_kv_heads + kv_head) * PAGE_SIZE;
      if (index + 1 < item.num_pages()) page = __ldcg(page_table + index + 1);
      UNROLL
      for (int is_value = 0; is_value < 2; ++is_value) {
        Tile& tile = pages.acquire(sizeof(Tile));
        tma_load_swizzled(&tile, is_value ? v : k, pages.full_barrier(), row, 0);
        pages.advance();
      }
    }
  }
}

DEVICE void store_head(const OnlineSoftmax& softmax, const AttentionArguments& args, const WorkItem& item, int head,
                       int row) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    float sum = softmax.total(h);
    if (row + 8 * h >= item.length) continue;

    // A sink far above every score makes the sum infinite and the output zero, which is right.
    if (args.sinks) sum += fast_exp2(fmaf(args.sinks[head], 1.44269504f, -softmax.running_max[h]));
    float inverse_sum = 1.0f / sum;
    i64 token = item.token + row + 8 * h;
    int quad_lane = lane_index() % 4;
    u32* out = reinterpret_cast<u32*>(args.out + (token * args.num_heads + head) * HEAD_DIM) + quad_lane;
    u32 gates[HEAD_DIM / 8];
    if constexpr (HAS_GATE) {
      const u16* gate = args.gate + token * args.gate_token_stride + head * args.gate_head_stride;
      UNROLL
      for (int j = 0; j < HEAD_DIM / 8; ++j) gates[j] = reinterpret_cast<const u32*>(gate)[4 * j + quad_lane];
    }
    UNROLL
    for (int j = 0; j < HEAD_DIM / 8; ++j) {
      float first = softmax.acc[4 * j + 2 * h] * inverse_sum;
      float second = softmax.acc[4 * j + 2 * h + 1] * inverse_sum;
      if constexpr (HAS_GATE) {
        first *= sigmoid(unpack_half(gates[j], 0));
        second *= sigmoid(unpack_half(gates[j], 1));
      }
      out[4 * j] = pack_halves(first, second);
    }
  }
}

DEVICE void consume(Storage& storage, const AttentionArguments& args, int num_items, int warp) {
  int warpgroup = warp / 4;
  int row = 16 * (warp % 4) + lane_index() / 4;
  RingCursor<Queries, 1> queries(storage.queries);
  RingCursor<Tile, NUM_STAGES> pages(storage.pages);
  for (int round = 0; item_index(round) < num_items; ++round) {
    WorkItem item = work_item(args, item_index(round));
    int num_written = item.position % PAGE_SIZE + item.length;  // in the last page
    const Tile& own_queries = queries.wait().heads[warpgroup];

    OnlineSoftmax softmax;
    int pages_left = item.num_pages();
    attend(softmax, own_queries, pages, args.scale_log2, warpgroup, [&](Scores& scores) {
      if (--pages_left > 0) return 0;
      queries.release();
      queries.advance();
      int last_key = item.position % PAGE_SIZE + row;
      apply_causal_mask(scores, {last_key, last_key + 8});
      return num_written;
    });
    store_head(softmax, args, item, item.head + warpgroup, row);
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                const __grid_constant__ TensorMap v, const AttentionArguments args) {
  pdl_launch_dependents();
  int num_items = args.chunks.size() * (args.num_heads / HEADS_PER_ITEM);
  if (is_spare_block(num_items)) return;

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    storage.queries.init(1, NUM_CONSUMER_WARPS);
    storage.pages.init(1, NUM_CONSUMER_WARPS);
  }
  __syncthreads();
  pdl_wait();

  int warp = warp_index();
  if (warp < NUM_CONSUMER_WARPS) {
    take_consumer_registers();
    consume(storage, args, num_items, warp);
  } else {
    keep_producer_registers();
    if (threadIdx.x == NUM_CONSUMER_WARPS * WARP_SIZE) produce(storage, q, k, v, args, num_items);
  }
}
