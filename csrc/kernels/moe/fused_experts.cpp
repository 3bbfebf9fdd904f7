// A mixture-of-experts layer, from the router's logits on (Shazeer et al., "Outrageously Large Neural Networks: The
// Sparsely-Gated Mixture-of-Experts Layer", 2017). It is two grouped GEMMs:
//
//   1. Each token selects its experts and packs its activations once. The tokens are sorted by expert, into batches.
//   2. The gate-up GEMMs are one flat list of tasks, cut by cost. A task is some panels for one batch.
//   3. After a barrier, the intermediate activations are packed.
//   4. In the down GEMMs a task is some columns of the output, to which it adds the batches in order.
//
// So the tasks of step 4 cost the same whatever the routing, and a token's sum has a fixed order without being held in
// parts. When a GPU sends only a few tokens, the tasks are the slices of expert_prefetch.h instead.
#include <initializer_list>

#include "kernels/common/bump_allocator.h"
#include "kernels/moe/expert_prefetch.h"

namespace longstride::ISA {
namespace {

// A GPU sets the ready flag to 1 once it has written its tokens. We set it to this once we are sure to compute them.
constexpr std::uint32_t FLAG_TAKEN = 2;

// Where the tasks are not memory-bound, each thread gets about this many.
constexpr Size GATE_UP_TASKS_PER_THREAD = 16;
constexpr Size DOWN_TASKS_PER_THREAD = 4;

// Reading a weight takes about as long as multiplying it by this many rows.
constexpr Size READ_COST_IN_ROWS = 4;

// The weights and buffers of either the routed experts or the shared expert, whose formats and sizes may differ.
struct ExpertSet {
  const Weight& gate_up;
  const Weight& down;
  Size first_row;  // in the sorted tokens
  Size num_rows;

  // Costs count KiB, since bytes would overflow when the cost of a long step is multiplied by its panels.
  Size gate_up_kib = gate_up.data ? ceil_div(packed_weight_bytes(select_expert(gate_up, 0)), 1024) : 0;
  Size gate_up_row_bytes = packed_row_bytes(gate_up);
  Size down_row_bytes = packed_row_bytes(down);
  std::byte* gate_up_inputs = nullptr;  // [token][block]
  std::byte* down_inputs = nullptr;     // [batch][block][row]
  // The extra panel in the stride spreads rows over the sets of the cache.
  Tensor intermediate{.data = nullptr,
                      .num_heads = 1,
                      .width = gate_up.gated ? gate_up.out_features / 2 : gate_up.out_features,
                      .token_stride = round_up(down.in_features, PANEL_WIDTH) + PANEL_WIDTH,
                      .head_stride = 0};
};

struct FusedExperts {
  Worker& worker;
  const Tensor& x;
  const Tensor& out;
  const RMSNorm& norm;
  const MoEWeights& moe;
  const Size num_tokens;
  const PredictedSlices* const predicted;  // if not null, each thread multiplies its own slices

  const Size num_shared_experts = moe.shared_gate_up.data ? 1 : 0;
  const Size experts_per_token = moe.router.top_k + num_shared_experts;
  const Size num_experts = moe.gate_up.num_experts + num_shared_experts;
  const bool replicate = num_tokens <= MAX_REPLICATED_ROWS;
  const bool memory_bound = num_tokens <= MAX_MEMORY_BOUND_ROWS;

  enum { ROUTED, SHARED };
  // Until the tokens are sorted, these have room for every choice to fall on an expert of this rank.
  ExpertSet sets[2] = {
      {.gate_up = moe.gate_up, .down = moe.down, .first_row = 0, .num_rows = num_tokens * moe.router.top_k},
      {.gate_up = moe.shared_gate_up,
       .down = moe.shared_down,
       .first_row = num_tokens * moe.router.top_k,
       .num_rows = num_tokens * num_shared_experts},
  };

  SelectedExpert* selected = nullptr;  // [token][experts_per_token]
  std::byte* batch_inputs = nullptr;   // the packed activations of the batch in hand
  Size* expert_offsets = nullptr;
  RoutedToken* sorted_tokens = nullptr;
  Size num_sorted_tokens = 0;
  ExpertBatches batches{};
  WeightSlice* slices = nullptr;

  void run(const Tensor& router_logits, const std::int32_t* token_ids) {
    BumpAllocator thread_size;
    BumpAllocator shared_size;
    allocate_buffers(thread_size, shared_size);
    BumpAllocator thread_memory{worker.thread_scratch(thread_size.num_bytes)};
    BumpAllocator shared_memory{worker.shared_scratch(shared_size.num_bytes)};
    allocate_buffers(thread_memory, shared_memory);

    route(router_logits, token_ids);
    if (num_sorted_tokens == 0) return;  // other ranks hold every chosen expert
    if (predicted) {
      run_slices();
    } else {
      run_tasks();
    }
  }

  void allocate_buffers(BumpAllocator& thread_memory, BumpAllocator& shared_memory) {
    const Size num_sorted = num_tokens * experts_per_token;
    BumpAllocator& read_by_all = replicate ? thread_memory : shared_memory;
    selected = read_by_all.allocate<SelectedExpert>(num_sorted);
    for (ExpertSet& set : sets) {
      set.intermediate.data = shared_memory.allocate<float>(set.num_rows * set.intermediate.token_stride);
      set.gate_up_inputs = read_by_all.allocate<std::byte>(num_tokens * set.gate_up_row_bytes);
      set.down_inputs = read_by_all.allocate<std::byte>(set.num_rows * set.down_row_bytes);
    }

    const Size max_row_bytes = max(sets[ROUTED].gate_up_row_bytes, sets[SHARED].gate_up_row_bytes);
    batch_inputs = thread_memory.allocate<std::byte>(BLOCK_M * max_row_bytes);
    expert_offsets = thread_memory.allocate<Size>(num_experts);
    sorted_tokens = thread_memory.allocate<RoutedToken>(num_sorted);
    batches.data = thread_memory.allocate<ExpertBatch>(num_sorted);
    slices = thread_memory.allocate<WeightSlice>(predicted ? 2 * num_sorted : 0);
  }

  const ExpertSet& set_of(const ExpertBatch& batch) const {
    return sets[batch.expert == moe.gate_up.num_experts ? SHARED : ROUTED];
  }
  Size index_in_set(const ExpertBatch& batch) const { return batch.expert % moe.gate_up.num_experts; }
  Weight gate_up_of(const ExpertBatch& batch) const {
    return select_expert(set_of(batch).gate_up, index_in_set(batch));
  }
  Weight down_of(const ExpertBatch& batch) const { return select_expert(set_of(batch).down, index_in_set(batch)); }

  Tensor intermediate_of(const ExpertBatch& batch) const {
    const ExpertSet& set = set_of(batch);
    return slice_from(set.intermediate, batch.first_row - set.first_row);
  }

  std::byte* down_inputs_of(const ExpertBatch& batch) const {
    const ExpertSet& set = set_of(batch);
    return set.down_inputs + (batch.first_row - set.first_row) * set.down_row_bytes;
  }

  // Step 1. Activations that cannot be copied to a batch are packed later.
  void route(const Tensor& router_logits, const std::int32_t* token_ids) {
    compute_for_all_threads(worker, replicate, num_tokens, [&](Size token) {
      const Size token_id = token_ids ? token_ids[token] : 0;
      const bool valid = select_experts(at(router_logits, token), router_logits.width, token_id, moe,
                                        selected + token * experts_per_token);
      if (!valid) worker.fail("a token id is outside the table of experts, or an expert outside the layer");

      for (const ExpertSet& set : sets) {
        if (set.num_rows == 0 || !has_plain_activations(set.gate_up)) continue;
        std::byte* packed = set.gate_up_inputs + token * set.gate_up_row_bytes;
        pack_activations(set.gate_up, at(x, token), norm, packed, /*row=*/0, /*num_rows=*/1);
      }
    });
    num_sorted_tokens =
        sort_by_expert(selected, num_tokens, experts_per_token, num_experts, expert_offsets, sorted_tokens, batches);
    sets[ROUTED].num_rows = num_sorted_tokens - sets[SHARED].num_rows;
    sets[SHARED].first_row = sets[ROUTED].num_rows;
    if (moe.router.routed_experts && worker.index == 0) log_routed_experts();
  }

  void log_routed_experts() const {
    const Size top_k = moe.router.top_k;
    for (Size token = 0; token < num_tokens; ++token) {
      for (Size k = 0; k < top_k; ++k)
        moe.router.routed_experts[token * top_k + k] =
            selected[token * experts_per_token + k].number_in_layer(moe.router);
    }
  }

  // Copies the packed activations of a batch's tokens to `batch_inputs`.
  void gather_inputs(const ExpertBatch& batch, const Weight& gate_up) const {
    const ExpertSet& set = set_of(batch);
    const Size block_bytes = activation_block_bytes(gate_up);
    for (Size row = 0; row < batch.num_rows; ++row) {
      const Size token = sorted_tokens[batch.first_row + row].token;
      if (!has_plain_activations(gate_up)) {
        pack_activations(gate_up, at(x, token), norm, batch_inputs, row, batch.num_rows);
        continue;
      }
      const std::byte* packed = set.gate_up_inputs + token * set.gate_up_row_bytes;
      for (Size offset = 0; offset < set.gate_up_row_bytes; offset += block_bytes) {
        __builtin_memcpy(batch_inputs + offset * batch.num_rows + row * block_bytes, packed + offset, block_bytes);
      }
    }
  }

  Gemm prepare_gate_up(const ExpertBatch& batch, Range panels) const {
    const Weight gate_up = gate_up_of(batch);
    prefetch_panels(gate_up, panels);
    gather_inputs(batch, gate_up);
    return {.weight = gate_up,
            .activations = batch_inputs,
            .num_rows = batch.num_rows,
            .out = intermediate_of(batch),
            .accumulate = false};
  }

  // Step 3.
  void pack_intermediate() const {
    if (replicate) {
      // Other threads wrote these, and packing would wait for each cache line in turn.
      for (const ExpertSet& set : sets) {
        const Size num_floats = set.num_rows * set.intermediate.token_stride;
        for (Size i = 0; i < num_floats; i += FLOATS_PER_CACHE_LINE) __builtin_prefetch(set.intermediate.data + i);
      }
    }

    const ExpertBatch* batch = batches.begin();
    compute_for_all_threads(worker, replicate, num_sorted_tokens, [&](Size sorted_row) {
      while (sorted_row >= batch->first_row + batch->num_rows) ++batch;
      const Size row = sorted_row - batch->first_row;
      const float* input = at(intermediate_of(*batch), row);
      pack_activations(down_of(*batch), input, RMSNorm{}, down_inputs_of(*batch), row, batch->num_rows);
    });
  }

  // It also starts to prefetch the next batch's weights.
  Gemm prepare_down(const ExpertBatch& batch, Range panels) const {
    const ExpertBatch* next = &batch + 1;
    if (next != batches.end()) prefetch_panels(down_of(*next), panels);
    return {.weight = down_of(batch),
            .activations = down_inputs_of(batch),
            .num_rows = batch.num_rows,
            .out = out,
            .accumulate = true,
            .routed_tokens = sorted_tokens + batch.first_row};
  }

  // Calls body(range) with this thread's ranges of [0, num_panels).
  void parallel_for_panels(Size num_panels, Size tasks_per_thread, auto body) const {
    if (memory_bound) return parallel_for_memory_bound(worker, num_panels, body);
    const Size max_tasks_per_thread = num_panels / (NUM_PREFETCH_STREAMS * worker.num_threads);
    const Size num_tasks = worker.num_threads * max(1, min(tasks_per_thread, max_tasks_per_thread));
    parallel_for_dynamic(worker, num_tasks, [&](Size task) { body(even_part(num_panels, task, num_tasks)); });
  }

  Size gate_up_cost(const ExpertBatch& batch) const {
    return (batch.num_rows + READ_COST_IN_ROWS) * set_of(batch).gate_up_kib;
  }

  // Step 2. A thread's range of all the panels stands for the same fraction of the whole cost.
  void run_gate_up_tasks() const {
    Size total_cost = 0;
    Size total_panels = 0;
    for (const ExpertBatch& batch : batches) {
      total_cost += gate_up_cost(batch);
      total_panels += panels_per_matrix(set_of(batch).gate_up);
    }

    parallel_for_panels(total_panels, GATE_UP_TASKS_PER_THREAD, [&](Range range) {
      // These are measured from the start of the batch in hand.
      Size cost_begin = range.begin * total_cost / total_panels;
      Size cost_end = range.end * total_cost / total_panels;
      for (const ExpertBatch* batch = batches.begin(); cost_end > 0; ++batch) {
        const Size cost = gate_up_cost(*batch);
        const Size num_panels = panels_per_matrix(set_of(*batch).gate_up);
        const Range panels{max(cost_begin, 0) * num_panels / cost, min(cost_end, cost) * num_panels / cost};
        if (panels.begin < panels.end) gemm(prepare_gate_up(*batch, panels), panels);
        cost_begin -= cost;
        cost_end -= cost;
      }
    });
  }

  void run_tasks() const {
    run_gate_up_tasks();
    worker.barrier();
    pack_intermediate();
    parallel_for_panels(panels_per_matrix(moe.down), DOWN_TASKS_PER_THREAD, [&](Range panels) {
      for (const ExpertBatch& batch : batches) gemm(prepare_down(batch, panels), panels);
    });
  }

  void run_slices() const {
    WeightSlice* gate_ups = slices;
    WeightSlice* downs = gate_ups + batches.count;
    WeightSlice* end = downs + batches.count;
    for (Size i = 0; i < batches.count; ++i) {
      const ExpertBatch& batch = batches.data[i];
      gate_ups[i] = predicted->with_progress(gate_up_slice(worker, gate_up_of(batch), batch.expert));
      downs[i] = predicted->with_progress(down_slice(worker, down_of(batch)));
    }

    // The slices that are already in the caches go first, and prefetch the others meanwhile.
    for (const bool fetched_only : {true, false}) {
      for (Size i = 0; i < batches.count; ++i) {
        WeightSlice& slice = gate_ups[i];
        if (slice.is_empty() || (fetched_only && !slice.is_fetched())) continue;
        slice.run_gemm(prepare_gate_up(batches.data[i], slice.panels), gate_ups, end);
      }
    }

    const BarrierToken barrier = worker.arrive();
    for (WeightSlice* slice = downs; slice != end; ++slice) {
      slice->prefetch_until([&] { return worker.all_arrived(barrier); });
      if (!slice->is_fetched()) break;
    }
    worker.wait(barrier);

    pack_intermediate();
    for (Size i = 0; i < batches.count; ++i) {
      WeightSlice& slice = downs[i];
      if (!slice.is_empty()) slice.run_gemm(prepare_down(batches.data[i], slice.panels), downs, end);
    }
  }
};

// Waits for a GPU to set the flag, and calls work_until(should_stop) meanwhile. Returns whether the flag came in time.
// Only thread 0 looks at it, and holds the others at a barrier, so that all of them agree.
bool wait_for_gpu(Worker& worker, std::uint32_t* ready_flag, auto work_until) {
  if (worker.index == 0) {
    work_until([&] { return __atomic_load_n(ready_flag, __ATOMIC_ACQUIRE) != 0; });
    const bool is_ready = worker.wait_for_flag(ready_flag);
    if (is_ready) __atomic_store_n(ready_flag, FLAG_TAKEN, __ATOMIC_RELAXED);
    worker.barrier();
  } else {
    const BarrierToken barrier = worker.arrive();
    work_until([&] { return worker.all_arrived(barrier); });
    worker.wait(barrier);
  }
  return __atomic_load_n(ready_flag, __ATOMIC_RELAXED) == FLAG_TAKEN;
}

}  // namespace

void fused_experts(Worker& worker, const Tensor& x, const RMSNorm& norm, const Tensor& router_logits,
                   const std::int32_t* token_ids, const MoEWeights& moe, const RowCount& token_count,
                   std::uint32_t* ready_flag, const Tensor& predicted_logits, bool accumulate, const Tensor& out) {
  PredictedSlices predicted;
  if (ready_flag) {
    const bool is_ready = wait_for_gpu(worker, ready_flag, [&](auto should_stop) {
      predicted.prefetch(worker, predicted_logits, token_ids, moe, token_count, should_stop);
    });
    if (!is_ready) return;
  }

  if (!accumulate) {
    parallel_for_2d(worker, token_count.capacity, out.width, PANEL_WIDTH, [&](Size row, Range columns) {
      zero_floats(at(out, row) + columns.begin, columns.end - columns.begin);
    });
  }

  const Size num_tokens = checked_count(worker, token_count);
  if (num_tokens == 0) return;
  const bool use_slices = ready_flag && num_tokens <= MAX_PREFETCHED_TOKENS;
  FusedExperts layer{.worker = worker,
                     .x = x,
                     .out = out,
                     .norm = norm,
                     .moe = moe,
                     .num_tokens = num_tokens,
                     .predicted = use_slices ? &predicted : nullptr};
  layer.run(router_logits, token_ids);
}

}  // namespace longstride::ISA
