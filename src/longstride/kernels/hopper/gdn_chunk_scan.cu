// The sequential part of the chunked gated delta rule, with its gated RMSNorm.
//
// A work item is one value head of one prefill row. The two blocks of a cluster take 64 of its values each, so that one
// long row keeps most SMs busy. A producer warp streams the chunks in by TMA. One warpgroup holds the state S, and for
// every chunk computes the transposes of
//
//     U   = solve (V - k_decay * K S)
//     out = q_decay * Q S + scores U
//     S   = chunk_decay * S + K^T (k_tail * U)
//
// so that each wgmma's result is the next one's left operand. Another warpgroup normalises and stores the outputs,
// for which the blocks swap their sums of squares.
#include "gdn_chunk.cuh"

constexpr int NUM_INPUT_STAGES = 3;
constexpr int NUM_OUTPUT_STAGES = 2;
constexpr int NUM_SCAN_WARPS = 4;
constexpr int NUM_NORM_WARPS = 4;
constexpr int BLOCK_VALUES = HEAD_DIM / CLUSTER_SIZE;
static_assert(BLOCK_VALUES == WGMMA_M);
constexpr int CHUNK_MMAS = CHUNK_SIZE / 16;

struct alignas(1024) Inputs {
  HeadTile q;
  HeadTile k;
  u8 v[CHUNK_SIZE][K_BLOCK_BYTES];
  u8 solve[CHUNK_SIZE][K_BLOCK_BYTES];
  u8 scores[CHUNK_SIZE][K_BLOCK_BYTES];
  TokenFactors factors[CHUNK_SIZE];
};

struct alignas(16) Outputs {
  float values[CHUNK_SIZE][BLOCK_VALUES + 4];
};

// The other block's sums of squares. It cannot be two chunks ahead, as it needs this block's, so two inboxes suffice.
struct Inbox {
  float sums[CHUNK_SIZE];
  Mbarrier arrived[NUM_NORM_WARPS];
};

struct Storage {
  Ring<Inputs, NUM_INPUT_STAGES> inputs;
  Ring<Outputs, NUM_OUTPUT_STAGES> outputs;
  Inbox inboxes[2];
};

struct TensorMaps {
  TensorMap q, k, v, matrices, factors;
};

DEVICE int first_item() { return blockIdx.x / CLUSTER_SIZE; }
DEVICE int num_clusters() { return gridDim.x / CLUSTER_SIZE; }

// Walks the chunks of one work item.
struct ChunkCursor {
  int head;
  int slot;
  int token;
  int position;
  int num_remaining;

  DEVICE ChunkCursor(const ChunkArguments& chunk_args, int item) : head(item % NUM_V_HEADS) {
    Span row = chunk_args.spans[item / NUM_V_HEADS];
    slot = row.slot();
    token = row.first_token();
    position = row.position();
    num_remaining = row.num_remaining();
  }

  DEVICE bool has_chunk() const { return num_remaining > 0; }
  DEVICE int length() const { return chunk_length(position, num_remaining); }

  DEVICE void advance() {
    int count = length();
    token += count;
    position += count;
    num_remaining -= count;
  }
};

DEVICE void produce(Storage& storage, const TensorMaps& maps, const ChunkArguments& chunk_args, int num_items) {
  RingCursor<Inputs, NUM_INPUT_STAGES> inputs(storage.inputs);
  for (int item = first_item(); item < num_items; item += num_clusters()) {
    for (ChunkCursor chunk(chunk_args, item); chunk.has_chunk(); chunk.advance()) {
      Inputs& stage = inputs.acquire(sizeof(Inputs));
      Mbarrier& barrier = inputs.full_barrier();
      int key_head = chunk.head / GROUP_SIZE;
      tma_load_swizzled(stage.k, maps.k, barrier, chunk.token, key_head * HEAD_K_BLOCKS);
      tma_load_swizzled(stage.q, maps.q, barrier, chunk.token, key_head * HEAD_K_BLOCKS);
      tma_load_swizzled(stage.v, maps.v, barrier, chunk.token, chunk.head * HEAD_K_BLOCKS + cluster_rank());
      tma_load_swizzled(stage.solve, maps.matrices, barrier, chunk.token, 2 * chunk.head);  // and `scores`
      tma_load(stage.factors, maps.factors, barrier, chunk.head, 4 * chunk.token);
      inputs.advance();
    }
  }
}

using State = float[HEAD_DIM / 2];

DEVICE void load_state(State& state, const StatePanel& stored, bool exists) {
  UNROLL
  for (int j = 0; j < HEAD_DIM / 8; ++j) {
    float4 four = exists ? stored[j][lane_index()] : make_float4(0, 0, 0, 0);
    state[4 * j] = four.x;
    state[4 * j + 1] = four.y;
    state[4 * j + 2] = four.z;
    state[4 * j + 3] = four.w;
  }
}

DEVICE void store_state(const State& state, StatePanel& stored) {
  UNROLL
  for (int j = 0; j < HEAD_DIM / 8; ++j) {
    stored[j][lane_index()] = {state[4 * j], state[4 * j + 1], state[4 * j + 2], state[4 * j + 3]};
  }
}

using ChunkFragments = u32[CHUNK_MMAS][4];

DEVICE void multiply_state(ChunkMatrix& k_state, ChunkMatrix& q_state, const State& state, const Inputs& stage) {
  u32 rounded[HEAD_DIM / 16][4];
  round_to_fragments(rounded, state);
  pin_registers(rounded);
  wgmma_fence();
  UNROLL
  for (int mma = 0; mma < HEAD_DIM / 16; ++mma) {
    wgmma(k_state, rounded[mma], advance_descriptor(wgmma_descriptor(stage.k), head_offset(mma)), mma > 0);
    wgmma(q_state, rounded[mma], advance_descriptor(wgmma_descriptor(stage.q), head_offset(mma)), mma > 0);
  }
  wgmma_commit_and_wait();
  pin_registers(k_state);
  pin_registers(q_state);
}

// Replaces K S by V - k_decay * K S.
DEVICE void subtract_from_values(ChunkMatrix& acc, const Inputs& stage, int warp) {
  UNROLL
  for (int mma = 0; mma < CHUNK_MMAS; ++mma) {
    int token = 16 * mma + lane_index() % 8 + 8 * (lane_index() / 16);
    int swizzled_chunk = (2 * warp + lane_index() / 8 % 2) ^ token % 8;
    u32 values[4];
    load_four_matrices_transposed(values, &stage.v[token][16 * swizzled_chunk]);
    UNROLL
    for (int element = 8 * mma; element < 8 * mma + 8; ++element) {
      float value = unpack_half(values[element / 2 % 4], element % 2);
      acc[element] = fmaf(-stage.factors[column_of(element)].k_decay, acc[element], value);
    }
  }
}

// The tiles of a short chunk go on into other rows' tokens or padding, which may hold NaN.
DEVICE void clear_columns_from(ChunkMatrix& acc, int length) {
  if (length == CHUNK_SIZE) return;
  UNROLL
  for (int element = 0; element < CHUNK_SIZE / 2; ++element) {
    if (column_of(element) >= length) acc[element] = 0;
  }
}

DEVICE void start_chunk_product(ChunkMatrix& acc, const ChunkFragments& left, const void* right, bool accumulate) {
  UNROLL
  for (int mma = 0; mma < CHUNK_MMAS; ++mma) {
    wgmma(acc, left[mma], advance_descriptor(wgmma_descriptor(right), mma * MMA_K_BYTES), accumulate || mma > 0);
  }
}

DEVICE void scan_chunk(State& state, ChunkMatrix& out, Inputs& stage, int length, int warp) {
  if (length < CHUNK_SIZE) clear_rows_from(stage.k, length, 0);

  ChunkMatrix updates;
  multiply_state(updates, out, state, stage);
  subtract_from_values(updates, stage, warp);
  clear_columns_from(updates, length);

  ChunkFragments rounded;
  round_to_fragments(rounded, updates);
  pin_registers(rounded);
  wgmma_fence();
  start_chunk_product(updates, rounded, stage.solve, false);
  float chunk_decay = stage.factors[0].chunk_decay;
  UNROLL
  for (int i = 0; i < HEAD_DIM / 2; ++i) state[i] *= chunk_decay;
  UNROLL
  for (int i = 0; i < CHUNK_SIZE / 2; ++i) out[i] *= stage.factors[column_of(i)].q_decay;
  wgmma_commit_and_wait();
  pin_registers(updates);

  ChunkFragments decayed;
  clear_columns_from(updates, length);
  round_to_fragments(rounded, updates);
  UNROLL
  for (int i = 0; i < CHUNK_SIZE / 2; ++i) updates[i] *= stage.factors[column_of(i)].k_tail;
  clear_columns_from(updates, length);
  round_to_fragments(decayed, updates);

  pin_registers(rounded);
  pin_registers(decayed);
  pin_registers(state);
  pin_registers(out);
  wgmma_fence();
  start_chunk_product(out, rounded, stage.scores, true);
  u64 keys = wgmma_descriptor(stage.k, sizeof(stage.k[0]));
  UNROLL
  for (int mma = 0; mma < CHUNK_MMAS; ++mma) {
    wgmma_transposed(state, decayed[mma], advance_descriptor(keys, 16 * mma * K_BLOCK_BYTES), true);
  }
  wgmma_commit_and_wait();
  pin_registers(state);
  pin_registers(out);
}

DEVICE void scan(Storage& storage, const GdnArguments& args, const ChunkArguments& chunk_args, int num_items,
                 int warp) {
  RingCursor<Inputs, NUM_INPUT_STAGES> inputs(storage.inputs);
  RingCursor<Outputs, NUM_OUTPUT_STAGES> outputs(storage.outputs);
  for (int item = first_item(); item < num_items; item += num_clusters()) {
    ChunkCursor chunk(chunk_args, item);
    StatePanel& stored = stored_state(args, chunk.slot, chunk.head, NUM_SCAN_WARPS * cluster_rank() + warp);
    State state;
    load_state(state, stored, chunk.position > 0);
    for (; chunk.has_chunk(); chunk.advance()) {
      ChunkMatrix out;
      scan_chunk(state, out, inputs.wait(), chunk.length(), warp);
      inputs.release();  // every load from the stage has fed a finished wgmma
      inputs.advance();

      Outputs& target = outputs.wait_until_free();
      UNROLL
      for (int i = 0; i < CHUNK_SIZE / 2; ++i) {
        target.values[column_of(i)][16 * warp + lane_index() / 4 + 8 * (i / 2 % 2)] = out[i];
      }
      outputs.publish();
      outputs.advance();
    }
    store_state(state, stored);
  }
}

// In the norm a thread has 8 values of a token, and takes one token in each pass.
constexpr int LANES_PER_TOKEN = BLOCK_VALUES / 8;
constexpr int TOKENS_PER_PASS = WARPGROUP_SIZE / LANES_PER_TOKEN;
constexpr int NUM_PASSES = CHUNK_SIZE / TOKENS_PER_PASS;
DEVICE int own_offset(int pass) { return pass * TOKENS_PER_PASS + threadIdx.x % WARPGROUP_SIZE / LANES_PER_TOKEN; }
DEVICE int own_column() { return 8 * (threadIdx.x % LANES_PER_TOKEN); }
DEVICE int own_first_dim() { return BLOCK_VALUES * cluster_rank() + own_column(); }

// Past the end of the row, any token's gate will do.
DEVICE void load_gates(uint4 (&gates)[NUM_PASSES], const GdnArguments& args, const ChunkCursor& chunk) {
  UNROLL
  for (int pass = 0; pass < NUM_PASSES; ++pass) {
    gates[pass] = args.z.eight(min(chunk.token + own_offset(pass), args.max_tokens - 1), chunk.head, own_first_dim());
  }
}

DEVICE void normalize(Storage& storage, const GdnArguments& args, const ChunkArguments& chunk_args, int num_items,
                      int warp) {
  Eight weight = Eight::load(args.norm_weight + own_first_dim());
  RingCursor<Outputs, NUM_OUTPUT_STAGES> outputs(storage.outputs);
  int num_chunks_done = 0;
  for (int item = first_item(); item < num_items; item += num_clusters()) {
    ChunkCursor chunk(chunk_args, item);
    uint4 z[NUM_PASSES];
    load_gates(z, args, chunk);
    while (chunk.has_chunk()) {
      int first_token = chunk.token;
      int length = chunk.length();
      Eight gates[NUM_PASSES];
      UNROLL
      for (int pass = 0; pass < NUM_PASSES; ++pass) gates[pass] = weighted_gates(z[pass], weight);
      chunk.advance();
      load_gates(z, args, chunk);

      const Outputs& source = outputs.wait();
      Eight values[NUM_PASSES];
      float sums[NUM_PASSES];
      UNROLL
      for (int pass = 0; pass < NUM_PASSES; ++pass) {
        values[pass] = Eight::load(&source.values[own_offset(pass)][own_column()]);
        sums[pass] = sum_over_lanes<LANES_PER_TOKEN>(values[pass].sum_of_squares());
      }
      outputs.release();
      outputs.advance();

      Inbox& inbox = storage.inboxes[num_chunks_done % 2];
      if (lane_index() == 0) inbox.arrived[warp].arrive_and_expect(sizeof(Inbox::sums) / NUM_NORM_WARPS);
      if (own_column() == 0) {
        UNROLL
        for (int pass = 0; pass < NUM_PASSES; ++pass) {
          send_to_block(cluster_rank() ^ 1, &inbox.sums[own_offset(pass)], sums[pass], inbox.arrived[warp]);
        }
      }
      inbox.arrived[warp].wait(num_chunks_done / 2 % 2);
      ++num_chunks_done;

      UNROLL
      for (int pass = 0; pass < NUM_PASSES; ++pass) {
        uint4 result = gated_rms_norm(values[pass], sums[pass] + inbox.sums[own_offset(pass)], gates[pass], args.eps);
        int offset = own_offset(pass);
        store_output_if(offset < length, args, first_token + offset, chunk.head, own_first_dim(), result);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ TensorMaps maps, const __grid_constant__ GdnArguments args,
                const __grid_constant__ ChunkArguments chunk_args) {
  pdl_launch_dependents();
  int num_items = chunk_args.spans.size() * NUM_V_HEADS;
  if (is_spare_block(num_items * CLUSTER_SIZE)) return;
  if (num_items == 0) return pdl_wait();

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    for (Inbox& inbox : storage.inboxes) {
      for (Mbarrier& barrier : inbox.arrived) barrier.init(1);
    }
    storage.inputs.init(1, NUM_SCAN_WARPS);
    storage.outputs.init(NUM_SCAN_WARPS, NUM_NORM_WARPS);
  }
  cluster_sync();
  pdl_wait();

  int warp = warp_index();
  if (warp < NUM_SCAN_WARPS) {
    take_consumer_registers();
    scan(storage, args, chunk_args, num_items, warp);
  } else if (warp < NUM_SCAN_WARPS + NUM_NORM_WARPS) {
    normalize(storage, args, chunk_args, num_items, warp - NUM_SCAN_WARPS);
  } else {
    keep_producer_registers();
    if (threadIdx.x % WARPGROUP_SIZE == 0) produce(storage, maps, chunk_args, num_items);
  }
}
