// Mamba-2's scan for prefill rows. triton/mamba2/chunked.py gives the equations.
//
// A work item is one head of one row. Only the state depends on the chunk before, so a block's warpgroups form a
// pipeline:
// - the producers, a warp to each stage, load a chunk's x, b and c by TMA, and compute its steps and decays;
// - one warpgroup carries the state in its accumulators, and leaves a rounded copy in shared memory before each chunk;
// - two more take the chunks in turn, and compute their outputs from those copies.
//
// The outputs are most of the work, and a row has fewer heads than a GPU has SMs. So the blocks of a cluster share an
// item: each carries the state through all chunks, and they take turns at the outputs.
#include "mamba2.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int NUM_STAGES = 4;
constexpr int NUM_OUTPUT_GROUPS = 2;
constexpr int STATE_GROUP = NUM_OUTPUT_GROUPS;
constexpr int STATE_K_BLOCKS = STATE_SIZE * sizeof(u16) / K_BLOCK_BYTES;
constexpr int CHUNK_MMAS = CHUNK_SIZE / 16;
static_assert(NUM_THREADS == (NUM_OUTPUT_GROUPS + 2) * WARPGROUP_SIZE && HEAD_DIM == WGMMA_M && CHUNK_SIZE == WGMMA_M);

static_assert(CLUSTER_SIZE == 2);

using Square = u8[WGMMA_M][K_BLOCK_BYTES];  // 64 x 64 numbers, swizzled

struct ScanMaps {
  TensorMap x, b, c;
};

// Two consecutive tokens. g is the running sum of log decays, in base 2.
struct alignas(16) TokenPair {
  float g[2];
  float step[2];
};

struct alignas(1024) Stage {
  Square x[1];
  Square b[STATE_K_BLOCKS];
  Square c[STATE_K_BLOCKS];
  TokenPair pairs[CHUNK_SIZE / 2];
  float2 update_weights[CHUNK_SIZE / 2];  // D[last] of the equations
};

struct alignas(1024) RoundedState {
  Square values[STATE_K_BLOCKS];  // [values, keys]
};

struct Storage {
  Ring<Stage, NUM_STAGES> stages;
  Ring<RoundedState, NUM_OUTPUT_GROUPS> states;
  Mbarrier state_is_read;  // by all blocks of the cluster, so that one may overwrite it
};

using StageCursor = RingCursor<Stage, NUM_STAGES>;
using StateCursor = RingCursor<RoundedState, NUM_OUTPUT_GROUPS>;

// Walks the chunks of one work item.
struct Chunk {
  int head;
  int first_token;
  int position;
  int num_remaining;

  DEVICE Chunk(WorkList rows, int item) : head(item % NUM_V_HEADS) {
    Span row = rows[item / NUM_V_HEADS];
    first_token = __shfl_sync(~0u, row.first_token(), 0);
    position = __shfl_sync(~0u, row.position(), 0);
    num_remaining = __shfl_sync(~0u, row.num_remaining(), 0);
  }

  DEVICE bool exists() const { return num_remaining > 0; }
  DEVICE int length() const { return chunk_length(position, num_remaining); }

  DEVICE void advance() {
    int count = length();
    first_token += count;
    position += count;
    num_remaining -= count;
  }
};

// A block counts the chunks of all its items.
DEVICE bool computes_outputs(u32 count) { return count % CLUSTER_SIZE == cluster_rank(); }
DEVICE int first_item() { return blockIdx.x / CLUSTER_SIZE; }
DEVICE int item_stride() { return gridDim.x / CLUSTER_SIZE; }

// The place of 8 numbers in a square.
DEVICE u8* piece_of(Square& square, int row, int piece) { return &square[row][16 * (piece ^ row % 8)]; }

// A lane has two tokens. Those past the chunk's end get a step of 0, and so leave the state alone.
DEVICE void produce_chunk(StageCursor& cursor, const ScanMaps& maps, const Mamba2Arguments& args, const Chunk& chunk,
                          bool needs_c) {
  int lane = lane_index();
  float rate = args.decay_rate[chunk.head] * -LOG2_E;
  float steps[2];
  UNROLL
  for (int e = 0; e < 2; ++e) {
    u16 dt = *args.dt.at(chunk.first_token + min(2 * lane + e, chunk.length() - 1), chunk.head);
    float step = softplus(unpack_half(dt, 0) + args.dt_bias[chunk.head]);
    steps[e] = 2 * lane + e < chunk.length() ? step : 0;
  }
  float before = __shfl_up_sync(~0u, prefix_sum<WARP_SIZE>(steps[0] * rate + steps[1] * rate), 1);
  float first = (lane ? before : 0) + steps[0] * rate;
  float second = first + steps[1] * rate;
  float last = __shfl_sync(~0u, second, WARP_SIZE - 1);

  Stage& stage = cursor.wait_until_free();
  stage.pairs[lane] = {{first, second}, {steps[0], steps[1]}};
  stage.update_weights[lane] = {fast_exp2(last - first) * steps[0], fast_exp2(last - second) * steps[1]};
  __syncwarp();
  if (lane != 0) return;

  Mbarrier& barrier = cursor.full_barrier();
  int group_block = chunk.head / HEADS_PER_GROUP * STATE_K_BLOCKS;
  barrier.arrive_and_expect(sizeof(stage.x) + sizeof(stage.b) + needs_c * sizeof(stage.c));
  tma_load_swizzled(stage.x, maps.x, barrier, chunk.first_token, chunk.head);
  tma_load_swizzled(stage.b, maps.b, barrier, chunk.first_token, group_block);
  if (needs_c) tma_load_swizzled(stage.c, maps.c, barrier, chunk.first_token, group_block);
}

DEVICE void produce(Storage& storage, const ScanMaps& maps, const Mamba2Arguments& args, WorkList rows, int num_items,
                    int own_stage) {
  StageCursor cursor(storage.stages);
  u32 count = 0;
  for (int item = first_item(); item < num_items; item += item_stride()) {
    for (Chunk chunk(rows, item); chunk.exists(); chunk.advance(), cursor.advance(), ++count) {
      if (count % NUM_STAGES == own_stage) produce_chunk(cursor, maps, args, chunk, computes_outputs(count));
      __syncwarp();
    }
  }
}

DEVICE void share_state(RoundedState& rounded, const WarpState& state, int warp) {
  UNROLL
  for (int step = 0; step < STATE_SIZE / 16; ++step) {
    u32 fragments[4];
    state.round(fragments, step);
    int piece = 2 * (step % 4) + lane_index() / 16;
    store_four_matrices(piece_of(rounded.values[step / 4], 16 * warp + lane_index() % 16, piece), fragments);
  }
  fence_async_proxy();
}

DEVICE void advance_state(WarpState& state, Stage& stage, int warp) {
  int lane = lane_index();
  u32 updates[CHUNK_MMAS][4];  // [values, tokens]
  UNROLL
  for (int mma = 0; mma < CHUNK_MMAS; ++mma) {
    int token = 16 * mma + lane % 8 + 8 * (lane / 16);
    load_four_matrices_transposed(updates[mma], piece_of(stage.x[0], token, 2 * warp + lane / 8 % 2));
    UNROLL
    for (int i = 0; i < 4; ++i) {
      float2 weights = stage.update_weights[8 * mma + 4 * (i / 2) + lane % 4];
      u32& pair = updates[mma][i];
      pair = pack_halves(unpack_half(pair, 0) * weights.x, unpack_half(pair, 1) * weights.y);
    }
  }
  state.decay(fast_exp2(stage.pairs[CHUNK_SIZE / 2 - 1].g[1]));

  u64 b = wgmma_descriptor(stage.b, sizeof(Square));
  pin_registers(updates);
  pin_registers(state.values);
  wgmma_fence();
  UNROLL
  for (int mma = 0; mma < CHUNK_MMAS; ++mma) {
    wgmma_transposed(state.values, updates[mma], advance_descriptor(b, 16 * mma * K_BLOCK_BYTES), true);
  }
  wgmma_commit_and_wait();
  pin_registers(state.values);
}

DEVICE void wait_until_state_is_read(Mbarrier& barrier, int parity) {
  __syncwarp();
  if (lane_index() == 0) {
    barrier.arrive();
    barrier.arrive_in_block(cluster_rank() ^ 1);
  }
  barrier.wait(parity);
}

DEVICE void carry_states(Storage& storage, const Mamba2Arguments& args, WorkList rows, int num_items, int warp) {
  StageCursor stages(storage.stages);
  StateCursor states(storage.states);
  u32 count = 0;
  for (int item = first_item(); item < num_items; item += item_stride()) {
    Chunk chunk(rows, item);
    int slot = rows[item / NUM_V_HEADS].slot();
    WarpState state;
    state.load(args, slot, chunk.head, chunk.position > 0);

    for (; chunk.exists(); chunk.advance(), stages.advance(), ++count) {
      Stage& stage = stages.wait();
      if (chunk.length() < CHUNK_SIZE) {
        clear_rows_from(stage.x, chunk.length(), STATE_GROUP);
        clear_rows_from(stage.b, chunk.length(), STATE_GROUP);
      }
      if (computes_outputs(count)) {
        share_state(states.wait_until_free(), state, warp);
        states.publish();
        states.advance();
      }

      advance_state(state, stage, warp);
      stages.release();
      if (!computes_outputs(count)) stages.release();  // in place of an output warpgroup
    }

    wait_until_state_is_read(storage.state_is_read, item / item_stride() % 2);
    if (cluster_rank() == 0) state.store(args, slot, chunk.head);
  }
}

// In a 64 x 64 result, element 4j + 2h + e of a thread is row 16 * warp + lane / 4 + 8h and column 8j + 2 * (lane % 4)
// + e.
using SquareSums = float[WGMMA_M / 2];

// Starts left @ right^T over all keys.
DEVICE void start_key_product(SquareSums& sums, const Square* left, const Square* right) {
  UNROLL
  for (int mma = 0; mma < STATE_SIZE / 16; ++mma) {
    int offset = mma / MMAS_PER_K_BLOCK * sizeof(Square) + mma % MMAS_PER_K_BLOCK * MMA_K_BYTES;
    wgmma(sums, advance_descriptor(wgmma_descriptor(left), offset), advance_descriptor(wgmma_descriptor(right), offset),
          mma > 0);
  }
}

// Turns C B^T and C S into the chunk's results.
DEVICE void add_scores(SquareSums& out, SquareSums& scores, const Stage& stage, int first_row) {
  UNROLL
  for (int h = 0; h < 2; ++h) {
    int row = first_row + 8 * h;
    float g = stage.pairs[row / 2].g[row % 2];
    float state_decay = fast_exp2(g);
    UNROLL
    for (int j = 0; j < CHUNK_SIZE / 8; ++j) {
      TokenPair pair = stage.pairs[4 * j + lane_index() % 4];
      UNROLL
      for (int e = 0; e < 2; ++e) {
        int element = 4 * j + 2 * h + e;
        float score = scores[element] * (fast_exp2(g - pair.g[e]) * pair.step[e]);
        scores[element] = 8 * j + 2 * (lane_index() % 4) + e <= row ? score : 0;
        out[element] *= state_decay;
      }
    }
  }
  u32 rounded[CHUNK_MMAS][4];
  round_to_fragments(rounded, scores);

  u64 x = wgmma_descriptor(stage.x, sizeof(Square));
  pin_registers(rounded);
  pin_registers(out);
  wgmma_fence();
  UNROLL
  for (int mma = 0; mma < CHUNK_MMAS; ++mma) {
    wgmma_transposed(out, rounded[mma], advance_descriptor(x, 16 * mma * K_BLOCK_BYTES), true);
  }
  wgmma_commit_and_wait();
  pin_registers(out);
}

DEVICE void output_chunk(StageCursor& stages, StateCursor& states, const Mamba2Arguments& args, const Chunk& chunk,
                         int warp) {
  int lane = lane_index();
  int first_row = 16 * warp + lane / 4;
  float skip = args.skip[chunk.head];
  u32 z[HEAD_DIM / 8][2];
  UNROLL
  for (int h = 0; h < 2; ++h) {
    int token = chunk.first_token + min(first_row + 8 * h, chunk.length() - 1);
    const u32* pairs = reinterpret_cast<const u32*>(args.z.at(token, chunk.head * HEAD_DIM)) + lane % 4;
    UNROLL
    for (int j = 0; j < HEAD_DIM / 8; ++j) z[j][h] = pairs[4 * j];
  }

  Stage& stage = stages.wait();
  const RoundedState& state = states.wait();
  SquareSums scores, out;
  wgmma_fence();
  start_key_product(scores, stage.c, stage.b);
  start_key_product(out, stage.c, state.values);
  wgmma_commit_and_wait();
  pin_registers(scores);
  pin_registers(out);
  states.release();
  add_scores(out, scores, stage, first_row);

  u32 x[HEAD_DIM / 16][4];
  UNROLL
  for (int step = 0; step < HEAD_DIM / 16; ++step) {
    load_four_matrices(x[step], piece_of(stage.x[0], 16 * warp + lane % 16, 2 * step + lane / 16));
  }
  fence_async_proxy();
  stages.release();

  UNROLL
  for (int h = 0; h < 2; ++h) {
    if (first_row + 8 * h >= chunk.length()) return;
    auto target = reinterpret_cast<float2*>(args.out_at(chunk.first_token + first_row + 8 * h, chunk.head, 0));
    UNROLL
    for (int j = 0; j < HEAD_DIM / 8; ++j) {
      auto gated = [&](int e) {
        float own_x = unpack_half(x[j / 2][2 * (j % 2) + h], e);
        return gated_output(out[4 * j + 2 * h + e], own_x, unpack_half(z[j][h], e), skip);
      };
      target[4 * j + lane % 4] = {gated(0), gated(1)};
    }
  }
}

DEVICE void output_chunks(Storage& storage, const Mamba2Arguments& args, WorkList rows, int num_items, int group,
                          int warp) {
  StageCursor stages(storage.stages);
  StateCursor states(storage.states);
  u32 count = 0;
  for (int item = first_item(); item < num_items; item += item_stride()) {
    for (Chunk chunk(rows, item); chunk.exists(); chunk.advance(), stages.advance(), ++count) {
      if (!computes_outputs(count)) continue;
      if (count / CLUSTER_SIZE % NUM_OUTPUT_GROUPS == group) output_chunk(stages, states, args, chunk, warp);
      __syncwarp();
      states.advance();
    }
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1)
    KERNEL_NAME(const __grid_constant__ ScanMaps maps, const __grid_constant__ Mamba2Arguments args,
                const WorkList rows) {
  pdl_launch_dependents();
  int num_items = __shfl_sync(~0u, rows.size(), 0) * NUM_V_HEADS;
  if (first_item() > 0 && first_item() >= num_items)
    return;  // one must wait, as the next kernel waits for this one alone

  Storage& storage = shared_storage<Storage>();
  if (threadIdx.x == 0) {
    storage.state_is_read.init(CLUSTER_SIZE * NUM_PANELS);
    storage.stages.init(1, 2 * NUM_PANELS);
    storage.states.init(NUM_PANELS, NUM_PANELS);
  }
  cluster_sync_stores();
  pdl_wait();

  int group = warp_index() / 4;
  int warp = warp_index() % 4;
  if (group < NUM_OUTPUT_GROUPS) {
    output_chunks(storage, args, rows, num_items, group, warp);
  } else if (group == STATE_GROUP) {
    carry_states(storage, args, rows, num_items, warp);
  } else {
    produce(storage, maps, args, rows, num_items, warp);
  }
}
