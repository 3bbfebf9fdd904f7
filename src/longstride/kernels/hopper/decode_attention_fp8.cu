// Split-KV attention for decode rows, over an FP8 cache.
//
// Keys and values are wgmma's left operand, which comes from registers, so they are converted to float16 there and
// cross shared memory only once. The queries are the right operand, which may be as narrow as 8. Three roles form a
// pipeline:
// 1. a producer warp loads each page's keys and values by TMA;
// 2. one warpgroup computes the page's scores, K Q^T, and their online softmax, and passes the probabilities on; and
// 3. another adds V^T P to the outputs.
//
// Every query is a column of its own in all of that, so its bits do not depend on how many there are.
#include "decode_items.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int WARPS_PER_ROLE = WARPGROUP_SIZE / WARP_SIZE;
constexpr int DIMS_PER_K_BLOCK = K_BLOCK_BYTES / 2;  // in float16
constexpr int NUM_DIM_BLOCKS = HEAD_DIM / DIMS_PER_K_BLOCK;
constexpr int NUM_KEY_STAGES = 1024 / HEAD_DIM;
constexpr int NUM_VALUE_STAGES = NUM_KEY_STAGES + 1;

using Fp8Tile = Fp8Page<HEAD_DIM>;

// What the softmax passes on for a page. After an item's last page it passes on factors alone, which normalize.
struct alignas(1024) Probabilities {
  u8 rows[MAX_QUERIES][K_BLOCK_BYTES];  // float16 [queries, keys], swizzled
  float factors[MAX_QUERIES];           // by which the outputs so far are multiplied
};

struct Storage {
  alignas(1024) uint4 queries[NUM_DIM_BLOCKS][MAX_QUERIES][8];  // float16, swizzled
  Ring<Fp8Tile, NUM_KEY_STAGES> keys;
  Ring<Fp8Tile, NUM_VALUE_STAGES> values;
  Ring<Probabilities, 2> probabilities;
  alignas(16) float by_warp[2][MAX_QUERIES][WARPS_PER_ROLE];  // see `Scorer::share_among_warps`
};

using KeyCursor = RingCursor<Fp8Tile, NUM_KEY_STAGES>;
using ValueCursor = RingCursor<Fp8Tile, NUM_VALUE_STAGES>;
using ProbabilityCursor = RingCursor<Probabilities, 2>;

// Element 4j + 2h + e of a thread's scores or outputs is in row lane / 4 + 8h of its warp, and in its column 2j + e.
DEVICE int query_of_column(int column) { return 8 * (column / 2) + 2 * (lane_index() % 4) + column % 2; }
__host__ __device__ constexpr int element(int column, int h) { return 4 * (column / 2) + 2 * h + column % 2; }

DEVICE void produce(Storage& storage, const TensorMap& k, const TensorMap& v, const DecodeArguments& args, int count) {
  prefetch_tensor_map(k);
  prefetch_tensor_map(v);
  KeyCursor keys(storage.keys);
  ValueCursor values(storage.values);
  PageStream stream(args, count);
  pdl_wait();

  for (; stream.has_page(); stream.advance()) {
    int row = stream.page() * PAGE_SIZE;
    if (lane_index() != 0) continue;
    tma_load_swizzled(&keys.acquire(sizeof(Fp8Tile)), k, keys.full_barrier(), row, 0, EVICT_FIRST);
    tma_load_swizzled(&values.acquire(sizeof(Fp8Tile)), v, values.full_barrier(), row, 0, EVICT_FIRST);
    keys.advance();
    values.advance();
  }
}

// The warpgroup for scores and softmax. Each warp has 16 keys of a page.
class Scorer {
 public:
  DEVICE Scorer(Storage& storage, const DecodeArguments& args, int warp)
      : storage_(storage), args_(args), warp_(warp), keys_(storage.keys), probabilities_(storage.probabilities) {}

  template <int WIDTH>
  DEVICE void run(ItemCursor& item) {
    constexpr int NUM_COLUMNS = WIDTH / 4;
    int first_decode_index = item.decode_index();
    load_queries(item);

    float running_max[NUM_COLUMNS];
    float running_sum[NUM_COLUMNS] = {};  // over this thread's keys
    UNROLL
    for (int column = 0; column < NUM_COLUMNS; ++column) running_max[column] = -1e30f;

    for (; item.has_page(); item.next_page()) {
      float scores[WIDTH / 2];
      multiply_keys(scores);
      int first_position = item.position_in_page();
      if (first_position < PAGE_SIZE - 1 || window_cuts_page(first_position + item.length() - 1)) {
        apply_mask(scores, first_position);
      }
      pass_on_probabilities(scores, running_max, running_sum);
    }

    const float4* sums = share_among_warps(running_sum, [](float a, float b) { return a + b; });
    Probabilities& target = probabilities_.wait_until_free();
    if (writes_factors()) {
      UNROLL
      for (int column = 0; column < NUM_COLUMNS; ++column) {
        int query = query_of_column(column);
        float sum = (sums[query].x + sums[query].y) + (sums[query].z + sums[query].w);
        target.factors[query] = __fdividef(args_.value_scale, sum);  // the merge skips a split of which it saw nothing
        if (query < item.num_queries()) {
          args_.split_lse[split_place(item, first_decode_index, query)] = running_max[column] + __log2f(sum);
        }
      }
    }
    probabilities_.publish();
    probabilities_.advance();
  }

 private:
  DEVICE bool writes_factors() const { return warp_ == 0 && lane_index() < 4; }

  // A thread gets four consecutive dimensions of a key, where wgmma expects two and two. So the queries' are reordered.
  DEVICE void load_queries(const ItemCursor& item) {
    constexpr int STEPS_PER_QUERY = HEAD_DIM / 16;
    int first_token = item.first_token();
    pdl_wait();
    for (int index = threadIdx.x; index < item.num_queries() * STEPS_PER_QUERY; index += WARPGROUP_SIZE) {
      int query = index / STEPS_PER_QUERY;
      int step = index % STEPS_PER_QUERY;
      const uint4* source = reinterpret_cast<const uint4*>(query_pointer(args_, item, first_token, query)) + 2 * step;
      uint4 low = __ldcg(source);
      uint4 high = __ldcg(source + 1);

      auto half = [](u32 pair) { return Q_IS_BFLOAT16 ? bfloat16_pair_to_halves(pair) : pair; };
      uint4* row = storage_.queries[step / 4][query];
      row[2 * (step % 4) ^ query % 8] = {half(low.x), half(low.z), half(high.x), half(high.z)};
      row[2 * (step % 4) + 1 ^ query % 8] = {half(low.y), half(low.w), half(high.y), half(high.w)};
    }
    fence_async_proxy();
    warpgroup_sync(0);
  }

  template <int N>
  DEVICE void multiply_keys(float (&scores)[N]) {
    const Fp8Tile& tile = keys_.wait();
    u32 fragments[NUM_DIM_BLOCKS][MMAS_PER_K_BLOCK][4];
    UNROLL
    for (int block = 0; block < NUM_DIM_BLOCKS; ++block) {
      UNROLL
      for (int mma = 0; mma < MMAS_PER_K_BLOCK; mma += 2) {
        u32 codes[4];
        load_four_matrices(codes, tile.chunk(16 * warp_ + lane_index() % 16, 4 * block + mma + lane_index() / 16));
        UNROLL
        for (int i = 0; i < 4; ++i) {
          fragments[block][mma + i / 2][i % 2] = fp8_pair_to_float16(codes[i]);
          fragments[block][mma + i / 2][i % 2 + 2] = fp8_pair_to_float16(codes[i] >> 16);
        }
      }
      u64 descriptor = wgmma_descriptor(storage_.queries[block]);
      pin_registers(fragments[block]);
      wgmma_fence();
      UNROLL
      for (int mma = 0; mma < MMAS_PER_K_BLOCK; ++mma) {
        wgmma(scores, fragments[block][mma], advance_descriptor(descriptor, mma * MMA_K_BYTES), block + mma > 0);
      }
    }
    wgmma_commit_and_wait();
    pin_registers(scores);
    keys_.release();
    keys_.advance();
  }

  template <int N>
  DEVICE void apply_mask(float (&scores)[N], int first_position) const {
    UNROLL
    for (int column = 0; column < N / 2; ++column) {
      int last_key = first_position + query_of_column(column) / GROUP_SIZE;
      UNROLL
      for (int h = 0; h < 2; ++h) {
        int key = 16 * warp_ + lane_index() / 4 + 8 * h;
        bool is_before_window = SLIDING_WINDOW && key < window_start(last_key);
        if (key > last_key || is_before_window) scores[element(column, h)] = NEGATIVE_INFINITY;
      }
    }
  }

  template <int NUM_COLUMNS>
  DEVICE void pass_on_probabilities(float (&scores)[2 * NUM_COLUMNS], float (&running_max)[NUM_COLUMNS],
                                    float (&running_sum)[NUM_COLUMNS]) {
    float own_max[NUM_COLUMNS];
    UNROLL
    for (int column = 0; column < NUM_COLUMNS; ++column) {
      own_max[column] = fmaxf(scores[element(column, 0)], scores[element(column, 1)]);
    }
    const float4* maxima = share_among_warps(own_max, [](float a, float b) { return fmaxf(a, b); });

    Probabilities& target = probabilities_.wait_until_free();
    UNROLL
    for (int column = 0; column < NUM_COLUMNS; ++column) {
      float4 parts = maxima[query_of_column(column)];
      float page_max = fmaxf(fmaxf(parts.x, parts.y), fmaxf(parts.z, parts.w));
      float new_max = fmaxf(running_max[column], page_max * args_.scale_log2);
      float correction = fast_exp2(running_max[column] - new_max);
      running_max[column] = new_max;
      if (writes_factors()) target.factors[query_of_column(column)] = correction;

      float& first = scores[element(column, 0)];
      float& second = scores[element(column, 1)];
      first = fast_exp2(fmaf(first, args_.scale_log2, -new_max));
      second = fast_exp2(fmaf(second, args_.scale_log2, -new_max));
      running_sum[column] = fmaf(running_sum[column], correction, first + second);
    }

    int row = lane_index() % 8;
    int chunk = 2 * warp_ + lane_index() / 8 % 2;
    UNROLL
    for (int j = 0; j < NUM_COLUMNS / 2; ++j) {
      const float* four = &scores[4 * j];
      store_two_matrices_transposed(&target.rows[8 * j + row][16 * (chunk ^ row)], pack_halves(four[0], four[1]),
                                    pack_halves(four[2], four[3]));
    }
    fence_async_proxy();
    probabilities_.publish();
    probabilities_.advance();
  }

  // Reduces each column over a warp's rows, and returns the four warps' results by query. Two buffers take turns, so
  // that one barrier is enough.
  template <int NUM_COLUMNS, class Combine>
  DEVICE const float4* share_among_warps(const float (&values)[NUM_COLUMNS], Combine combine) {
    turn_ ^= 1;
    UNROLL
    for (int column = 0; column < NUM_COLUMNS; ++column) {
      float value = values[column];
      UNROLL
      for (int distance = 4; distance < WARP_SIZE; distance *= 2) {
        value = combine(value, __shfl_xor_sync(~0u, value, distance));
      }
      if (lane_index() < 4) storage_.by_warp[turn_][query_of_column(column)][warp_] = value;
    }
    warpgroup_sync(0);
    return reinterpret_cast<const float4*>(storage_.by_warp[turn_]);
  }

  Storage& storage_;
  const DecodeArguments& args_;
  int warp_;
  KeyCursor keys_;
  ProbabilityCursor probabilities_;
  int turn_ = 0;
};

// The warpgroup for the outputs. In each block of 64 dimensions a warp has 16, and its row r + 8h is dimension 2r + h.
class Accumulator {
 public:
  DEVICE Accumulator(Storage& storage, const DecodeArguments& args, int warp)
      : args_(args), warp_(warp), values_(storage.values), probabilities_(storage.probabilities) {}

  template <int WIDTH>
  DEVICE void run(ItemCursor& item) {
    int first_decode_index = item.decode_index();
    float acc[NUM_DIM_BLOCKS][WIDTH / 2] = {};
    for (; item.has_page(); item.next_page()) {
      Fp8Tile& tile = values_.wait();
      int num_written = item.end() - item.page_index * PAGE_SIZE;
      if (num_written < PAGE_SIZE) clear_rows_from(tile.blocks, num_written, 1);

      const Probabilities& probabilities = probabilities_.wait();
      apply_factors(acc, probabilities);
      multiply_values(acc, tile, probabilities);
      values_.release();
      values_.advance();
      probabilities_.release();
      probabilities_.advance();
    }

    apply_factors(acc, probabilities_.wait());
    probabilities_.release();
    probabilities_.advance();
    UNROLL
    for (int column = 0; column < WIDTH / 4; ++column) {
      int query = query_of_column(column);
      if (query >= item.num_queries()) continue;
      float* out = args_.split_out + split_place(item, first_decode_index, query) * HEAD_DIM;
      UNROLL
      for (int block = 0; block < NUM_DIM_BLOCKS; ++block) {
        float2* pairs = reinterpret_cast<float2*>(out + DIMS_PER_K_BLOCK * block + 16 * warp_);
        pairs[lane_index() / 4] = {acc[block][element(column, 0)], acc[block][element(column, 1)]};
      }
    }
  }

 private:
  template <int N>
  static DEVICE void apply_factors(float (&acc)[NUM_DIM_BLOCKS][N], const Probabilities& probabilities) {
    UNROLL
    for (int column = 0; column < N / 2; ++column) {
      float factor = probabilities.factors[query_of_column(column)];
      UNROLL
      for (int i = 0; i < 2 * NUM_DIM_BLOCKS; ++i) acc[i / 2][element(column, i % 2)] *= factor;
    }
  }

  // A step converts 32 keys by 64 dimensions. Beside wide outputs there are registers for only two steps at a time.
  template <int N>
  DEVICE void multiply_values(float (&acc)[NUM_DIM_BLOCKS][N], const Fp8Tile& tile,
                              const Probabilities& probabilities) {
    constexpr int NUM_STEPS = 2 * NUM_DIM_BLOCKS;
    constexpr int DEPTH = N * NUM_DIM_BLOCKS > 128 ? 2 : NUM_STEPS;
    u32 fragments[DEPTH][2][4];
    u64 descriptor = wgmma_descriptor(probabilities.rows);
    pin_registers(acc);
    UNROLL
    for (int step = 0; step < NUM_STEPS; ++step) {
      int block = step % NUM_DIM_BLOCKS;
      int half = step / NUM_DIM_BLOCKS;
      u32 codes[4];  // each has two dimensions of two keys
      load_four_matrices_transposed(codes, tile.chunk(32 * half + lane_index(), 4 * block + warp_));
      if (step >= DEPTH) wgmma_wait<DEPTH - 1>();

      u32(&own)[2][4] = fragments[step % DEPTH];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        u32 by_dimension = __byte_perm(codes[i], 0, 0x3120);
        own[i / 2][2 * (i % 2)] = fp8_pair_to_float16(by_dimension);
        own[i / 2][2 * (i % 2) + 1] = fp8_pair_to_float16(by_dimension >> 16);
      }
      pin_registers(own);
      wgmma_fence();
      UNROLL
      for (int mma = 0; mma < 2; ++mma) {
        wgmma(acc[block], own[mma], advance_descriptor(descriptor, (2 * half + mma) * MMA_K_BYTES), true);
      }
      wgmma_commit();
    }
    wgmma_wait();
    pin_registers(acc);
  }

  const DecodeArguments& args_;
  int warp_;
  ValueCursor values_;
  ProbabilityCursor probabilities_;
};

template <class Role>
DEVICE void run_items(Role role, const DecodeArguments& args, int count) {
  for (ItemCursor item(args, count); item.has_item(); item.next_item()) {
    if (item.num_queries() <= 8) {
      role.template run<8>(item);
    } else if (item.num_queries() <= 32) {
      role.template run<32>(item);
    } else {
      role.template run<MAX_QUERIES>(item);
    }
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                const __grid_constant__ DecodeArguments args) {
  pdl_launch_dependents();
  int count = count_items(args);
  if (is_spare_block(count)) return;

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    storage.keys.init(1, WARPS_PER_ROLE);
    storage.values.init(1, WARPS_PER_ROLE);
    storage.probabilities.init(WARPS_PER_ROLE, WARPS_PER_ROLE);
  }
  __syncthreads();

  int warp = warp_index();
  if (warp < WARPS_PER_ROLE) {
    take_consumer_registers<208>();
    run_items(Scorer(storage, args, warp), args, count);
  } else if (warp < 2 * WARPS_PER_ROLE) {
    take_consumer_registers<240>();
    run_items(Accumulator(storage, args, warp - WARPS_PER_ROLE), args, count);
  } else {
    keep_producer_registers<56>();
    if (warp == 2 * WARPS_PER_ROLE) produce(storage, k, v, args, count);
  }
}
