// The gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks: Improving Mamba2 with Delta Rule", 2024) as
// a chunked scan. Decode's recurrence is the same scan with chunks of one token.
//
// For a chunk that starts from the state S, with G[i] the decay from its start through token i and D[i][j] the decay
// after token j through token i:
//
//   u[i]   = beta[i] * (v[i] - G[i] * k[i] @ S - sum over j < i of D[i][j] * (k[i] . k[j]) * u[j])
//   out[i] = G[i] * q[i] @ S + sum over j <= i of D[i][j] * (q[i] . k[j]) * u[j]
//   S      = G[last] * S + sum over j of D[last][j] * outer(k[j], u[j])
//
// A task is one value head of one row. Draft tokens run on a copy of the state, and each leaves a *buffered update*:
// its k, its u and its decay. The next row first applies those of the drafts that were accepted.
#include "kernels/recurrent/drafts.h"
#include "kernels/recurrent/matmul.h"

namespace longstride::ISA {
namespace {

struct GatedDeltaRule {
  static constexpr Size STRIDE = MAX_HEAD_DIM + ROW_PADDING;

  // A single token is memory-bound, so each of its two passes over the state prefetches half of the next state. This is
  // the amount for one row of one panel.
  static constexpr Size PREFETCH_BYTES = PANEL_WIDTH * sizeof(float) / NUM_PREFETCH_STREAMS / 2;

  struct Scratch {
    float kq[2 * GDN_CHUNK_SIZE][STRIDE];        // the chunk's keys, and then its queries
    float kq_state[2 * GDN_CHUNK_SIZE][STRIDE];  // kq @ S; the keys' rows then become u, and the queries' rows out
    float draft_state[MAX_HEAD_DIM * MAX_HEAD_DIM];
  };

  const Tensor &q, &k, &v, &z, &a, &b;
  const float* decay_rate;
  const float* dt_bias;
  const RMSNorm& norm;
  const bool sigmoid_gate;
  const Tensor& out;

  // kq_state = kq @ S
  NOINLINE void read_state(const float* state, Size num_tokens, Scratch& scratch, Prefetcher& prefetcher) const {
    const MatrixView<float> result{scratch.kq_state[0], STRIDE};
    if (num_tokens > 1) {
      matmul<STRIDE, 1>(scratch.kq[0], {state, v.width}, 2 * num_tokens, k.width, v.width, /*beta=*/0, result, [] {});
      return;
    }

    // A few rows of the state at a time, so that memory is read nearly in order.
    constexpr Size DEPTH = HEAD_DIM_MULTIPLE;
    const auto prefetch = [&]() INLINE_LAMBDA { prefetcher.advance(DEPTH * PREFETCH_BYTES); };
    for (Size d = 0; d < k.width; d += DEPTH) {
      const float beta = d > 0;
      matmul<STRIDE, 1>(scratch.kq[0] + d, {state + d * v.width, v.width}, 2, DEPTH, v.width, beta, result, prefetch);
    }
  }

  // S = decay * S + keys^T @ u
  NOINLINE void update_state(float* state, float decay, Size num_tokens, Scratch& scratch,
                             Prefetcher& prefetcher) const {
    const float* keys = scratch.kq[0];
    const float* u = scratch.kq_state[0];
    if (num_tokens > 1) {
      matmul<1, STRIDE>(keys, {u, STRIDE}, k.width, num_tokens, v.width, decay, {state, v.width}, [] {});
      return;
    }

    const Size head_v_dim = v.width;
    for (Size d = 0; d < k.width; ++d) {
      prefetcher.advance(head_v_dim * PREFETCH_BYTES / PANEL_WIDTH);
      const VecF key = splat(keys[d]);
      for (Size c = 0; c < head_v_dim; c += HEAD_DIM_MULTIPLE) {
        UNROLL
        for (Size i = 0; i < HEAD_DIM_MULTIPLE; i += LANES) {
          store(state + c + i, fma(key, load(u + c + i), load(state + c + i) * decay));
        }
      }
      state += head_v_dim;
    }
  }

  static void scale_row(const float* x, float scale, Size size, float* to) {
    for (Size i = 0; i < size; i += LANES) store(to + i, load(x + i) * scale);
  }

  static float inverse_l2_norm(const float* x, Size size) { return 1 / __builtin_sqrtf(dot(x, x, size) + 1e-6f); }
  static float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }
  static float sigmoid(float x) { return 1 / (1 + __builtin_expf(-x)); }

  INLINE void load_keys_and_queries(Size first_token, Size num_tokens, Size head, Scratch& scratch) const {
    const Size k_head = head / (v.num_heads / k.num_heads);
    for (Size i = 0; i < num_tokens; ++i) {
      const float* key = at(k, first_token + i, k_head);
      const float* query = at(q, first_token + i, k_head);
      scale_row(key, inverse_l2_norm(key, k.width), k.width, scratch.kq[i]);
      scale_row(query, inverse_l2_norm(query, k.width) / __builtin_sqrtf(k.width), k.width, scratch.kq[num_tokens + i]);
    }
  }

  // Writes RMSNorm(result) times the SiLU or the sigmoid of z.
  INLINE void write_gated_output(const float* result, Size token, Size head) const {
    const float inv_rms = inverse_rms(result, v.width, norm.eps);
    const float* gate = at(z, token, head);
    float* to = at(out, token, head);
    for (Size c = 0; c < v.width; c += LANES) {
      const VecF factor = sigmoid_gate ? ISA::sigmoid(load(gate + c)) : silu(load(gate + c));
      store(to + c, load(result + c) * inv_rms * load(norm.weight + c) * factor);
    }
  }

  // Runs one chunk of one head, and returns its decay, G[last].
  float run_chunk(Size first_token, Size num_tokens, Size head, float* state, Scratch& scratch,
                  Prefetcher& prefetcher) const {
    auto* keys = scratch.kq;
    auto* queries = scratch.kq + num_tokens;
    auto* u = scratch.kq_state;
    auto* results = scratch.kq_state + num_tokens;
    load_keys_and_queries(first_token, num_tokens, head, scratch);
    read_state(state, num_tokens, scratch, prefetcher);

    float chunk_decay = 1;              // G[i]
    float decay_since[GDN_CHUNK_SIZE];  // D[i]
    for (Size i = 0; i < num_tokens; ++i) {
      const Size token = first_token + i;
      const float decay = __builtin_expf(-decay_rate[head] * softplus(*at(a, token, head) + dt_bias[head]));
      const float beta = sigmoid(*at(b, token, head));
      chunk_decay *= decay;

      float decayed_kk[GDN_CHUNK_SIZE];
      float decayed_qk[GDN_CHUNK_SIZE];
      for (Size j = 0; j < i; ++j) {
        decay_since[j] *= decay;
        decayed_kk[j] = decay_since[j] * dot(keys[i], keys[j], k.width);
        decayed_qk[j] = decay_since[j] * dot(queries[i], keys[j], k.width);
      }
      decay_since[i] = 1;
      const VecF own_qk = splat(dot(queries[i], keys[i], k.width));

      const float* value = at(v, token, head);
      for (Size c = 0; c < v.width; c += LANES) {
        VecF predicted_value = load(u[i] + c) * chunk_decay;
        VecF result = load(results[i] + c) * chunk_decay;
        for (Size j = 0; j < i; ++j) {
          predicted_value = fma(splat(decayed_kk[j]), load(u[j] + c), predicted_value);
          result = fma(splat(decayed_qk[j]), load(u[j] + c), result);
        }
        const VecF delta = (load(value + c) - predicted_value) * beta;
        store(u[i] + c, delta);
        store(results[i] + c, fma(own_qk, delta, result));
      }
      write_gated_output(results[i], token, head);
    }

    for (Size j = 0; j + 1 < num_tokens; ++j) scale_row(keys[j], decay_since[j], k.width, keys[j]);
    update_state(state, chunk_decay, num_tokens, scratch, prefetcher);
    return chunk_decay;
  }

  // The floats in one head's buffered update.
  Size update_width() const { return k.width + v.width + 1; }

  // Saves the update of the chunk of one token that has just run.
  void save_update(float* update, float decay, const Scratch& scratch) const {
    copy_floats(update, scratch.kq[0], k.width);
    copy_floats(update + k.width, scratch.kq_state[0], v.width);
    update[k.width + v.width] = decay;
  }

  void apply_update(const float* update, float* state, Scratch& scratch) const {
    copy_floats(scratch.kq[0], update, k.width);
    copy_floats(scratch.kq_state[0], update + k.width, v.width);
    Prefetcher prefetcher = Prefetcher::over(state, k.width * v.width * sizeof(float));
    update_state(state, update[k.width + v.width], /*num_tokens=*/1, scratch, prefetcher);
  }

  // Runs one head of one row. Its last chunk prefetches `next_state`.
  INLINE void run_row(const Layout& layout, Size row, Size head, Size chunk_size, float* state, const float* next_state,
                      const Tensor& buffered_updates, Scratch& scratch) const {
    const Size state_size = k.width * v.width;
    const Size position = layout.rows.position[row];
    const Size length = layout.rows.length[row];
    const Size first_draft = length - layout.rows.num_drafts[row];
    const auto update_of = [&](Size draft) {
      return at(buffered_updates, layout.rows.slot[row], draft) + head * update_width();
    };

    if (position == 0) zero_floats(state, state_size);
    for (Size draft = 0; draft < layout.rows.num_accepted[row]; ++draft) apply_update(update_of(draft), state, scratch);

    for (Size i = 0; i < length;) {
      if (i == first_draft) {
        copy_floats(scratch.draft_state, state, state_size);
        state = scratch.draft_state;
      }
      const Size num_tokens = min(length - i, chunk_size - (position + i) % chunk_size);
      const bool is_last_chunk = i + num_tokens == length;
      Prefetcher prefetcher = Prefetcher::over(is_last_chunk ? next_state : state, state_size * sizeof(float));
      const float decay = run_chunk(layout.query_start_loc[row] + i, num_tokens, head, state, scratch, prefetcher);
      if (i >= first_draft) save_update(update_of(i - first_draft), decay, scratch);
      i += num_tokens;
    }
  }
};

}  // namespace

void gated_delta_rule(Worker& worker, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& z,
                      const Tensor& a, const Tensor& b, const float* decay_rate, const float* dt_bias,
                      const RMSNorm& norm, bool sigmoid_gate, const Tensor& ssm_state, const Tensor& buffered_updates,
                      const Layout& layout, const Tensor& out) {
  const Size max_drafts = buffered_updates.num_heads;
  if (!check_drafts_fit(worker, layout, max_drafts)) return;

  const GatedDeltaRule rule{q, k, v, z, a, b, decay_rate, dt_bias, norm, sigmoid_gate, out};
  auto& scratch = *static_cast<GatedDeltaRule::Scratch*>(worker.thread_scratch(sizeof(GatedDeltaRule::Scratch)));
  const Size num_tasks = *layout.num_rows * v.num_heads;
  const auto state_of = [&](Size task) {
    return at(ssm_state, layout.rows.slot[task / v.num_heads], task % v.num_heads);
  };

  Size task = worker.claim_task();
  while (task < num_tasks) {
    const Size row = task / v.num_heads;
    const Size head = task % v.num_heads;
    const bool is_prefill = layout.rows.position[row] < layout.rows.prompt_length[row];
    const Size chunk_size = is_prefill ? GDN_CHUNK_SIZE : 1;

    // A decode task claims its successor at once, to prefetch that state, unless another thread might be left idle.
    const bool claims_early = !is_prefill && task + 2 * worker.num_threads <= num_tasks;
    const Size prefetched_task = claims_early ? worker.claim_task() : task;
    const float* next_state = state_of(min(prefetched_task, num_tasks - 1));

    rule.run_row(layout, row, head, chunk_size, state_of(task), next_state, buffered_updates, scratch);
    task = claims_early ? prefetched_task : worker.claim_task();
  }
}

}  // namespace longstride::ISA
