// Mamba-2's selective scan (Dao and Gu, "Transformers are SSMs", 2024). A task is one head of one row.
//
// A prefill row is a chunked scan. For a chunk that starts from the state S, with G[i] the decay from its start through
// token i and D[i][j] the decay after token j through token i:
//
//   out[i] = G[i] * c[i] @ S + sum over j <= i of D[i][j] * step[j] * (c[i] . b[j]) * x[j]
//   S      = G[last] * S + sum over j of outer(b[j], D[last][j] * step[j] * x[j])
//
// The scores c[i] . b[j] are the same for all heads of a group, so they are computed once, before a barrier.
//
// A decode token updates the state and reads it in one pass. Draft tokens write to a copy of the state, and each leaves
// a *buffered update*: its b, its step * x and its decay. The next row first applies those of the accepted drafts.
#include "kernels/recurrent/drafts.h"
#include "kernels/recurrent/matmul.h"

namespace longstride::ISA {
namespace {

constexpr Size CHUNK_SIZE = GDN_CHUNK_SIZE;

INLINE bool is_prefill(const Layout& layout, Size row) {
  return layout.rows.position[row] < layout.rows.prompt_length[row];
}

// What one token does to a head's state: S = decay * S + outer(b, value).
struct Update {
  const float* b;
  const float* value;
  float decay;
};

struct Mamba2Scan {
  static constexpr Size STRIDE = MAX_HEAD_DIM + ROW_PADDING;

  // A chunk's inputs are copied here, since rows of the activations may all fall in one set of the L1 cache.
  struct Scratch {
    float projections[CHUNK_SIZE][STRIDE];  // G * c, and later b
    float values[CHUNK_SIZE][STRIDE];
    float results[CHUNK_SIZE][STRIDE];
    float weights[CHUNK_SIZE][CHUNK_SIZE];  // of x[j] in out[i]
    float draft_state[MAX_HEAD_DIM * MAX_HEAD_DIM];
  };

  const Tensor &x, &b, &c, &z, &dt;
  const float *decay_rate, *dt_bias, *skip;
  const Layout& layout;
  const Tensor& out;
  float* scores = nullptr;  // [prefill token][group][CHUNK_SIZE]

  const Size head_dim = x.width;
  const Size state_size = b.width;

  Size group_of(Size head) const { return head / (x.num_heads / b.num_heads); }
  float* scores_of(Size token, Size group) const { return scores + (token * b.num_heads + group) * CHUNK_SIZE; }
  VecF steps_of(VecF inputs, Size head) const { return softplus(inputs + dt_bias[head]); }
  VecF decays_of(VecF steps, Size head) const { return exp(steps * -decay_rate[head]); }

  static INLINE void scale_row(const float* from, float scale, Size size, float* to) {
    for (Size i = 0; i < size; i += LANES) store(to + i, load(from + i) * scale);
  }

  // Writes (result + skip * x) * silu(z).
  INLINE void write_gated_output(const float* result, Size token, Size head) const {
    const float* input = at(x, token, head);
    const float* gate = at(z, token, head);
    float* to = at(out, token, head);
    for (Size i = 0; i < head_dim; i += LANES) {
      store(to + i, fma(splat(skip[head]), load(input + i), load(result + i)) * silu(load(gate + i)));
    }
  }

  // Prefill

  // Scores a token against those up to it in its chunk. The later places get zeros.
  void compute_scores(Size token, Size group) const {
    const Size row = layout.token_row[token];
    if (!is_prefill(layout, row)) return;
    const Size num_earlier = min(Size(layout.positions[token]) % CHUNK_SIZE, token - layout.query_start_loc[row]);
    float* to = scores_of(token, group);
    for (Size j = 0; j < CHUNK_SIZE; ++j) {
      to[j] = j <= num_earlier ? dot(at(c, token, group), at(b, token - num_earlier + j, group), state_size) : 0;
    }
  }

  NOINLINE void run_chunk(Size first_token, Size num_tokens, Size head, float* state, Scratch& scratch) const {
    const Size group = group_of(head);
    float steps[CHUNK_SIZE] = {};
    float decays[CHUNK_SIZE];
    for (Size i = 0; i < num_tokens; ++i) steps[i] = at(dt, first_token + i)[head];
    for (Size i = 0; i < CHUNK_SIZE; i += LANES) {
      store(steps + i, steps_of(load(steps + i), head));
      store(decays + i, decays_of(load(steps + i), head));
    }

    float chunk_decay = 1;           // G[i]
    float factors[CHUNK_SIZE] = {};  // D[i] * step
    for (Size i = 0; i < num_tokens; ++i) {
      const Size token = first_token + i;
      chunk_decay *= decays[i];
      for (Size j = 0; j < CHUNK_SIZE; ++j) factors[j] = j == i ? steps[i] : factors[j] * decays[i];
      const float* token_scores = scores_of(token, group);
      for (Size j = 0; j < CHUNK_SIZE; j += LANES)
        store(scratch.weights[i] + j, load(token_scores + j) * load(factors + j));
      scale_row(at(c, token, group), chunk_decay, state_size, scratch.projections[i]);
      scale_row(at(x, token, head), 1, head_dim, scratch.values[i]);
    }

    const MatrixView<float> results{scratch.results[0], STRIDE};
    const MatrixView<const float> values{scratch.values[0], STRIDE};
    matmul<STRIDE, 1>(scratch.projections[0], {state, head_dim}, num_tokens, state_size, head_dim, /*beta=*/0, results,
                      [] {});
    matmul<CHUNK_SIZE, 1>(scratch.weights[0], values, num_tokens, num_tokens, head_dim, /*beta=*/1, results, [] {});

    for (Size i = 0; i < num_tokens; ++i) {
      write_gated_output(scratch.results[i], first_token + i, head);
      scale_row(at(b, first_token + i, group), 1, state_size, scratch.projections[i]);
      scale_row(scratch.values[i], factors[i], head_dim, scratch.values[i]);
    }
    matmul<1, STRIDE>(scratch.projections[0], values, state_size, num_tokens, head_dim, chunk_decay, {state, head_dim},
                      [] {});
  }

  // A head takes a few lines from each of a chunk's rows, which no hardware prefetcher foresees.
  INLINE void prefetch_inputs(Range tokens, Size head) const {
    for (Size token = tokens.begin; token < tokens.end; ++token) {
      prefetch_line(at(dt, token) + head, 0);
      for (Size offset = 0; offset < head_dim * Size(sizeof(float)); offset += CACHE_LINE) {
        prefetch_line(at(x, token, head), offset);
        prefetch_line(at(z, token, head), offset);
        prefetch_line(at(out, token, head), offset);
      }
    }
  }

  void run_prefill_row(Size row, Size head, float* state, Scratch& scratch) const {
    const Size end = layout.query_start_loc[row] + layout.rows.length[row];
    for (Size token = layout.query_start_loc[row]; token < end;) {
      const Size next = min(end, token + CHUNK_SIZE - layout.positions[token] % CHUNK_SIZE);
      prefetch_inputs({next, min(end, next + CHUNK_SIZE)}, head);
      run_chunk(token, next - token, head, state, scratch);
      token = next;
    }
  }

  // Decode

  // Does `step` for some vectors of columns, from `column` on.
  template <int Vectors>
  INLINE void step_columns(const Update& update, const float* query, const float* from, float* to, Size column,
                           float* result, Prefetcher& prefetcher) const {
    VecF values[Vectors];
    VecF sums[Vectors] = {};
    UNROLL
    for (int v = 0; v < Vectors; ++v) values[v] = load(update.value + column + v * LANES);

    const VecF decay = splat(update.decay);
    for (Size n = 0, offset = column; n < state_size; ++n, offset += head_dim) {
      prefetcher.advance(Vectors * sizeof(VecF) / NUM_PREFETCH_STREAMS);
      const VecF key = splat(update.b[n]);
      const VecF weight = splat(query[n]);
      UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const VecF state = fma(key, values[v], load(from + offset + v * LANES) * decay);
        store(to + offset + v * LANES, state);
        sums[v] = fma(weight, state, sums[v]);
      }
    }
    UNROLL
    for (int v = 0; v < Vectors; ++v) store(result + column + v * LANES, sums[v]);
  }

  // Updates the state `from` into `to`, and writes query @ to. Meanwhile it prefetches `next_state`.
  NOINLINE void step(const Update& update, const float* query, const float* from, float* to, float* result,
                     const float* next_state) const {
    constexpr int WIDE = 4;
    Prefetcher prefetcher = Prefetcher::over(next_state, state_size * head_dim * sizeof(float));
    Size column = 0;
    for (; column + WIDE * LANES <= head_dim; column += WIDE * LANES) {
      step_columns<WIDE>(update, query, from, to, column, result, prefetcher);
    }
    for (; column < head_dim; column += LANES) step_columns<1>(update, query, from, to, column, result, prefetcher);
  }

  void run_decode_row(Size row, Size head, float* state, const float* next_state, const Tensor& buffered_updates,
                      Scratch& scratch) const {
    const Size group = group_of(head);
    const Size length = layout.rows.length[row];
    const Size first_draft = length - layout.rows.num_drafts[row];
    float* value = scratch.values[0];
    float* result = scratch.results[0];
    const auto buffer_of = [&](Size draft) {
      return at(buffered_updates, layout.rows.slot[row], draft) + head * (state_size + head_dim + 1);
    };

    for (Size draft = 0; draft < layout.rows.num_accepted[row]; ++draft) {
      const float* buffer = buffer_of(draft);
      const Update update{.b = buffer, .value = buffer + state_size, .decay = buffer[state_size + head_dim]};
      step(update, /*query=*/update.b, state, state, result, state);  // its result is not used
    }

    const float* from = state;
    for (Size i = 0; i < length; ++i) {
      const Size token = layout.query_start_loc[row] + i;
      const VecF steps = steps_of(splat(at(dt, token)[head]), head);
      scale_row(at(x, token, head), steps[0], head_dim, value);
      const Update update{.b = at(b, token, group), .value = value, .decay = decays_of(steps, head)[0]};

      float* to = i < first_draft ? state : scratch.draft_state;
      step(update, at(c, token, group), from, to, result, i + 1 == length ? next_state : to);
      write_gated_output(result, token, head);
      from = to;

      if (i >= first_draft) {
        float* buffer = buffer_of(i - first_draft);
        copy_floats(buffer, update.b, state_size);
        copy_floats(buffer + state_size, value, head_dim);
        buffer[state_size + head_dim] = update.decay;
      }
    }
  }
};

}  // namespace

void mamba2_scan(Worker& worker, const Tensor& x, const Tensor& b, const Tensor& c, const Tensor& z, const Tensor& dt,
                 const float* decay_rate, const float* dt_bias, const float* skip, const Tensor& ssm_state,
                 const Tensor& buffered_updates, const Layout& layout, const Tensor& out) {
  const Size max_drafts = buffered_updates.num_heads;
  if (!check_drafts_fit(worker, layout, max_drafts)) return;

  Mamba2Scan scan{x, b, c, z, dt, decay_rate, dt_bias, skip, layout, out};
  const Size num_rows = *layout.num_rows;
  bool has_prefill = false;
  for (Size row = 0; row < num_rows; ++row) has_prefill |= is_prefill(layout, row);
  if (has_prefill) {
    const Size num_score_rows = *layout.num_tokens * b.num_heads;
    scan.scores = static_cast<float*>(worker.shared_scratch(num_score_rows * CHUNK_SIZE * sizeof(float)));
    parallel_for(worker, num_score_rows, [&](Size i) { scan.compute_scores(i / b.num_heads, i % b.num_heads); });
    worker.barrier();
  }

  auto& scratch = *static_cast<Mamba2Scan::Scratch*>(worker.thread_scratch(sizeof(Mamba2Scan::Scratch)));
  const Size num_tasks = num_rows * x.num_heads;
  const auto state_of = [&](Size task) {
    return at(ssm_state, layout.rows.slot[task / x.num_heads], task % x.num_heads);
  };
  const auto run_task = [&](Size task, Size next_task) {
    const Size row = task / x.num_heads;
    const Size head = task % x.num_heads;
    float* state = state_of(task);
    if (layout.rows.position[row] == 0) zero_floats(state, ssm_state.width);
    if (is_prefill(layout, row)) {
      scan.run_prefill_row(row, head, state, scratch);
    } else {
      scan.run_decode_row(row, head, state, state_of(next_task), buffered_updates, scratch);
    }
  };

  if (has_prefill) return parallel_for_dynamic(worker, num_tasks, [&](Size task) { run_task(task, task); });

  // Decode is bound by memory, so a thread takes runs of neighbouring states and prefetches each during the one before.
  parallel_for_stealing(worker, num_tasks, [&](Range tasks) {
    for (Size task = tasks.begin; task < tasks.end; ++task) run_task(task, min(task + 1, num_tasks - 1));
  });
}

}  // namespace longstride::ISA
