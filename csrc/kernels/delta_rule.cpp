// The gated delta rule as a chunked scan. The recurrence is the same scan with chunks of one token.
//
// For a chunk that starts from the state S, with G[i] the decay from its start through token i and D[i][j] the decay
// after token j through token i:
//
//   u[i]   = beta[i] * (v[i] - G[i] * k[i] @ S - sum over j < i of D[i][j] * (k[i] . k[j]) * u[j])
//   out[i] = G[i] * q[i] @ S + sum over j <= i of D[i][j] * (q[i] . k[j]) * u[j]
//   S      = G[last] * S + sum over j of D[last][j] * outer(k[j], u[j])
#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace longstride::ISA {
namespace {

struct DeltaRule {
  const Tensor &q, &k, &v, &z, &a, &b;
  const float *decay_rate, *decay_bias;
  const Norm& norm;
  const Tensor& out;

  static constexpr Size STRIDE = MAX_HEAD + 16;  // spreads rows over the sets of the cache
  static constexpr Size SLAB = 16;               // rows of the state that are read together

  struct Scratch {
    float probes[2 * SCAN_CHUNK][STRIDE];    // the chunk's keys, then its queries
    float answers[2 * SCAN_CHUNK][STRIDE];   // probes @ S; the keys' rows then become u, and the queries' rows out
    float draft_state[MAX_HEAD * MAX_HEAD];  // drafts change a copy
  };

  // c = keep * c + a @ b, where the rows of `a` are ARow apart and its columns AColumn.
  // It calls before_tile(rows) before each tile.
  template <Size ARow, Size AColumn>
  static INLINE void multiply(const float* a, Strided<const float> b, Size rows, Size depth, Size columns, float keep,
                              Strided<float> c, auto before_tile) {
    for_tiles(rows, [&](Size r, auto height) INLINED {
      const auto tile = [&](Size i, auto vectors) INLINED {
        before_tile(height.value);
        forget_loads();
        multiply_tile<Float32, height.value, vectors.value>({a + r * ARow, ARow, AColumn}, {b.data + i, b.row}, depth,
                                                            keep, {c.data + r * c.row + i, c.row});
      };
      Size i = 0;
      for (; i + PANEL <= columns; i += PANEL) tile(i, Constant<2>{});
      if (PANEL > 16 && i < columns) tile(i, Constant<1>{});
    });
  }

  // One token is bound by memory, so its two passes over the state each fetch half of the `next` one.
  static constexpr Size PACE = PANEL * sizeof(float) / STREAMS / 2;

  __attribute__((noinline)) void probe(const float* state, Size count, Scratch& scratch, Prefetcher& next) const {
    const Strided<float> answers{scratch.answers[0], STRIDE};
    if (count > 1)
      return multiply<STRIDE, 1>(scratch.probes[0], {state, v.size}, 2 * count, k.size, v.size, 0, answers,
                                 [](Size) {});
    for (Size d = 0; d < k.size; d += SLAB) {
      multiply<STRIDE, 1>(scratch.probes[0] + d, {state + d * v.size, v.size}, 2, SLAB, v.size, d > 0, answers,
                          [&](Size) INLINED { next.advance(SLAB * PACE); });
    }
  }

  __attribute__((noinline)) void update(float* state, float decay, Size count, Scratch& scratch,
                                        Prefetcher& next) const {
    if (count > 1)
      return multiply<1, STRIDE>(scratch.probes[0], {scratch.answers[0], STRIDE}, k.size, count, v.size, decay,
                                 {state, v.size}, [](Size) {});
    const Size size = v.size;
    for (Size d = 0; d < k.size; ++d, state += size) {
      next.advance(size * PACE / PANEL);
      const F key = splat(scratch.probes[0][d]);
      for (Size c = 0; c < size; c += 16) {
        UNROLL for (Size i = 0; i < 16; i += LANES)
            store(state + c + i, fma(key, load(scratch.answers[0] + c + i), load(state + c + i) * decay));
      }
    }
  }

  static void scale_row(const float* x, float factor, Size size, float* to) {
    for (Size i = 0; i < size; i += LANES) store(to + i, load(x + i) * factor);
  }

  static float inverse_length(const float* x, Size size) { return 1 / __builtin_sqrtf(dot(x, x, size) + 1e-6f); }
  static float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

  // A note is what one token did to the state: its key, its u and its decay.
  Size note_size() const { return k.size + v.size + 1; }

  void write_note(float* note, float decay, const Scratch& scratch) const {
    __builtin_memcpy(note, scratch.probes[0], k.size * sizeof(float));
    __builtin_memcpy(note + k.size, scratch.answers[0], v.size * sizeof(float));
    note[k.size + v.size] = decay;
  }

  void replay_note(const float* note, float* state, Scratch& scratch) const {
    __builtin_memcpy(scratch.probes[0], note, k.size * sizeof(float));
    __builtin_memcpy(scratch.answers[0], note + k.size, v.size * sizeof(float));
    Prefetcher itself = Prefetcher::over(state, k.size * v.size * sizeof(float));
    update(state, note[k.size + v.size], 1, scratch, itself);
  }

  // Returns the chunk's decay.
  float gdn_chunk_size(Size first, Size count, Size head, float* state, Scratch& scratch, Prefetcher& next) const {
    const Size key_head = head / (v.heads / k.heads);
    auto *keys = scratch.probes, *queries = keys + count, *updates = scratch.answers, *results = updates + count;
    for (Size i = 0; i < count; ++i) {
      const float *key = at(k, first + i, key_head), *query = at(q, first + i, key_head);
      scale_row(key, inverse_length(key, k.size), k.size, keys[i]);
      scale_row(query, inverse_length(query, k.size) / __builtin_sqrtf(k.size), k.size, queries[i]);
    }
    probe(state, count, scratch, next);

    float since_start = 1, since[SCAN_CHUNK];  // G[i] and D[i]
    for (Size i = 0; i < count; ++i) {
      const Size token = first + i;
      const float decay = __builtin_expf(-decay_rate[head] * softplus(*at(a, token, head) + decay_bias[head]));
      const float beta = 1 / (1 + __builtin_expf(-*at(b, token, head)));
      float key_overlap[SCAN_CHUNK], query_overlap[SCAN_CHUNK];
      since_start *= decay;
      for (Size j = 0; j < i; ++j) {
        since[j] *= decay;
        key_overlap[j] = since[j] * dot(keys[i], keys[j], k.size);
        query_overlap[j] = since[j] * dot(queries[i], keys[j], k.size);
      }
      since[i] = 1;
      const F own_overlap = splat(dot(queries[i], keys[i], k.size));
      const float *value = at(v, token, head), *gate = at(z, token, head);
      for (Size c = 0; c < v.size; c += LANES) {
        F known = load(updates[i] + c) * since_start, result = load(results[i] + c) * since_start;
        for (Size j = 0; j < i; ++j) {
          known = fma(splat(key_overlap[j]), load(updates[j] + c), known);
          result = fma(splat(query_overlap[j]), load(updates[j] + c), result);
        }
        const F u = (load(value + c) - known) * beta;
        store(updates[i] + c, u);
        store(results[i] + c, fma(own_overlap, u, result));
      }
      const float inverse = inverse_rms(results[i], v.size, norm.eps);
      float* to = at(out, token, head);
      for (Size c = 0; c < v.size; c += LANES) {
        store(to + c, load(results[i] + c) * inverse * load(norm.weight + c) * silu(load(gate + c)));
      }
    }

    for (Size j = 0; j + 1 < count; ++j) scale_row(keys[j], since[j], k.size, keys[j]);
    update(state, since_start, count, scratch, next);
    return since_start;
  }
};

}  // namespace

void delta_rule(Worker& worker, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& z, const Tensor& a,
                const Tensor& b, const float* decay_rate, const float* decay_bias, const Norm& norm,
                const Tensor& states, const Tensor& held, const Layout& layout, const Tensor& out) {
  if (!drafts_fit(worker, layout, held.heads)) return;
  const DeltaRule rule{q, k, v, z, a, b, decay_rate, decay_bias, norm, out};
  auto& scratch = *static_cast<DeltaRule::Scratch*>(worker.scratch(sizeof(DeltaRule::Scratch)));
  const auto state_of = [&](Size task) { return at(states, layout.row_slot[task / v.heads], task % v.heads); };
  const Size tasks = *layout.live_rows * v.heads;
  for (Size task = worker.claim(), following; task < tasks; task = following) {
    const Size row = task / v.heads, position = layout.row_position[row], length = layout.row_length[row];
    const Size chunk = position < layout.row_prompt_length[row] ? SCAN_CHUNK : 1;
    // A short task claims its follower at once, to prefetch that state, unless another thread might be left idle.
    const bool early = chunk == 1 && task + 2 * worker.count <= tasks;
    following = early ? worker.claim() : task;
    float *state = state_of(task), *ahead = state_of(min(following, tasks - 1));
    if (position == 0) __builtin_memset(state, 0, states.size * sizeof(float));
    const Size head = task % v.heads, sure = length - layout.row_drafts[row];
    const auto note = [&](Size draft) { return at(held, layout.row_slot[row], draft) + head * rule.note_size(); };
    for (Size i = 0; i < layout.row_accepted[row]; ++i) rule.replay_note(note(i), state, scratch);
    for (Size i = 0, count; i < length; i += count) {
      if (i == sure)
        state = static_cast<float*>(__builtin_memcpy(scratch.draft_state, state, states.size * sizeof(float)));
      count = min(length - i, chunk - (position + i) % chunk);
      Prefetcher next = Prefetcher::over(i + count < length ? state : ahead, states.size * sizeof(float));
      const float decay = rule.gdn_chunk_size(layout.query_start_loc[row] + i, count, head, state, scratch, next);
      if (i >= sure) rule.write_note(note(i - sure), decay, scratch);
    }
    if (!early) following = worker.claim();
  }
}

}  // namespace longstride::ISA
