// Causal prefill attention over a paged KV cache, after FlashAttention-3 (arXiv:2407.08608).
//
// A work item is one chunk of up to 64 tokens, which ends at the end of a page at the latest, in two query heads that
// share a KV head. Each head has a consumer warpgroup, and one's softmax runs beside the other's wgmmas. A producer
// warp streams the slot's K and V pages through a ring by TMA.
//
// A token reads its keys a page at a time from the first, so its bits do not depend on the chunk or the batch.
#include "pipeline.cuh"
#include "wgmma.cuh"
#include "work_list.cuh"

constexpr int PAGE_SIZE = CHUNK_SIZE;
constexpr int HEADS_PER_ITEM = 2;
constexpr int NUM_CONSUMER_WARPS = 4 * HEADS_PER_ITEM;
constexpr int HEAD_K_BLOCKS = HEAD_DIM * 2 / K_BLOCK_BYTES;
constexpr int KEYS_PER_MMA = 16;

// One head's Q, K or V for 64 tokens.
struct alignas(1024) Tile {
  u8 blocks[HEAD_K_BLOCKS][PAGE_SIZE][K_BLOCK_BYTES];
};

struct Queries {
  Tile heads[HEADS_PER_ITEM];
};

struct Storage {
  Ring<Queries, 1> queries;
  Ring<Tile, NUM_STAGES> pages;  // K and V in turn
};

struct AttentionArguments {
  u16* out;         // dense [tokens, heads, head_dim]
  const u16* gate;  // or null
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

// Element 4j + 2h + e of a thread's scores or sums belongs to token `row + 8h`, and to key or dimension
// 8j + 2 * (lane % 4) + e.
using Scores = float[PAGE_SIZE / 2];
using Probabilities = u32[PAGE_SIZE / KEYS_PER_MMA][4];

struct OnlineSoftmax {
  float acc[HEAD_DIM / 2] = {};
  float running_max[2] = {-1e30f, -1e30f};
  float running_sum[2] = {};  // over this lane's keys

  DEVICE void add(Scores& scores, Probabilities& probabilities, float scale_log2) {
    float corrections[2];
    UNROLL
    for (int h = 0; h < 2; ++h) {
      float page_max = fmaxf(scores[2 * h], scores[2 * h + 1]);
      UNROLL
      for (int j = 1; j < PAGE_SIZE / 8; ++j) {
        page_max = fmaxf(page_max, fmaxf(scores[4 * j + 2 * h], scores[4 * j + 2 * h + 1]));
      }
      page_max = fmaxf(page_max, __shfl_xor_sync(~0u, page_max, 1));
      page_max = fmaxf(page_max, __shfl_xor_sync(~0u, page_max, 2));
      float new_max = fmaxf(running_max[h], page_max * scale_log2);
      corrections[h] = fast_exp2(running_max[h] - new_max);
      running_max[h] = new_max;

      float page_sum = 0;
      UNROLL
      for (int j = 0; j < PAGE_SIZE / 8; ++j) {
        float first = fast_exp2(fmaf(scores[4 * j + 2 * h], scale_log2, -new_max));
        float second = fast_exp2(fmaf(scores[4 * j + 2 * h + 1], scale_log2, -new_max));
        page_sum += first + second;
        probabilities[j / 2][2 * (j % 2) + h] = pack_halves(first, second);
      }
      running_sum[h] = fmaf(running_sum[h], corrections[h], page_sum);
    }

    // Late pages seldom raise a maximum, and multiplying by 1 would change nothing.
    if (__any_sync(~0u, corrections[0] != 1.0f || corrections[1] != 1.0f)) {
      UNROLL
      for (int i = 0; i < HEAD_DIM / 2; ++i) acc[i] *= corrections[i / 2 % 2];
    }
  }
};

DEVICE void compute_scores(Scores& scores, const Tile& queries, const Tile& keys) {
  u64 q_descriptor = wgmma_descriptor(&queries);
  u64 k_descriptor = wgmma_descriptor(&keys);
  wgmma_fence();
  UNROLL
  for (int mma = 0; mma < HEAD_K_BLOCKS * MMAS_PER_K_BLOCK; ++mma) {
    int offset = mma / MMAS_PER_K_BLOCK * sizeof(keys.blocks[0]) + mma % MMAS_PER_K_BLOCK * MMA_K_BYTES;
    wgmma(scores, advance_descriptor(q_descriptor, offset), advance_descriptor(k_descriptor, offset), mma > 0);
  }
  wgmma_commit_and_wait();
  pin_registers(scores);
}

DEVICE void apply_causal_mask(Scores& scores, int position_in_page) {
  UNROLL
  for (int i = 0; i < PAGE_SIZE / 2; ++i) {
    int key = 8 * (i / 4) + 2 * (lane_index() % 4) + i % 2;
    if (key > position_in_page + 8 * (i / 2 % 2)) scores[i] = __uint_as_float(0xFF800000);  // -inf
  }
}

DEVICE void accumulate_values(float (&acc)[HEAD_DIM / 2], Probabilities& probabilities, const Tile& values) {
  u64 descriptor = wgmma_descriptor(&values, sizeof(values.blocks[0]));
  pin_registers(acc);
  pin_registers(probabilities);
  wgmma_fence();
  UNROLL
  for (int mma = 0; mma < PAGE_SIZE / KEYS_PER_MMA; ++mma) {
    wgmma_transposed(acc, probabilities[mma], advance_descriptor(descriptor, mma * KEYS_PER_MMA * K_BLOCK_BYTES), true);
  }
  wgmma_commit_and_wait();
  pin_registers(acc);
}

DEVICE void store_head(const OnlineSoftmax& softmax, const AttentionArguments& args, const WorkItem& item, int head,
                       int row) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    float sum = softmax.running_sum[h];
    sum += __shfl_xor_sync(~0u, sum, 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    if (row + 8 * h >= item.length) continue;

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
    for (int pages_left = item.num_pages(); pages_left > 0; --pages_left) {
      Scores scores;
      compute_scores(scores, own_queries, pages.wait());
      pages.release();
      pages.advance();
      if (pages_left == 1) {
        queries.release();
        queries.advance();
        apply_causal_mask(scores, item.position % PAGE_SIZE + row);
      }

      Probabilities probabilities;
      softmax.add(scores, probabilities, args.scale_log2);

      Tile& values = pages.wait();
      if (pages_left == 1 && num_written < PAGE_SIZE) clear_rows_from(values.blocks, num_written, warpgroup);
      accumulate_values(softmax.acc, probabilities, values);
      pages.release();
      pages.advance();
    }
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
