// The part of the chunked gated delta rule that does not depend on the state, for all chunks at once.
//
// A work item is one chunk in HEADS_PER_ITEM value heads that share a key head. One warpgroup multiplies Q and K by K,
// and writes each head's
//
//     scores = Q K^T * D                                     (on and below the diagonal)
//     solve  = (I + beta * K K^T * D)^-1 * beta              (with K K^T * D below the diagonal)
//
// A warp inverts one head's matrix by forward substitution in float32, with two columns in each lane's registers.
#include "gdn_chunk.cuh"

struct alignas(1024) Storage {
  union {
    struct {
      HeadTile q;
      HeadTile k;
    };
    float lower[HEADS_PER_ITEM][CHUNK_SIZE][CHUNK_SIZE + 4];  // transposed: [column, row]
  };
  float g[HEADS_PER_ITEM][CHUNK_SIZE];
  float beta[HEADS_PER_ITEM][CHUNK_SIZE];
  float q_scale[CHUNK_SIZE];
  float k_scale[CHUNK_SIZE];
  Mbarrier loaded;
};

struct Chunk {
  int first_token;
  int length;
  int first_head;
};

DEVICE u16* matrix_row(const ChunkArguments& chunk_args, int token, int head, bool is_scores) {
  return chunk_args.matrices + ((i64(token) * NUM_V_HEADS + head) * 2 + is_scores) * CHUNK_SIZE;
}

// One warp computes a head's betas and the running sum of its log decays.
DEVICE void compute_gates(Storage& storage, const GdnArguments& args, Chunk chunk, int index) {
  int head = chunk.first_head + index;
  u16 a[2], b[2];
  UNROLL
  for (int half = 0; half < 2; ++half) {
    int token = chunk.first_token + min(half * WARP_SIZE + lane_index(), chunk.length - 1);
    a[half] = args.a.scalar(token, head);
    b[half] = args.b.scalar(token, head);
  }
  float decay_rate = args.decay_rate[head];
  float dt_bias = args.dt_bias[head];

  float carry = 0;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    float g = carry + prefix_sum<WARP_SIZE>(-decay_rate * softplus(unpack_half(a[half], 0) + dt_bias));
    carry = __shfl_sync(~0u, g, WARP_SIZE - 1);
    storage.g[index][half * WARP_SIZE + lane_index()] = g;
    storage.beta[index][half * WARP_SIZE + lane_index()] = sigmoid(unpack_half(b[half], 0));
  }
}

DEVICE void start_product(ChunkMatrix& acc, const HeadTile& left, const HeadTile& right) {
  UNROLL
  for (int mma = 0; mma < HEAD_DIM / 16; ++mma) {
    wgmma(acc, advance_descriptor(wgmma_descriptor(left), head_offset(mma)),
          advance_descriptor(wgmma_descriptor(right), head_offset(mma)), mma > 0);
  }
}

// The diagonal of X X^T holds the squared lengths.
DEVICE void store_inverse_norms(float* scales, const ChunkMatrix& gram, int row, float factor) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    float diagonal = 0;
    UNROLL
    for (int element = 0; element < CHUNK_SIZE / 2; ++element) {
      if (element / 2 % 2 == h && column_of(element) == row + 8 * h) diagonal = gram[element];
    }
    if (lane_index() % 4 == row % 8 / 2) scales[row + 8 * h] = inverse_l2_norm(diagonal) * factor;
  }
}

DEVICE void apply_decay(Storage& storage, const ChunkArguments& chunk_args, Chunk chunk, int index,
                        const ChunkMatrix& q_k, const ChunkMatrix& k_k, int row) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    int i = row + 8 * h;
    bool is_live = i < chunk.length;
    float g_i = storage.g[index][i];
    float q_scale = storage.q_scale[i];
    float k_factor = storage.beta[index][i] * storage.k_scale[i];
    u16* scores_row = matrix_row(chunk_args, chunk.first_token + i, chunk.first_head + index, true);
    UNROLL
    for (int pair = 2 * h; pair < CHUNK_SIZE / 2; pair += 4) {
      float scores[2];
      UNROLL
      for (int e = 0; e < 2; ++e) {
        int j = column_of(pair + e);
        float decay = fast_exp(g_i - storage.g[index][j]) * storage.k_scale[j];
        scores[e] = j <= i ? q_k[pair + e] * decay * q_scale : 0;
        storage.lower[index][j][i] = j < i && is_live ? k_k[pair + e] * decay * k_factor : 0;
      }
      if (is_live) *reinterpret_cast<u32*>(scores_row + column_of(pair)) = pack_halves(scores[0], scores[1]);
    }
  }
}

DEVICE void store_factors(const Storage& storage, const GdnArguments& args, const ChunkArguments& chunk_args,
                          Chunk chunk, int index) {
  float g_last = storage.g[index][chunk.length - 1];
  TokenFactors* factors = chunk_args.factors + i64(chunk.first_head + index) * args.max_tokens + chunk.first_token;
  for (int i = lane_index(); i < chunk.length; i += WARP_SIZE) {
    float g = storage.g[index][i];
    float decay = fast_exp(g);
    factors[i] = {decay * storage.q_scale[i], decay * storage.k_scale[i], fast_exp(g_last - g) * storage.k_scale[i],
                  fast_exp(g_last)};
  }
}

// A lane solves for columns `lane` and `lane + 32` of the inverse. The second is zero in its first 32 rows.
DEVICE void invert(const Storage& storage, const ChunkArguments& chunk_args, Chunk chunk, int index) {
  int lane = lane_index();
  float left[CHUNK_SIZE];
  float right[CHUNK_SIZE];
  UNROLL
  for (int i = 0; i < CHUNK_SIZE; ++i) {
    left[i] = i < WARP_SIZE && i == lane;
    right[i] = i >= WARP_SIZE && i == lane + WARP_SIZE;
  }
  float left_beta = storage.beta[index][lane];
  float right_beta = storage.beta[index][lane + WARP_SIZE];
  u16* solve = matrix_row(chunk_args, chunk.first_token, chunk.first_head + index, false) + lane;

  UNROLL
  for (int j = 0; j < CHUNK_SIZE; ++j) {
    if (j >= chunk.length) return;
    u32 pair = pack_halves(j >= lane ? left[j] * left_beta : 0, j >= lane + WARP_SIZE ? right[j] * right_beta : 0);
    solve[j * NUM_V_HEADS * 2 * CHUNK_SIZE] = pair;
    solve[j * NUM_V_HEADS * 2 * CHUNK_SIZE + WARP_SIZE] = pair >> 16;

    UNROLL
    for (int first = (j + 1) / 4 * 4; first < CHUNK_SIZE; first += 4) {
      float4 four = *reinterpret_cast<const float4*>(&storage.lower[index][j][first]);
      float column[4] = {four.x, four.y, four.z, four.w};
      UNROLL
      for (int i = max(first, j + 1); i < first + 4; ++i) {
        left[i] = fmaf(-column[i - first], left[j], left[i]);
        if (j >= WARP_SIZE) right[i] = fmaf(-column[i - first], right[j], right[i]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(WARPGROUP_SIZE, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                const __grid_constant__ GdnArguments args, const __grid_constant__ ChunkArguments chunk_args) {
  constexpr int ITEMS_PER_CHUNK = NUM_V_HEADS / HEADS_PER_ITEM;
  pdl_launch_dependents();
  int num_items = chunk_args.spans.size() * ITEMS_PER_CHUNK;
  if (is_spare_block(num_items)) return;

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) storage.loaded.init(1);
  int warp = warp_index();
  int row = 16 * warp + lane_index() / 4;
  pdl_wait();

  int parity = 0;
  for (int item = blockIdx.x; item < num_items; item += gridDim.x) {
    Span span = chunk_args.spans[item / ITEMS_PER_CHUNK];
    Chunk chunk = {span.first_token(), chunk_length(span.position(), span.num_remaining()),
                   item % ITEMS_PER_CHUNK * HEADS_PER_ITEM};

    fence_async_proxy();  // Q and K overwrite the last item's matrices
    __syncthreads();
    if (threadIdx.x == 0) {
      int k_block = chunk.first_head / GROUP_SIZE * HEAD_K_BLOCKS;
      storage.loaded.arrive_and_expect(2 * sizeof(HeadTile));
      tma_load_swizzled(storage.q, q, storage.loaded, chunk.first_token, k_block);
      tma_load_swizzled(storage.k, k, storage.loaded, chunk.first_token, k_block);
    }
    if (warp < HEADS_PER_ITEM) compute_gates(storage, args, chunk, warp);
    storage.loaded.wait(parity);
    parity ^= 1;

    ChunkMatrix q_q, q_k, k_k;
    wgmma_fence();
    start_product(q_q, storage.q, storage.q);
    start_product(q_k, storage.q, storage.k);
    start_product(k_k, storage.k, storage.k);
    wgmma_commit_and_wait();
    pin_registers(q_q);
    pin_registers(q_k);
    pin_registers(k_k);
    store_inverse_norms(storage.q_scale, q_q, row, QUERY_SCALE);
    store_inverse_norms(storage.k_scale, k_k, row, 1);
    __syncthreads();

    _Pragma("unroll 1") for (int index = 0; index < HEADS_PER_ITEM; ++index) {
      apply_decay(storage, chunk_args, chunk, index, q_k, k_k, row);
    }
    __syncthreads();

    // Blocks take different warps, so that all four of an SM's schedulers have work.
    int index = (warp + item) % 4;
    if (index < HEADS_PER_ITEM) {
      store_factors(storage, args, chunk_args, chunk, index);
      invert(storage, chunk_args, chunk, index);
    }
  }
}
