// Paged attention (Kwon et al., "Efficient Memory Management for Large Language Model Serving with PagedAttention",
// 2023), for prefill and decode alike.
//
// Keys are cut into partitions on a fixed grid of positions. A task takes one KV head of a block of queries through one
// partition: Q @ K^T, the softmax, then P @ V. It leaves a state for each query, and a query's states are merged from
// first to last. There are two schedules, which give the same bits:
//
//   by blocks   a thread runs all of a block's tasks, and merges as it goes; for many blocks
//   split-KV    threads share out the tasks, and merge after a barrier, as in Flash-Decoding; for few blocks
#include "kernels/attention/query_blocks.h"
#include "kernels/attention/softmax.h"

namespace longstride::ISA {
namespace {

static_assert(PARTITION_SIZE <= MAX_ATTENTION_HEAD_DIM, "kv_gemm must have room to expand a partition of FP8 values");

// Split-KV is used below this many blocks for each thread, if its states take no more than this much memory.
constexpr Size MIN_BLOCKS_PER_THREAD = 8;
constexpr Size MAX_SPLIT_KV_BYTES = 64 << 20;

struct AttentionTask {
  QueryBlock block;
  Size partition, kv_head;  // both counted from the block's first
  float* states;            // where the states of all the block's queries for this partition go

  Size kv_begin() const { return max((block.first_partition + partition) * PARTITION_SIZE, block.kv_begin); }
  Size kv_end() const { return min((block.first_partition + partition + 1) * PARTITION_SIZE, block.kv_end); }
};

struct AttentionScratch {
  static constexpr Size QUERY_STRIDE = MAX_ATTENTION_HEAD_DIM + ROW_PADDING;
  static constexpr Size SCORE_STRIDE = PARTITION_SIZE + ROW_PADDING;
  static constexpr Size STATE_FLOATS = sizeof(AttentionState) / sizeof(float);

  float queries[MAX_BLOCK_QUERIES][QUERY_STRIDE];
  float scores[MAX_BLOCK_QUERIES][SCORE_STRIDE];
  float merged_states[MAX_BLOCK_QUERIES * (STATE_FLOATS + MAX_ATTENTION_HEAD_DIM)];
  float new_states[MAX_BLOCK_QUERIES * (STATE_FLOATS + MAX_ATTENTION_HEAD_DIM)];
  Range visible_keys[MAX_BLOCK_QUERIES];
};

// A step's totals.
struct AttentionWork {
  Size num_blocks = 0;
  Size num_states = 0;
  Size num_tasks = 0;
  Size cost = 0;
};

template <class Dtype>
struct PagedAttention {
  using Storage = typename Dtype::Storage;
  using Scratch = AttentionScratch;

  // The GEMMs prefetch 7/8 of what they read, and leave an eighth to the softmax, so that memory is never idle.
  static constexpr Size GEMM_PREFETCH_BYTES = (K_UNROLL - 1) * PANEL_WIDTH * sizeof(Storage) / NUM_PREFETCH_STREAMS;

  const Tensor& q;
  const Tensor& gate;
  const float* sinks;
  const Tensor& out;
  const Tensor& lse;
  const KVCache& cache;
  const QueryBlocks blocks;
  const float scale;

  const Size head_dim = q.width;
  const Size padded_head_dim = round_up(head_dim, PANEL_WIDTH);
  const Size state_stride = Scratch::STATE_FLOATS + padded_head_dim;

  void run(Worker& worker) const {
    if (!blocks.pages_are_valid()) return worker.fail("a page is outside the KV cache");

    AttentionWork work;
    blocks.for_each([&](const QueryBlock& block) {
      ++work.num_blocks;
      work.num_states += block.num_partitions * block.num_queries();
      work.num_tasks += block.num_partitions * block.num_kv_heads;
      work.cost += block.num_kv_heads * block.cost_of_first(block.num_partitions);
    });

    auto& scratch = *static_cast<Scratch*>(worker.thread_scratch(sizeof(Scratch)));
    const bool has_few_blocks = worker.num_threads > 1 && work.num_blocks < MIN_BLOCKS_PER_THREAD * worker.num_threads;
    const Size state_bytes = work.num_states * state_stride * sizeof(float);
    if (has_few_blocks && state_bytes <= MAX_SPLIT_KV_BYTES) {
      auto* states = static_cast<float*>(worker.shared_scratch(state_bytes));
      run_split_kv_tasks(worker, scratch, work, states);
      worker.barrier();
      merge_split_kv_states(worker, states);
    } else {
      run_by_blocks(worker, scratch);
    }
  }

  AttentionState& state_at(float* states, Size query) const {
    return *reinterpret_cast<AttentionState*>(states + query * state_stride);
  }

  // One task

  void load_queries(const QueryBlock& block, Scratch& scratch) const {
    for (Size i = 0; i < block.num_queries(); ++i) {
      const float* query = blocks.locate_query(q, block, i);
      for (Size d = 0; d < head_dim; d += LANES) store(scratch.queries[i] + d, load(query + d) * scale);

      const bool is_first_head = i < block.queries_per_head;
      scratch.visible_keys[i] =
          is_first_head ? blocks.visible_keys(block, i) : scratch.visible_keys[i - block.queries_per_head];
    }
  }

  // Returns a prefetcher with a stream for each page of a task. `locate` is page_keys or page_values. The row's last
  // page stands in for any that the partition lacks.
  Prefetcher make_page_prefetcher(const AttentionTask& task, auto locate) const {
    const QueryBlock& block = task.block;
    const Size first_page = task.kv_begin() / KV_PAGE_SIZE;
    const Size last_page = (block.kv_end - 1) / KV_PAGE_SIZE;
    Prefetcher prefetcher{.streams = {}, .stream_bytes = KV_PAGE_SIZE * head_dim * Size(sizeof(Storage))};
    for (Size s = 0; s < NUM_PREFETCH_STREAMS; ++s) {
      const Size page = blocks.pages_of(block.row)[min(first_page + s, last_page)];
      prefetcher.streams[s] = locate(cache, page, block.first_kv_head + task.kv_head, head_dim);
    }
    return prefetcher;
  }

  // scores = Q @ K^T
  INLINE void compute_scores(const float* queries, Size num_queries, const Storage* const* key_pages, Size num_keys,
                             float* scores, Prefetcher& prefetcher) const {
    const auto panel_at = [&](Size key) { return key_pages[key / KV_PAGE_SIZE] + key % KV_PAGE_SIZE * head_dim; };
    for (Size key = 0; key < num_keys; key += STRIP_WIDTH) {
      const Storage* first_panel = panel_at(key);
      const bool has_second = key + PANEL_WIDTH < num_keys;
      const KVStrip<Dtype> keys{.pages = &first_panel,
                                .num_pages = 1,
                                .depth = head_dim,
                                .last_depth = head_dim,
                                .first_offset = 0,
                                .second_offset = has_second ? panel_at(key + PANEL_WIDTH) - first_panel : 0,
                                .has_second = has_second};
      kv_gemm<Scratch::QUERY_STRIDE>(queries, num_queries, keys, {scores + key, Scratch::SCORE_STRIDE}, prefetcher,
                                     GEMM_PREFETCH_BYTES);
    }
  }

  // The states' outputs = P @ V
  INLINE void sum_values(float* states, Size num_queries, const Storage* const* value_pages, Size num_keys,
                         const float* probs, Prefetcher& prefetcher) const {
    const Size num_pages = ceil_div(num_keys, KV_PAGE_SIZE);
    for (Size d = 0; d < padded_head_dim; d += STRIP_WIDTH) {
      const KVStrip<Dtype> values{.pages = value_pages,
                                  .num_pages = num_pages,
                                  .depth = KV_PAGE_SIZE,
                                  .last_depth = num_keys - (num_pages - 1) * KV_PAGE_SIZE,
                                  .first_offset = d * KV_PAGE_SIZE,
                                  .second_offset = (d + PANEL_WIDTH) * KV_PAGE_SIZE,
                                  .has_second = d + PANEL_WIDTH < padded_head_dim};
      const MatrixView<float> outputs{state_at(states, 0).output() + d, state_stride};
      kv_gemm<Scratch::SCORE_STRIDE>(probs, num_queries, values, outputs, prefetcher, GEMM_PREFETCH_BYTES);
    }
  }

  // Writes each query's state. The first GEMM prefetches the values, and the second the next task's keys.
  void run_task(const AttentionTask& task, const AttentionTask& next_task, Scratch& scratch) const {
    const QueryBlock& block = task.block;
    const Size num_queries = block.queries_per_head;
    const Size first_query = task.kv_head * num_queries;
    const Size kv_begin = task.kv_begin();
    const Size num_keys = task.kv_end() - kv_begin;
    float* states = task.states + first_query * state_stride;

    Prefetcher value_prefetcher = make_page_prefetcher(task, page_values<Dtype>);
    Prefetcher next_key_prefetcher = make_page_prefetcher(next_task, page_keys<Dtype>);
    const Storage* key_pages[NUM_PREFETCH_STREAMS];
    const Storage* value_pages[NUM_PREFETCH_STREAMS];
    for (Size i = 0; i < ceil_div(num_keys, KV_PAGE_SIZE); ++i) {
      const Size page = blocks.pages_of(block.row)[kv_begin / KV_PAGE_SIZE + i];
      key_pages[i] = page_keys<Dtype>(cache, page, block.first_kv_head + task.kv_head, head_dim);
      value_pages[i] = static_cast<const Storage*>(value_prefetcher.streams[i]);
    }

    // The softmax sums by strips. Those lie at fixed positions, wherever a window lets the task begin.
    const Size strips_begin = kv_begin / STRIP_WIDTH * STRIP_WIDTH;
    float* scores = scratch.scores[0] + (kv_begin - strips_begin);
    compute_scores(scratch.queries[first_query], num_queries, key_pages, num_keys, scores, value_prefetcher);

    const Size width = round_up(task.kv_end() - strips_begin, STRIP_WIDTH);
    const Size prefetch_bytes =
        STRIP_WIDTH * head_dim * sizeof(Storage) / NUM_PREFETCH_STREAMS / K_UNROLL / num_queries;
    const auto prefetch = [&]() INLINE_LAMBDA {
      value_prefetcher.advance(prefetch_bytes);
      next_key_prefetcher.advance(prefetch_bytes);
    };
    for (Size i = 0; i < num_queries; ++i) {
      const Range keys = scratch.visible_keys[i];
      const Range visible{keys.begin - strips_begin, min(keys.end, task.kv_end()) - strips_begin};
      state_at(states, i) = masked_softmax(scratch.scores[i], visible, width, prefetch);
    }

    sum_values(states, num_queries, value_pages, num_keys, scores, next_key_prefetcher);
  }

  // Runs the tasks that generate_tasks(submit) submits, and calls on_done(task) after each. A task runs once the next
  // one is known, so that it can prefetch that one's keys.
  void run_tasks(Scratch& scratch, auto generate_tasks, auto on_done) const {
    AttentionTask pending{};
    QueryBlock loaded_block{};  // the block whose queries are in `scratch`
    const auto submit = [&](const AttentionTask& task) {
      if (pending.states) {
        if (pending.block != loaded_block) {
          loaded_block = pending.block;
          load_queries(loaded_block, scratch);
        }
        run_task(pending, task, scratch);
        on_done(pending);
      } else {
        make_page_prefetcher(task, page_keys<Dtype>).advance(KV_PAGE_SIZE * head_dim * sizeof(Storage));
      }
      pending = task;
    };

    generate_tasks(submit);
    if (pending.states) submit(pending);  // the last task stands in for its own successor
  }

  void write_output(const QueryBlock& block, Size i, AttentionState& state) const {
    const float sink = sinks ? sinks[blocks.query_head(block, i)] : -INF;
    float* to = blocks.locate_query(out, block, i);
    if (lse.data) {
      const Range visible = blocks.visible_keys(block, i);
      if (visible.begin >= visible.end) {
        *blocks.locate_query(lse, block, i) = sink;
        return zero_floats(to, head_dim);
      }
    }

    float output_scale = cache.v_scale * WIDEN_SCALE<Dtype>;
    if (sinks) output_scale *= add_sink(state, sink / LN_2);
    output_scale /= state.sum;
    if (lse.data) *blocks.locate_query(lse, block, i) = state.max_score * LN_2 + __builtin_logf(state.sum);

    const float* gates = gate.data ? blocks.locate_query(gate, block, i) : nullptr;
    for (Size d = 0; d < head_dim; d += LANES) {
      const VecF result = load(state.output() + d) * output_scale;
      store(to + d, gates ? result * sigmoid(load(gates + d)) : result);
    }
  }

  // The schedule by blocks

  void run_by_blocks(Worker& worker, Scratch& scratch) const {
    const auto write_outputs = [&](const QueryBlock& block) {
      for (Size i = 0; i < block.num_queries(); ++i) write_output(block, i, state_at(scratch.merged_states, i));
    };

    const auto generate_tasks = [&](auto& submit) {
      Size index = -1;
      Size claimed = worker.claim_task();
      blocks.for_each([&](const QueryBlock& block) {
        ++index;
        if (index != claimed) return;
        if (block.num_partitions == 0) write_outputs(block);
        for (Size partition = 0; partition < block.num_partitions; ++partition) {
          float* states = partition == 0 ? scratch.merged_states : scratch.new_states;
          for (Size head = 0; head < block.num_kv_heads; ++head) submit({block, partition, head, states});
        }
        claimed = worker.claim_task();
      });
    };

    const auto on_done = [&](const AttentionTask& task) {
      const QueryBlock& block = task.block;
      if (task.partition > 0) {
        for (Size i = task.kv_head * block.queries_per_head; i < (task.kv_head + 1) * block.queries_per_head; ++i) {
          if (scratch.visible_keys[i].end <= task.kv_begin()) continue;
          merge_states(state_at(scratch.merged_states, i), state_at(task.states, i), head_dim);
        }
      }
      const bool is_last = task.partition + 1 == block.num_partitions && task.kv_head + 1 == block.num_kv_heads;
      if (is_last) write_outputs(block);
    };

    run_tasks(scratch, generate_tasks, on_done);
  }

  // The split-KV schedule, whose states are [block][partition][query]

  // Submits a block's tasks whose middle lies in `costs`, which is measured from the start of the block.
  INLINE void submit_tasks_within(Range costs, const QueryBlock& block, float* block_states, auto& submit) const {
    const auto cost_before = [&](Size partition) { return block.num_kv_heads * block.cost_of_first(partition); };
    Size partition = max(costs.begin, 0) / cost_before(1);
    for (; partition < block.num_partitions && cost_before(partition) < costs.end; ++partition) {
      const Size task_cost = block.cost_of_first(partition + 1) - block.cost_of_first(partition);
      float* states = block_states + partition * block.num_queries() * state_stride;
      for (Size head = 0; head < block.num_kv_heads; ++head) {
        const Size middle = cost_before(partition) + head * task_cost + task_cost / 2;
        if (middle >= costs.begin && middle < costs.end) submit({block, partition, head, states});
      }
    }
  }

  // A thread's range of the tasks stands for the same fraction of the whole cost.
  void run_split_kv_tasks(Worker& worker, Scratch& scratch, const AttentionWork& work, float* states) const {
    const auto generate_tasks = [&](auto& submit) {
      parallel_for_stealing(worker, work.num_tasks, [&](Range range) {
        Range costs{range.begin * work.cost / work.num_tasks, range.end * work.cost / work.num_tasks};
        float* block_states = states;
        blocks.for_each([&](const QueryBlock& block) {
          submit_tasks_within(costs, block, block_states, submit);
          const Size block_cost = block.num_kv_heads * block.cost_of_first(block.num_partitions);
          costs.begin -= block_cost;
          costs.end -= block_cost;
          block_states += block.num_partitions * block.num_queries() * state_stride;
        });
      });
    };
    run_tasks(scratch, generate_tasks, [](const AttentionTask&) {});
  }

  void merge_split_kv_states(Worker& worker, float* states) const {
    const Range own_queries = worker.static_range(*blocks.layout.num_tokens * q.num_heads);
    Size query = 0;
    blocks.for_each([&](const QueryBlock& block) {
      for (Size i = 0; i < block.num_queries(); ++i, ++query) {
        if (query < own_queries.begin || query >= own_queries.end) continue;
        AttentionState& merged = state_at(states, i);
        const Size num_partitions = ceil_div(blocks.visible_keys(block, i).end, PARTITION_SIZE) - block.first_partition;
        for (Size partition = 1; partition < num_partitions; ++partition) {
          merge_states(merged, state_at(states, partition * block.num_queries() + i), head_dim);
        }
        write_output(block, i, merged);
      }
      states += block.num_partitions * block.num_queries() * state_stride;
    });
  }
};

}  // namespace

void paged_attention(Worker& worker, const Tensor& q, const Tensor& gate, const float* sinks, const KVCache& cache,
                     float scale, const AttentionMask& mask, const Layout& layout, const Tensor& out,
                     const Tensor& lse) {
  const QueryBlocks blocks{.layout = layout,
                           .cache = cache,
                           .mask = mask,
                           .num_kv_heads = cache.num_kv_heads,
                           .queries_per_kv = q.num_heads / cache.num_kv_heads};
  dispatch_cache_dtype(cache, [&]<class Dtype>(Dtype) {
    const float query_scale = scale / LN_2 * cache.k_scale * WIDEN_SCALE<Dtype>;
    const PagedAttention<Dtype> attention{.q = q,
                                          .gate = gate,
                                          .sinks = sinks,
                                          .out = out,
                                          .lse = lse,
                                          .cache = cache,
                                          .blocks = blocks,
                                          .scale = query_scale};
    attention.run(worker);
  });
}

}  // namespace longstride::ISA
