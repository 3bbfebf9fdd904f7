// The gated delta rule for decode rows, with its gated RMSNorm. triton/gdn/recurrent.py gives the equations.
//
// A work item is one value head of one row, and its cost is reading the state. Each warp has 16 values of the state in
// shared memory, and loads the next item's by TMA as soon as it has multiplied by them. Two blocks share an SM. For
// each interval of 16 tokens a block
// 1. gathers the buffered and the new tokens in shared memory, with 16 threads to a token;
// 2. solves for the new updates and outputs, with a warp to 16 values. Every warp computes the 16 x 16 matrices for
//    itself, which is cheaper than a barrier; and
// 3. normalises the outputs and buffers the updates, again with 16 threads to a token.
#include "decode_interval.cuh"
#include "gdn.cuh"
#include "pipeline.cuh"

constexpr int NUM_WARPS = NUM_THREADS / WARP_SIZE;
constexpr int ROW_PITCH = HEAD_DIM + 8;  // spreads the rows of a matrix over all banks

struct BufferedUpdate {
  u16 key[HEAD_DIM];
  u16 update[HEAD_DIM];
  float log_decay;
  float padding[3];
};

using Decode = DecodeArguments<BufferedUpdate>;

struct alignas(128) Storage {
  StatePanel state[NUM_WARPS];
  Mbarrier state_loaded[NUM_WARPS];
  u16 q[INTERVAL][ROW_PITCH];
  u16 k[INTERVAL][ROW_PITCH];
  u16 v[INTERVAL][ROW_PITCH];  // of a new token; a buffered one has its update here
  u16 updates[INTERVAL][ROW_PITCH];
  float out[INTERVAL][HEAD_DIM + 4];
  float norm_weight[HEAD_DIM];
  float log_decay[INTERVAL];
  float beta[INTERVAL];
  float q_scale[INTERVAL];
  float k_scale[INTERVAL];
};

struct Products {
  Matrix k_state = {};  // [values, tokens]
  Matrix q_state = {};
  Matrix k_k = {};  // [tokens, tokens]
  Matrix q_k = {};
};

DEVICE Products multiply_by_keys(const StatePanel& state, const Storage& storage) {
  Products products;
  UNROLL
  for (int step = 0; step < HEAD_DIM / 16; ++step) {
    u32 q[4], k[4], rounded_state[4];
    int first_dim = 16 * step + 8 * (lane_index() / 16);
    load_four_matrices(q, &storage.q[lane_index() % 16][first_dim]);
    load_four_matrices(k, &storage.k[lane_index() % 16][first_dim]);
    UNROLL
    for (int i = 0; i < 2; ++i) {
      float4 four = state[2 * step + i][lane_index()];
      rounded_state[2 * i] = pack_halves(four.x, four.y);
      rounded_state[2 * i + 1] = pack_halves(four.z, four.w);
    }
    UNROLL
    for (int n = 0; n < 2; ++n) {
      multiply_half(products.k_k, k, k, n);
      multiply_half(products.q_k, q, k, n);
      multiply_half(products.k_state, rounded_state, k, n);
      multiply_half(products.q_state, rounded_state, q, n);
    }
  }
  return products;
}

// Writes the new tokens' updates and outputs to shared memory, and leaves all the updates in `updates`.
// Lane t holds token t's running sum of log decays in `g`.
DEVICE void solve_interval(u32 (&updates)[1][4], const Products& products, Storage& storage, NewTokens fresh, float g,
                           int warp) {
  u32 packed_v[4];
  load_transposed(packed_v, storage.v, 16 * warp);

  Matrix minus_lower, scores, errors, out, found;
  UNROLL
  for (int element = 0; element < 8; ++element) {
    int i = row_of(element);
    int j = column_of(element);
    float g_j = __shfl_sync(~0u, g, j);
    float decay = fast_exp(__shfl_sync(~0u, g, i) - g_j) * storage.k_scale[j];
    minus_lower[element] = j < i ? products.k_k[element] * decay * -(storage.beta[i] * storage.k_scale[i]) : 0;
    scores[element] = j <= i ? products.q_k[element] * decay : 0;

    float v = unpack_half(packed_v[element / 2], element % 2);
    float state_decay = fast_exp(g_j);
    errors[element] = (v - state_decay * storage.k_scale[j] * products.k_state[element]) * storage.beta[j];
    out[element] = state_decay * products.q_state[element];
    found[element] = j < fresh.begin ? v : 0;
  }

  // Forward substitution, a token at a time.
  u32 rounded_lower[1][4], rounded_scores[1][4];
  round_to_fragments(rounded_lower, minus_lower);
  round_to_fragments(rounded_scores, scores);
  round_to_fragments(updates, found);
  UNROLL
  for (int n = 0; n < 2; ++n) {
    for (int token = max(fresh.begin, 8 * n); token < min(fresh.end, 8 * n + 8); ++token) {
      Matrix solved;
      UNROLL
      for (int element = 4 * n; element < 4 * n + 4; ++element) solved[element] = errors[element];
      multiply_half(solved, updates[0], rounded_lower[0], n);
      UNROLL
      for (int element = 4 * n; element < 4 * n + 4; ++element) {
        if (column_of(element) == token) found[element] = solved[element];
      }
      round_to_fragments(updates, found);
    }
  }

  UNROLL
  for (int n = 0; n < 2; ++n) multiply_half(out, updates[0], rounded_scores[0], n);
  UNROLL
  for (int element = 0; element < 8; ++element) {
    int token = column_of(element);
    int value = 16 * warp + row_of(element);
    storage.out[token][value] = out[element] * storage.q_scale[token];
    storage.updates[token][value] = updates[0][element / 2] >> 16 * (element % 2);
  }
}

// Moves the state to the end of a whole interval.
DEVICE void advance_state(StatePanel& state, const u32 (&updates)[4], const Storage& storage, float g) {
  float g_last = __shfl_sync(~0u, g, INTERVAL - 1);
  u32 rounded[1][4];
  decay_to_interval_end(rounded, updates, storage.k_scale, g, g_last);

  float state_decay = fast_exp(g_last);
  UNROLL
  for (int step = 0; step < HEAD_DIM / 16; ++step) {
    u32 keys[4];
    load_transposed(keys, storage.k, 16 * step);
    UNROLL
    for (int n = 0; n < 2; ++n) {
      float4& four = state[2 * step + n][lane_index()];
      float acc[4] = {four.x * state_decay, four.y * state_decay, four.z * state_decay, four.w * state_decay};
      u32 columns[2] = {keys[n], keys[n + 2]};
      mma_m16n8k16(acc, rounded[0], columns);
      four = {acc[0], acc[1], acc[2], acc[3]};
    }
  }
}

// In steps 1 and 3, a thread has these 8 dimensions of this token of the interval.
DEVICE int own_offset() { return threadIdx.x / 16; }
DEVICE int own_first_dim() { return 8 * (threadIdx.x % 16); }

// What a thread loads of its token, one interval ahead. Nothing is computed on it until then.
struct TokenInputs {
  uint4 q = {};
  uint4 k = {};
  uint4 v = {};
  uint4 z = {};
  u16 a = 0;
  u16 b = 0;
  float decay_rate = 0;
  float dt_bias = 0;
  float log_decay = 0;
};

DEVICE TokenInputs load_token(const GdnArguments& args, const Decode& decode, const Interval& interval) {
  NewTokens fresh = interval.new_tokens();
  int head = interval.head;
  int first_dim = own_first_dim();
  TokenInputs inputs;
  inputs.decay_rate = args.decay_rate[head];
  inputs.dt_bias = args.dt_bias[head];
  if (own_offset() < fresh.begin) {
    const BufferedUpdate& buffered = interval.buffered(decode, own_offset());
    inputs.k = __ldcg(reinterpret_cast<const uint4*>(&buffered.key[first_dim]));
    inputs.v = __ldcg(reinterpret_cast<const uint4*>(&buffered.update[first_dim]));
    inputs.log_decay = __ldcg(&buffered.log_decay);
  }
  pdl_wait();
  if (fresh.contains(own_offset())) {
    int token = interval.token(own_offset());
    inputs.q = args.q.eight(token, head / GROUP_SIZE, first_dim);
    inputs.k = args.k.eight(token, head / GROUP_SIZE, first_dim);
    inputs.v = args.v.eight(token, head, first_dim);
    inputs.z = args.z.eight(token, head, first_dim);
    inputs.a = args.a.scalar(token, head);
    inputs.b = args.b.scalar(token, head);
  }
  return inputs;
}

// Step 1. It completes `inputs.log_decay`.
DEVICE void share_token(Storage& storage, TokenInputs& inputs, NewTokens fresh) {
  int offset = own_offset();
  *reinterpret_cast<uint4*>(&storage.q[offset][own_first_dim()]) = inputs.q;
  *reinterpret_cast<uint4*>(&storage.k[offset][own_first_dim()]) = inputs.k;
  *reinterpret_cast<uint4*>(&storage.v[offset][own_first_dim()]) = inputs.v;

  float k_scale = inverse_l2_norm(head_sum_of_squares(Eight::of_halves(inputs.k)));
  float q_scale = 0;
  float beta = 0;
  if (fresh.contains(offset) || fresh.contains(offset ^ 1)) {  // a warp has two tokens
    q_scale = inverse_l2_norm(head_sum_of_squares(Eight::of_halves(inputs.q))) * QUERY_SCALE;
    beta = sigmoid(unpack_half(inputs.b, 0));
    float log_decay = -inputs.decay_rate * softplus(unpack_half(inputs.a, 0) + inputs.dt_bias);
    if (fresh.contains(offset)) inputs.log_decay = log_decay;
  }
  if (own_first_dim() == 0) {
    storage.log_decay[offset] = inputs.log_decay;
    storage.beta[offset] = beta;
    storage.q_scale[offset] = q_scale;
    storage.k_scale[offset] = k_scale;
  }
}

// Step 3.
DEVICE void finish_token(const Storage& storage, const GdnArguments& args, const Decode& decode,
                         const Interval& interval, const TokenInputs& inputs) {
  NewTokens fresh = interval.new_tokens();
  int offset = own_offset();
  int first_dim = own_first_dim();
  if (!fresh.contains(offset) && !fresh.contains(offset ^ 1)) return;

  Eight gates = weighted_gates(inputs.z, Eight::load(&storage.norm_weight[first_dim]));
  Eight values = Eight::load(&storage.out[offset][first_dim]);
  uint4 out = gated_rms_norm(values, head_sum_of_squares(values), gates, args.eps);
  store_output_if(fresh.contains(offset), args, interval.token(offset), interval.head, first_dim, out);

  if (!fresh.contains(offset) || interval.start < interval.stored_start) return;  // the stored state includes it
  BufferedUpdate& buffered = interval.buffered(decode, offset);
  uint4 update = *reinterpret_cast<const uint4*>(&storage.updates[offset][first_dim]);
  *reinterpret_cast<uint4*>(&buffered.key[first_dim]) = inputs.k;
  *reinterpret_cast<uint4*>(&buffered.update[first_dim]) = update;
  if (first_dim == 0) buffered.log_decay = inputs.log_decay;
}

// A warp's panel of the state in shared memory.
class WarpState {
 public:
  StatePanel& panel;

  DEVICE WarpState(Storage& storage, const GdnArguments& args)
      : panel(storage.state[warp_index()]),
        loaded_(storage.state_loaded[warp_index()]),
        args_(args),
        warp_(warp_index()) {
    if (lane_index() == 0) loaded_.init(1);
  }

  DEVICE void start_loading(const Interval& interval) {
    fence_async_proxy();
    __syncwarp();
    if (lane_index() != 0) return;
    loaded_.arrive_and_expect(sizeof(StatePanel));
    tma_load_bytes(panel, stored(interval), sizeof(StatePanel), loaded_, EVICT_FIRST);
  }

  DEVICE void finish_loading(const Interval& interval) {
    loaded_.wait(parity_);
    parity_ ^= 1;
    if (interval.has_state) return;
    UNROLL
    for (int j = 0; j < HEAD_DIM / 8; ++j) panel[j][lane_index()] = {0, 0, 0, 0};
  }

  DEVICE void store(const Interval& interval) const {
    UNROLL
    for (int j = 0; j < HEAD_DIM / 8; ++j) stored(interval)[j][lane_index()] = panel[j][lane_index()];
  }

 private:
  DEVICE StatePanel& stored(const Interval& interval) const {
    return stored_state(args_, interval.slot, interval.head, warp_);
  }

  Mbarrier& loaded_;
  const GdnArguments& args_;
  int warp_;
  int parity_ = 0;
};

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 2)
    KERNEL_NAME(const __grid_constant__ GdnArguments args, const __grid_constant__ Decode decode) {
  pdl_launch_dependents();
  int num_items = decode.rows.size() * NUM_V_HEADS;
  if (is_spare_block(num_items)) return;
  if (num_items == 0) return pdl_wait();

  Storage& storage = shared_storage<Storage>();
  int warp = warp_index();
  auto row_of_item = [&](int item) { return RowRecord(decode.rows, min(item, num_items - 1)); };
  Interval interval(row_of_item(blockIdx.x), blockIdx.x);
  RowRecord next_row = row_of_item(blockIdx.x + gridDim.x);
  WarpState state(storage, args);
  state.start_loading(interval);
  if (threadIdx.x < HEAD_DIM) storage.norm_weight[threadIdx.x] = args.norm_weight[threadIdx.x];
  TokenInputs inputs = load_token(args, decode, interval);

  for (int item = blockIdx.x; item < num_items; item += gridDim.x) {
    bool has_next_item = item + gridDim.x < num_items;
    for (bool is_first = true, is_last = false; !is_last; is_first = false) {
      is_last = interval.end() >= interval.row_end;
      share_token(storage, inputs, interval.new_tokens());
      __syncthreads();

      Interval next = interval;
      next.start += INTERVAL;
      if (is_last) {
        next = Interval(next_row, item + gridDim.x);
        next_row = row_of_item(item + 2 * gridDim.x);
      }
      TokenInputs next_inputs;
      if (!is_last || has_next_item) next_inputs = load_token(args, decode, next);

      if (is_first) state.finish_loading(interval);
      Products products = multiply_by_keys(state.panel, storage);
      bool advances = !is_last || interval.start < interval.stored_start;
      if (has_next_item && !advances) state.start_loading(next);

      float g = prefix_sum<INTERVAL>(storage.log_decay[lane_index() % INTERVAL]);
      u32 updates[1][4];
      solve_interval(updates, products, storage, interval.new_tokens(), g, warp);
      if (advances) {
        advance_state(state.panel, updates[0], storage, g);
        if (interval.end() == interval.stored_start) state.store(interval);
        if (has_next_item && is_last) state.start_loading(next);
      }
      __syncthreads();

      finish_token(storage, args, decode, interval, inputs);
      interval = next;
      inputs = next_inputs;
    }
  }
}
