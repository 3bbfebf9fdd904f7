// DeepSeek-V4's sparse attention. As in multi-head latent attention (MLA; "DeepSeek-V2", 2024), one vector a token is
// both key and value for all heads. Each head also has an attention sink, and the output takes the inverse of RoPE.
//
// A token's keys are its sliding window, and then its entries of the compressed KV, cut into partitions. As in paged
// attention, the softmax is taken over each partition alone and the states are merged in order. There are two
// schedules, which give the same bits:
//
//   by tokens   a thread takes a group of one token's heads through all its partitions, and merges as it goes
//   split-KV    threads share out the partitions, and merge after a barrier; for few tokens
//
// With decode context parallelism (DCP) it takes this rank's keys, and also writes their log-sum-exp (LSE).
#include "kernels/deepseek_v4/caches.h"
#include "kernels/deepseek_v4/mqa_scores.h"

namespace longstride::ISA {
namespace {

struct SparseMla {
  static constexpr Size KEYS_PER_PARTITION = 64;
  static constexpr Size MAX_GROUP_HEADS = 64;  // at most this many heads share a pass over the keys
  static constexpr Size SCORE_STRIDE = MAX_GROUP_HEADS + ROW_PADDING;
  static constexpr Size MIN_TASKS_PER_THREAD = 4;
  static constexpr Size MAX_STATE_BYTES = 128 << 20;  // split-KV is not used if its states would take more

  // The attention of a group of heads over some keys. Each head's weighted sum of values, not yet divided by its
  // `sums`, follows it in memory.
  struct alignas(CACHE_LINE) State {
    float max_scores[MAX_GROUP_HEADS];
    float sums[MAX_GROUP_HEADS];  // of exp(score - max score)

    float* output(Size head) { return reinterpret_cast<float*>(this + 1) + head * KEY_STRIDE; }
  };

  // What the outputs of two states are multiplied by when they are merged.
  struct MergeScales {
    float old_scales[MAX_GROUP_HEADS];
    float new_scales[MAX_GROUP_HEADS];
  };

  struct Scratch {
    float queries[MAX_GROUP_HEADS * MAX_MLA_HEAD_DIM];
    float keys[KEYS_PER_PARTITION][KEY_STRIDE];
    float scores[KEYS_PER_PARTITION][SCORE_STRIDE];
    State state;
    float state_outputs[MAX_GROUP_HEADS][KEY_STRIDE];  // reached through `state`
  };

  // The keys that one token attends to.
  struct TokenKeys {
    Range window;  // of positions
    VisibleEntries entries;
    Size count;

    Size token() const { return entries.token; }
    bool has_sink() const { return window.end > window.begin; }
    Size num_partitions() const { return max(ceil_div(count, KEYS_PER_PARTITION), 1); }  // with DCP, it may be empty
  };

  Worker& worker;
  const Tensor& q;
  const Tensor& cos_sin;
  const Tensor& kv;
  const Tensor& out;
  const Tensor& lse;  // absent without DCP
  const bool normalize_q;
  const float q_norm_eps;
  const SlidingWindow& window;
  const float* sinks;
  const CompressedKV& compressed_kv;
  const IndexMatrix& topk_indices;
  const Layout& layout;

  const Size num_tokens = *layout.num_tokens;
  const Size head_dim = q.width;
  const Size group_size = num_tokens >= MIN_TASKS_PER_THREAD * worker.num_threads ? MAX_GROUP_HEADS : PANEL_WIDTH;
  const Size num_groups = ceil_div(q.num_heads, group_size);
  const Size state_bytes = sizeof(State) + min(group_size, q.num_heads) * KEY_STRIDE * sizeof(float);
  Scratch& scratch = *static_cast<Scratch*>(worker.thread_scratch(sizeof(Scratch)));

  void run() const {
    const bool has_many_tasks = num_tokens * num_groups >= MIN_TASKS_PER_THREAD * worker.num_threads;
    const bool groups_divide_evenly = num_groups % worker.num_threads == 0;
    if (has_many_tasks || groups_divide_evenly) return run_by_tokens();

    Size num_states = 0;
    for (Size token = 0; token < num_tokens; ++token) num_states += num_groups * keys_of(token).num_partitions();
    if (num_states * state_bytes > MAX_STATE_BYTES) return run_by_tokens();

    auto* states = static_cast<std::byte*>(worker.shared_scratch(num_states * state_bytes));
    run_split_kv_tasks(states, num_states);
    worker.barrier();
    merge_split_kv_states(states);
  }

  TokenKeys keys_of(Size token) const {
    const Size row = layout.token_row[token];
    const Size next_position = layout.positions[token] + 1;
    Range positions = window.bidirectional
                          ? Range{max(layout.rows.position[row] - window.size, 0), end_position(layout, row)}
                          : Range{max(next_position - window.size, 0), next_position};
    const Sequences& sequences = layout.sequences;
    if (lse.data && layout.positions[token] % sequences.dcp_size != sequences.dcp_rank) positions = {0, 0};

    const VisibleEntries entries{worker, compressed_kv, layout, token};
    const Size num_entries = topk_indices.data ? count_valid_indices(topk_indices, token) : entries.count;
    return {.window = positions, .entries = entries, .count = positions.end - positions.begin + num_entries};
  }

  Size heads_in_group(Size group) const { return min(group_size, q.num_heads - group * group_size); }

  // One partition

  // The scale of the scores, 1 / sqrt(head_dim), cancels the sqrt(head_dim) in RMSNorm.
  QueryPanels load_queries(Size token, Size group) const {
    const QueryPanels queries{scratch.queries, heads_in_group(group), head_dim};
    queries.load_heads(q, cos_sin, token, group * group_size, [&](VecF sum_of_squares) {
      return 1.f / sqrt(normalize_q ? sum_of_squares + q_norm_eps * head_dim : splat(float(head_dim)));
    });
    return queries;
  }

  // Finds the compressed entries among a partition's keys, and returns how many. The partition may be past the last.
  Size locate_entries(const TokenKeys& keys, Size partition, const std::byte** entries) const {
    const Size window_size = keys.window.end - keys.window.begin;
    const Size begin = max(partition * KEYS_PER_PARTITION - window_size, 0);
    const Size end = min((partition + 1) * KEYS_PER_PARTITION, keys.count) - window_size;
    Size count = 0;
    for (Size i = begin; i < end; ++i) {
      const Size entry = topk_indices.data ? at(topk_indices, keys.token())[i] : i;
      entries[count++] = keys.entries[entry];
    }
    return count;
  }

  // Turns the scores into unnormalized probabilities, and writes the state's maxima and sums.
  void softmax(Size num_keys, Size num_heads, State& state) const {
    for (Size head = 0; head < num_heads; head += LANES) {
      VecF max_score = splat(-__FLT_MAX__);
      for (Size key = 0; key < num_keys; ++key) max_score = max(load(scratch.scores[key] + head), max_score);

      VecF sum{};
      for (Size key = 0; key < num_keys; ++key) {
        const VecF prob = exp(load(scratch.scores[key] + head) - max_score);
        store(scratch.scores[key] + head, prob);
        sum += prob;
      }
      store(state.max_scores + head, max_score);
      store(state.sums + head, sum);
    }
  }

  static INLINE VecF merge_values(VecF old_value, VecF old_scale, VecF new_value, VecF new_scale) {
    return fma(old_value, old_scale, new_value * new_scale);
  }

  // Merges the maxima and sums of two states, and writes the scales with which their outputs must be merged.
  static void merge_statistics(State& into, const State& from, Size num_heads, MergeScales& scales) {
    for (Size head = 0; head < num_heads; head += LANES) {
      const VecF old_max = load(into.max_scores + head);
      const VecF new_max = load(from.max_scores + head);
      const VecF max_score = max(old_max, new_max);
      const VecF old_scale = exp(old_max - max_score);
      const VecF new_scale = exp(new_max - max_score);
      store(into.max_scores + head, max_score);
      store(into.sums + head, merge_values(load(into.sums + head), old_scale, load(from.sums + head), new_scale));
      store(scales.old_scales + head, old_scale);
      store(scales.new_scales + head, new_scale);
    }
  }

  // Computes P @ V for `Rows` heads. It merges that into the state's outputs if there are `scales`, or else stores it.
  template <int Rows>
  NOINLINE void sum_values(Size num_keys, Size first_head, const MergeScales* scales, State& state) const {
    const MatrixView<const float> probs{scratch.scores[0] + first_head, 1, SCORE_STRIDE};
    const float* values = scratch.keys[0];
    const Size width = head_dim;
    for (Size d = 0; d < width; d += PANEL_WIDTH) {
      VecF acc[Rows][2] = {};
      accumulate_tile(probs, PanelView<Float32>{values + d, KEY_STRIDE}, num_keys, acc);
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Size head = first_head + r;
        UNROLL
        for (int v = 0; v < 2; ++v) {
          float* to = state.output(head) + d + v * LANES;
          VecF result = acc[r][v];
          if (scales)
            result = merge_values(load(to), splat(scales->old_scales[head]), result, splat(scales->new_scales[head]));
          store(to, result);
        }
      }
    }
  }

  // Writes a partition's state, or merges it into `state`. Meanwhile it prefetches the next partition's entries.
  void attend_partition(const TokenKeys& keys, const QueryPanels& queries, Size partition, bool merge,
                        State& state) const {
    const std::byte* entries[KEYS_PER_PARTITION];
    const Size first_key = partition * KEYS_PER_PARTITION;
    const Size num_keys = min(KEYS_PER_PARTITION, keys.count - first_key);
    const Size num_entries = locate_entries(keys, partition, entries);
    const Size num_window_keys = num_keys - num_entries;
    for (Size i = 0; i < num_window_keys; ++i) {
      const float* key = read_window(kv, window.cache, layout, keys.token(), keys.window.begin + first_key + i);
      copy_floats(scratch.keys[i], key, head_dim);
    }
    for (Size i = 0; i < num_entries; ++i) widen_entry(compressed_kv, entries[i], scratch.keys[num_window_keys + i]);

    const Size num_next_entries = locate_entries(keys, partition + 1, entries);
    GatherPrefetcher prefetcher{entries, entries + num_next_entries, keys.entries.entry_bytes};
    mqa_scores(queries, scratch.keys[0], num_keys, {scratch.scores[0], SCORE_STRIDE}, prefetcher);

    State new_statistics;
    MergeScales scales;
    softmax(num_keys, queries.num_heads, merge ? new_statistics : state);
    if (merge) merge_statistics(state, new_statistics, queries.num_heads, scales);
    for_each_row_tile(queries.num_heads, [&](Size head, auto height) INLINE_LAMBDA {
      sum_values<height.value>(num_keys, head, merge ? &scales : nullptr, state);
    });
  }

  // The sink is one more score, whose value is zero.
  void write_output(const TokenKeys& keys, Size head, float max_score, float sum, const float* output) const {
    const Size token = keys.token();
    const float sink = keys.has_sink() ? sinks[head] : -INF;
    const VecF overall_max = max(splat(sink), splat(max_score));
    const VecF rescale = exp(max_score - overall_max);
    const VecF overall_sum = fma(splat(sum), rescale, exp(sink - overall_max));
    if (lse.data) at(lse, token)[head] = overall_max[0] + __builtin_logf(overall_sum[0]);

    const VecF scale = rescale / overall_sum;
    float* to = at(out, token, head);
    for (Size d = 0; d < head_dim; d += LANES) store(to + d, load(output + d) * scale);
    rope_interleaved(to + head_dim, at(cos_sin, token, 0), at(cos_sin, token, 1), cos_sin.width, Rotation::INVERSE);
  }

  // The schedule by tokens. The last tokens see the most keys, and come first.

  void run_by_tokens() const {
    parallel_for_dynamic(worker, num_tokens * num_groups, [&](Size task) {
      const Size token = num_tokens - 1 - task / num_groups;
      const Size group = task % num_groups;
      const TokenKeys keys = keys_of(token);
      const QueryPanels queries = load_queries(token, group);
      State& state = scratch.state;
      for (Size partition = 0; partition < keys.num_partitions(); ++partition) {
        attend_partition(keys, queries, partition, /*merge=*/partition > 0, state);
      }
      for (Size i = 0; i < queries.num_heads; ++i) {
        write_output(keys, group * group_size + i, state.max_scores[i], state.sums[i], state.output(i));
      }
    });
  }

  // The split-KV schedule, whose states are [token][group][partition]

  State& state_at(std::byte* states, Size index) const {
    return *reinterpret_cast<State*>(states + index * state_bytes);
  }

  // Calls body(keys, group, the range of its states) for each group of each token.
  void for_each_group(auto body) const {
    Size first_state = 0;
    for (Size token = 0; token < num_tokens; ++token) {
      const TokenKeys keys = keys_of(token);
      for (Size group = 0; group < num_groups; ++group) {
        body(keys, group, Range{first_state, first_state + keys.num_partitions()});
        first_state += keys.num_partitions();
      }
    }
  }

  void run_split_kv_tasks(std::byte* states, Size num_states) const {
    const Range own_states = worker.static_range(num_states);
    for_each_group([&](const TokenKeys& keys, Size group, Range group_states) {
      const Size begin = max(own_states.begin, group_states.begin);
      const Size end = min(own_states.end, group_states.end);
      if (begin >= end) return;
      const QueryPanels queries = load_queries(keys.token(), group);
      for (Size i = begin; i < end; ++i) {
        attend_partition(keys, queries, i - group_states.begin, /*merge=*/false, state_at(states, i));
      }
    });
  }

  void merge_split_kv_states(std::byte* states) const {
    const Range own_queries = worker.static_range(num_tokens * q.num_heads);
    for_each_group([&](const TokenKeys& keys, Size group, Range group_states) {
      const Size first_query = keys.token() * q.num_heads + group * group_size;
      const Size begin = max(own_queries.begin - first_query, 0);
      const Size end = min(own_queries.end - first_query, heads_in_group(group));
      if (begin >= end) return;

      // Other threads merge other heads of this group, so the statistics are merged in a copy.
      State& first = state_at(states, group_states.begin);
      State statistics = first;
      for (Size index = group_states.begin + 1; index < group_states.end; ++index) {
        State& next = state_at(states, index);
        MergeScales scales;
        merge_statistics(statistics, next, end, scales);
        for (Size i = begin; i < end; ++i) {
          float* into = first.output(i);
          const float* from = next.output(i);
          const VecF old_scale = splat(scales.old_scales[i]);
          const VecF new_scale = splat(scales.new_scales[i]);
          for (Size d = 0; d < head_dim; d += LANES) {
            store(into + d, merge_values(load(into + d), old_scale, load(from + d), new_scale));
          }
        }
      }

      for (Size i = begin; i < end; ++i) {
        write_output(keys, group * group_size + i, statistics.max_scores[i], statistics.sums[i], first.output(i));
      }
    });
  }
};

}  // namespace

void sparse_mla(Worker& worker, const Tensor& q, bool normalize_q, float q_norm_eps, const Tensor& cos_sin,
                const Tensor& kv, const SlidingWindow& window, const float* sinks, const CompressedKV& compressed_kv,
                const IndexMatrix& topk_indices, const Layout& layout, const Tensor& out, const Tensor& lse) {
  const SparseMla attention{.worker = worker,
                            .q = q,
                            .cos_sin = cos_sin,
                            .kv = kv,
                            .out = out,
                            .lse = lse,
                            .normalize_q = normalize_q,
                            .q_norm_eps = q_norm_eps,
                            .window = window,
                            .sinks = sinks,
                            .compressed_kv = compressed_kv,
                            .topk_indices = topk_indices,
                            .layout = layout};
  attention.run();
}

}  // namespace longstride::ISA
