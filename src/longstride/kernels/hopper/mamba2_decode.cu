// Mamba-2's scan for decode rows. triton/mamba2/recurrent.py gives the equations.
//
// A work item is one head of one row, and its cost is reading the state, of which each warp holds 16 values in
// registers. Several blocks share an SM, so that some load while others compute. For each interval of 16 tokens a block
// 1. gathers the buffered and the new tokens in shared memory, with 8 threads to a token, and buffers the new ones;
// 2. computes the outputs. Every warp computes the 16 x 16 scores for itself, which is cheaper than a barrier; and
// 3. gates and stores the outputs, again with 8 threads to a token.
#include "decode_interval.cuh"
#include "mamba2.cuh"
#include "pipeline.cuh"

static_assert(NUM_THREADS == NUM_PANELS * WARP_SIZE);

struct BufferedUpdate {
  uint4 b[STATE_SIZE / 8];
  uint4 x[HEAD_DIM / 8];
  float padding[3];
  float step;
};

using Decode = DecodeArguments<BufferedUpdate>;

// The padding spreads the rows of each matrix over all banks.
struct alignas(16) Storage {
  u16 b[INTERVAL][STATE_SIZE + 8];
  u16 c[INTERVAL][STATE_SIZE + 8];
  u16 x[INTERVAL][HEAD_DIM + 8];
  float out[INTERVAL][HEAD_DIM + 4];
  float steps[INTERVAL];
};

// In steps 1 and 3 a thread has this token of the interval, and this piece of 8 numbers in every 64.
DEVICE int own_offset() { return threadIdx.x / 8; }
DEVICE int own_piece() { return threadIdx.x % 8; }

constexpr int PIECES_PER_THREAD = STATE_SIZE / 64;

struct TokenInputs {
  uint4 b[PIECES_PER_THREAD] = {};
  uint4 c[PIECES_PER_THREAD] = {};
  uint4 x = {};
  uint4 z = {};
  float step = 0;
};

DEVICE TokenInputs load_token(const Mamba2Arguments& args, const Decode& decode, const Interval& interval,
                              float dt_bias) {
  NewTokens fresh = interval.new_tokens();
  int piece = own_piece();
  TokenInputs inputs;
  if (own_offset() < fresh.begin) {
    const BufferedUpdate& buffered = interval.buffered(decode, own_offset());
    UNROLL
    for (int i = 0; i < PIECES_PER_THREAD; ++i) inputs.b[i] = __ldcg(&buffered.b[8 * i + piece]);
    inputs.x = __ldcg(&buffered.x[piece]);
    inputs.step = __ldcg(&buffered.step);
  }

  pdl_wait();
  if (fresh.contains(own_offset())) {
    int token = interval.token(own_offset());
    auto load_piece = [&](const TokenMatrix& matrix, int first_column) {
      return *reinterpret_cast<const uint4*>(matrix.at(token, first_column + 8 * piece));
    };
    UNROLL
    for (int i = 0; i < PIECES_PER_THREAD; ++i) {
      inputs.b[i] = load_piece(args.b, interval.head / HEADS_PER_GROUP * STATE_SIZE + 64 * i);
      inputs.c[i] = load_piece(args.c, interval.head / HEADS_PER_GROUP * STATE_SIZE + 64 * i);
    }
    inputs.x = load_piece(args.x, interval.head * HEAD_DIM);
    inputs.z = load_piece(args.z, interval.head * HEAD_DIM);
    inputs.step = softplus(unpack_half(*args.dt.at(token, interval.head), 0) + dt_bias);
  }
  return inputs;
}

// Step 1. New tokens overwrite the buffered updates of earlier intervals, so a barrier must have followed their loads.
DEVICE void share_token(Storage& storage, const Decode& decode, const Interval& interval, const TokenInputs& inputs) {
  int offset = own_offset();
  int piece = own_piece();
  UNROLL
  for (int i = 0; i < PIECES_PER_THREAD; ++i) {
    reinterpret_cast<uint4*>(storage.b[offset])[8 * i + piece] = inputs.b[i];
    reinterpret_cast<uint4*>(storage.c[offset])[8 * i + piece] = inputs.c[i];
  }
  reinterpret_cast<uint4*>(storage.x[offset])[piece] = inputs.x;
  if (piece == 0) storage.steps[offset] = inputs.step;
  __syncthreads();

  bool is_in_stored_state = interval.start < interval.stored_start;
  if (!interval.new_tokens().contains(offset) || is_in_stored_state) return;
  BufferedUpdate& buffered = interval.buffered(decode, offset);
  UNROLL
  for (int i = 0; i < PIECES_PER_THREAD; ++i) buffered.b[8 * i + piece] = inputs.b[i];
  buffered.x[piece] = inputs.x;
  if (piece == 0) buffered.step = inputs.step;
}

// Step 2. Lane t holds token t's running sum of log decays in `g`.
DEVICE void compute_outputs(Storage& storage, const WarpState& state, const u32 (&x)[4], float g, int warp) {
  Matrix scores = {};  // [tokens, tokens]
  Matrix out = {};     // [values, tokens]
  UNROLL
  for (int step = 0; step < STATE_SIZE / 16; ++step) {
    u32 b[4], c[4], rounded_state[4];
    int first_dim = 16 * step + 8 * (lane_index() / 16);
    load_four_matrices(b, &storage.b[lane_index() % 16][first_dim]);
    load_four_matrices(c, &storage.c[lane_index() % 16][first_dim]);
    state.round(rounded_state, step);
    UNROLL
    for (int n = 0; n < 2; ++n) {
      multiply_half(scores, c, b, n);
      multiply_half(out, rounded_state, c, n);
    }
  }

  UNROLL
  for (int element = 0; element < 8; ++element) {
    int i = row_of(element);
    int j = column_of(element);
    float g_j = __shfl_sync(~0u, g, j);
    float decay = fast_exp(__shfl_sync(~0u, g, i) - g_j) * storage.steps[j];
    scores[element] = j <= i ? scores[element] * decay : 0;
    out[element] *= fast_exp(g_j);
  }

  u32 rounded_scores[1][4];
  round_to_fragments(rounded_scores, scores);
  UNROLL
  for (int n = 0; n < 2; ++n) multiply_half(out, x, rounded_scores[0], n);
  UNROLL
  for (int element = 0; element < 8; ++element) {
    storage.out[column_of(element)][16 * warp + row_of(element)] = out[element];
  }
}

// Moves the state to the end of a whole interval.
DEVICE void advance_state(WarpState& state, const u32 (&x)[4], const Storage& storage, float g) {
  float g_last = __shfl_sync(~0u, g, INTERVAL - 1);
  u32 rounded[1][4];
  decay_to_interval_end(rounded, x, storage.steps, g, g_last);

  state.decay(fast_exp(g_last));
  UNROLL
  for (int step = 0; step < STATE_SIZE / 16; ++step) {
    u32 b[4];
    load_transposed(b, storage.b, 16 * step);
    UNROLL
    for (int n = 0; n < 2; ++n) multiply_half(&state.values[8 * step], rounded[0], b, n);
  }
}

// Step 3.
DEVICE void store_token(const Storage& storage, const Mamba2Arguments& args, const Interval& interval,
                        const TokenInputs& inputs, float skip) {
  if (!interval.new_tokens().contains(own_offset())) return;
  Eight out = Eight::load(&storage.out[own_offset()][8 * own_piece()]);
  Eight x = Eight::of_halves(inputs.x);
  Eight z = Eight::of_halves(inputs.z);
  float* values = out.values;
  UNROLL
  for (int i = 0; i < 8; ++i) values[i] = gated_output(values[i], x.values[i], z.values[i], skip);

  auto target = reinterpret_cast<float4*>(args.out_at(interval.token(own_offset()), interval.head, 8 * own_piece()));
  target[0] = {values[0], values[1], values[2], values[3]};
  target[1] = {values[4], values[5], values[6], values[7]};
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Mamba2Arguments args, const __grid_constant__ Decode decode) {
  pdl_launch_dependents();
  int num_items = decode.rows.size() * NUM_V_HEADS;
  Storage& storage = shared_storage<Storage>();
  int warp = warp_index();

  for (int item = blockIdx.x; item < num_items; item += gridDim.x) {
    Interval interval(RowRecord(decode.rows, item), item);
    float decay_rate = args.decay_rate[interval.head];
    float dt_bias = args.dt_bias[interval.head];
    float skip = args.skip[interval.head];
    WarpState state;
    state.load(args, interval.slot, interval.head, interval.has_state);

    for (; interval.start < interval.row_end; interval.start += INTERVAL) {
      TokenInputs inputs = load_token(args, decode, interval, dt_bias);
      share_token(storage, decode, interval, inputs);

      u32 x[4];
      load_transposed(x, storage.x, 16 * warp);
      float g = prefix_sum<INTERVAL>(storage.steps[lane_index() % INTERVAL] * -decay_rate);
      compute_outputs(storage, state, x, g, warp);
      if (interval.end() < interval.row_end || interval.start < interval.stored_start) {
        advance_state(state, x, storage, g);
        if (interval.end() == interval.stored_start) state.store(args, interval.slot, interval.head);
      }
      __syncthreads();

      store_token(storage, args, interval, inputs, skip);
    }
  }
  if (blockIdx.x == 0) pdl_wait();  // the next kernel waits for this one alone
}
