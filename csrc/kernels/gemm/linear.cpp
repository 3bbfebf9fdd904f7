// A dense layer: one GEMM, or a batch of GEMMs whose inputs and outputs lie side by side in a row.
//
// The threads pack the activations, and then share out the panels. With few rows the layer is memory-bound, so each
// thread reads long runs of the weights. With many, a task is BLOCK_M rows by a few panels, and goes to a free thread.
#include "kernels/gemm/gemm.h"

namespace longstride::ISA {
namespace {

Size low_rank_bytes(const LoraSchedule& lora) {
  return lora.num_adapted * lora.weights.num_parts * lora.weights.max_rank * sizeof(float);
}

// `lora` is null if no token has an adapter for this weight.
void run_linear(Worker& worker, const Tensor& x, const RMSNorm& norm, const Weight& weight, LoraSchedule* lora,
                Size num_rows, bool accumulate, const Tensor& out) {
  const Size num_panels = panels_per_matrix(weight);
  const Size num_matrices = weight.num_experts;
  if (num_rows == 0) return;

  const bool memory_bound = num_rows <= MAX_MEMORY_BOUND_ROWS;
  if (memory_bound) {
    const Range own_panels = worker.static_range(num_matrices * num_panels);
    const Size matrix_end = (own_panels.begin / num_panels + 1) * num_panels;
    prefetch_panels(weight, {own_panels.begin, min(own_panels.end, matrix_end)});
  }

  // If the layer writes to its own input, no thread may start before all have read it. A shrink needs the barrier too.
  const bool replicate = num_rows <= MAX_REPLICATED_ROWS && num_matrices == 1 && x.data != out.data && !lora;
  const Size row_bytes = blocks_per_panel(weight) * activation_block_bytes(weight);
  const Size packed_bytes = round_up(num_matrices * num_rows * row_bytes, CACHE_LINE);
  const Size scratch_bytes = packed_bytes + (lora ? low_rank_bytes(*lora) : 0);
  void* scratch = replicate ? worker.thread_scratch(scratch_bytes) : worker.shared_scratch(scratch_bytes);
  const auto packed_rows = [&](Size matrix, Size first_row) {
    return static_cast<std::byte*>(scratch) + (matrix * num_rows + first_row) * row_bytes;
  };

  if (lora) {
    lora->low_rank = static_cast<float*>(scratch) + packed_bytes / sizeof(float);
    ISA_BASE::lora_shrink(worker, *lora, x, norm);
  }
  compute_for_all_threads(worker, replicate, num_matrices * num_rows, [&](Size i) {
    const Size matrix = i / num_rows;
    const Size row = i % num_rows;
    const Size first_row = row / BLOCK_M * BLOCK_M;
    const float* input = at(x, row) + matrix * weight.in_features;
    pack_activations(weight, input, norm, packed_rows(matrix, first_row), row - first_row,
                     min(BLOCK_M, num_rows - first_row));
  });

  const Size width = out.width / num_matrices;
  const auto make_gemm = [&](Size matrix, Size first_row) {
    const Tensor matrix_out{.data = at(out, first_row) + matrix * width,
                            .num_heads = 1,
                            .width = width,
                            .token_stride = out.token_stride,
                            .head_stride = 0};
    return Gemm{.weight = select_expert(weight, matrix),
                .activations = packed_rows(matrix, first_row),
                .num_rows = min(BLOCK_M, num_rows - first_row),
                .out = matrix_out,
                .accumulate = accumulate,
                .lora = lora,
                .row_block = first_row / BLOCK_M};
  };

  if (memory_bound) {
    parallel_for_memory_bound(worker, num_matrices * num_panels, [&](Range range) {
      for_each_row_span(range, num_panels, 1, [&](Size matrix, Range panels) { gemm(make_gemm(matrix, 0), panels); });
    });
    return;
  }

  const Size num_row_blocks = ceil_div(num_rows, BLOCK_M);
  const Size tasks_per_matrix = num_row_blocks * ceil_div(num_panels, NUM_PREFETCH_STREAMS);
  parallel_for_dynamic(worker, num_matrices * tasks_per_matrix, [&](Size task) {
    const Size matrix = task / tasks_per_matrix;
    const Size first_row = task % num_row_blocks * BLOCK_M;
    const Size first_panel = task % tasks_per_matrix / num_row_blocks * NUM_PREFETCH_STREAMS;
    gemm(make_gemm(matrix, first_row), {first_panel, min(first_panel + NUM_PREFETCH_STREAMS, num_panels)});
  });
}

}  // namespace

void linear(Worker& worker, const Tensor& x, const RMSNorm& norm, const Weight& weight, const RowCount& num_tokens,
            bool accumulate, const Tensor& out) {
  run_linear(worker, x, norm, weight, /*lora=*/nullptr, checked_count(worker, num_tokens), accumulate, out);
}

void lora_linear(Worker& worker, const Tensor& x, const RMSNorm& norm, const Weight& weight, const LoraWeights& lora,
                 const std::int32_t* lora_indices, const RowCount& num_tokens, bool accumulate, const Tensor& out) {
  const Size num_rows = checked_count(worker, num_tokens);
  LoraSchedule schedule =
      ISA_BASE::sort_by_adapter(worker, lora, lora_indices, num_rows, x.width, panels_per_matrix(weight));
  run_linear(worker, x, norm, weight, schedule.num_adapted > 0 ? &schedule : nullptr, num_rows, accumulate, out);
}

}  // namespace longstride::ISA
