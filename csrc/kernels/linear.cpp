// A dense layer, of one matrix or of several side by side.
#include "kernels/product.h"

namespace longstride::ISA {

void linear(Worker& worker, const Tensor& x, const Norm& norm, const Weight& weight, const Live& live, bool add,
            const Tensor& out) {
  const Size rows = rows_of(worker, live), panels = panels_of(weight), matrices = weight.experts;
  if (rows == 0) return;

  // With few rows, each thread reads its share of the weights in long runs.
  const bool streaming = rows <= STREAMED_ROWS;
  if (streaming) {
    const auto [begin, end] = worker.share(matrices * panels);
    prefetch_panels(weight, {begin, min(end, (begin / panels + 1) * panels)});
  }

  const bool alone = rows <= FEW_ROWS && matrices == 1 && x.data != out.data;
  const Size row_bytes = blocks_of(weight) * input_bytes(weight), bytes = matrices * rows * row_bytes;
  auto* inputs = static_cast<std::byte*>(alone ? worker.scratch(bytes) : worker.shared(bytes));
  const auto inputs_of = [&](Size matrix, Size first) { return inputs + (matrix * rows + first) * row_bytes; };
  for_all_to_read(worker, alone, matrices * rows, [&](Size i) {
    const Size matrix = i / rows, row = i % rows, first = row / BATCH * BATCH;
    encode_row(weight, at(x, row) + matrix * weight.inputs, norm, inputs_of(matrix, first), row - first,
               min(BATCH, rows - first));
  });

  const Size width = out.size / matrices;
  const auto batch_from = [&](Size matrix, Size first) {
    const Tensor part{at(out, first) + matrix * width, 1, width, out.token_stride, 0};
    return Product{expert_of(weight, matrix), inputs_of(matrix, first), min(BATCH, rows - first), part, add};
  };
  if (streaming)
    return for_streamed(worker, matrices * panels, [&](Range all) {
      for_rows(all, panels, 1, [&](Size matrix, Range own) { multiply(batch_from(matrix, 0), own); });
    });
  const Size batches = ceil_div(rows, BATCH), tasks = batches * ceil_div(panels, STREAMS);
  for_claimed(worker, matrices * tasks, [&](Size task) {
    const Size first = task % tasks / batches * STREAMS;
    multiply(batch_from(task / tasks, task % batches * BATCH), {first, min(first + STREAMS, panels)});
  });
}

}  // namespace longstride::ISA
