// Copies rows of a matrix by index, such as the hidden states of the tokens that need logits.
#include "kernels/common/kernel.h"

namespace longstride::ISA {

void gather_rows(Worker& worker, const Tensor& x, Size num_source_rows, const std::int32_t* indices,
                 const RowCount& num_rows, const Tensor& out) {
  parallel_for(worker, checked_count(worker, num_rows), [&](Size row) {
    const Size index = indices[row];
    if (index < 0 || index >= num_source_rows) return worker.fail("an index is outside its matrix");
    copy_floats(at(out, row), at(x, index), out.width);
  });
}

}  // namespace longstride::ISA
