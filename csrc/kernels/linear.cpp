// A dense layer.
#include "kernels/product.h"

namespace longstride::ISA {

void linear(Worker& worker, const Tensor& x, const Norm& norm, const Weight& weight, const Live& live, bool add,
            const Tensor& out) {
  const Size rows = rows_of(worker, live), panels = panels_of(weight);
  if (rows == 0) return;

  // With few rows, each thread reads its share of the matrix as long streams.
  const bool streaming = rows <= STREAMED_ROWS;
  if (streaming) prefetch_panels(weight, worker.share(panels));

  const bool alone = rows <= FEW_ROWS && x.data != out.data;
  const Size row_bytes = blocks_of(weight) * input_bytes(weight);
  auto* inputs = static_cast<std::byte*>(alone ? worker.scratch(rows * row_bytes) : worker.shared(rows * row_bytes));
  for_all_to_read(worker, alone, rows, [&](Size row) {
    const Size first = row / BATCH * BATCH;
    encode_row(weight, at(x, row), norm, inputs + first * row_bytes, row - first, min(BATCH, rows - first));
  });

  const auto batch_from = [&](Size first) {
    return Product{weight, inputs + first * row_bytes, min(BATCH, rows - first), from_token(out, first), add};
  };
  if (streaming) return multiply(batch_from(0), worker.share(panels));
  const Size batches = ceil_div(rows, BATCH);
  for_claimed(worker, batches * ceil_div(panels, STREAMS), [&](Size task) {
    const Size first = task / batches * STREAMS;
    multiply(batch_from(task % batches * BATCH), {first, min(first + STREAMS, panels)});
  });
}

}  // namespace longstride::ISA
