// The elementwise formulas that draft models need, of up to three inputs.
#include "kernels/common/kernel.h"

namespace longstride::ISA {
namespace {

VecF apply_elementwise(ElementwiseOp op, VecF a, VecF b, VecF c) {
  switch (op) {
    case ElementwiseOp::TANH:
      return tanh(a);
    case ElementwiseOp::PRODUCT:
      return a * b;
    case ElementwiseOp::GATE:
      return sigmoid(a) * b;
    case ElementwiseOp::BLEND:
      return sigmoid(a) * b + sigmoid(-a) * tanh(c);
    case ElementwiseOp::SWIGLU:
      return silu(a) * b;
    case ElementwiseOp::COPY:
      break;
  }
  return a;
}

}  // namespace

void elementwise(Worker& worker, ElementwiseOp op, const Tensor& a, const Tensor& b, const Tensor& c,
                 const RowCount& num_tokens, const Tensor& out) {
  parallel_for(worker, checked_count(worker, num_tokens), [&](Size token) {
    fill_row(at(out, token), out.width, [&](Size column, Size remaining) {
      const auto load_input = [&](const Tensor& x) {
        return x.data ? load_partial(at(x, token) + column, remaining) : VecF{};
      };
      return apply_elementwise(op, load_input(a), load_input(b), load_input(c));
    });
  });
}

}  // namespace longstride::ISA
