// The soft cap on logits (Gemma Team, "Gemma 2", 2024). A vocabulary is wide, so threads share out each row.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void soft_cap(Worker& worker, const Tensor& logits, float cap, const RowCount& num_rows) {
  constexpr Size TASK_WIDTH = 4096;
  const Size tasks_per_row = ceil_div(logits.width, TASK_WIDTH);
  const float inverse_cap = 1 / cap;
  parallel_for(worker, checked_count(worker, num_rows) * tasks_per_row, [&](Size task) {
    const Size first_column = task % tasks_per_row * TASK_WIDTH;
    float* values = at(logits, task / tasks_per_row) + first_column;
    fill_row(values, min(TASK_WIDTH, logits.width - first_column), [&](Size column, Size remaining) {
      const VecF x = load_partial(values + column, remaining);
      return tanh(x * inverse_cap) * cap + x * 0.f;  // the second term keeps an overflow visible, as NaN
    });
  });
}

}  // namespace longstride::ISA
