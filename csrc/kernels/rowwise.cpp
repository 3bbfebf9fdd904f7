// The small operations that treat each row of a matrix alone, or with a few before it.
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

INLINE F tanh(F x) { return 2.f * sigmoid(2.f * x) - 1.f; }

F evaluate(Formula formula, F a, F b, F c) {
  switch (formula) {
    case Formula::TANH:
      return tanh(a);
    case Formula::PRODUCT:
      return a * b;
    case Formula::GATE:
      return sigmoid(a) * b;
    case Formula::BLEND:
      return sigmoid(a) * b + sigmoid(-a) * tanh(c);
    default:
      return a;
  }
}

}  // namespace

void select(Worker& worker, const Tensor& stream, Size rows, const std::int32_t* index, const Live& live,
            const Tensor& out) {
  for_live(worker, live, [&](Size row) {
    if (index[row] < 0 || index[row] >= rows) return worker.fail("an index is outside its matrix");
    __builtin_memcpy(at(out, row), at(stream, index[row]), out.size * sizeof(float));
  });
}

void normalize(Worker& worker, const Tensor& x, const Norm& norm, const Live& live, const Tensor& out) {
  for_live(worker, live, [&](Size row) {
    const float inverse = inverse_rms(at(x, row), x.size, norm.eps);
    fill_row(at(out, row), out.size, [&](Size c, Size left) {
      return load_some(at(x, row) + c, left) * inverse * load_some(norm.weight + c, left);
    });
  });
}

void pointwise(Worker& worker, Formula formula, const Tensor& a, const Tensor& b, const Tensor& c, const Live& live,
               const Tensor& out) {
  for_live(worker, live, [&](Size row) {
    fill_row(at(out, row), out.size, [&](Size i, Size left) {
      const auto input = [&](const Tensor& x) { return x.data ? load_some(at(x, row) + i, left) : F{}; };
      return evaluate(formula, input(a), input(b), input(c));
    });
  });
}

void dynamic_conv1d(Worker& worker, const Tensor& x, const float* base, const Tensor& dynamic, const Layout& layout,
                    bool add, const Tensor& out) {
  const Size group = x.size / dynamic.size;
  for_share(worker, *layout.num_tokens, [&](Size token) {
    const Size taps = min(dynamic.heads, token - layout.query_start_loc[layout.token_row[token]] + 1);
    float* to = at(out, token);
    if (!add) __builtin_memset(to, 0, x.size * sizeof(float));
    for (Size tap = 0; tap < taps; ++tap) {
      for (Size g = 0, first = 0; g < dynamic.size; ++g, first += group) {
        const float *fixed = base + tap * x.size + first, *from = at(x, token - tap) + first;
        const float varying = at(dynamic, token, tap)[g];
        fill_row(to + first, group, [&](Size c, Size left) {
          return fma(load_some(fixed + c, left) + varying, load_some(from + c, left), load_some(to + first + c, left));
        });
      }
    }
  });
}

void scatter(Worker& worker, const Tensor& scores, const Indices& ids, const Live& live, const Tensor& out) {
  for_live(worker, live, [&](Size row) {
    fill_row(at(out, row), out.size, [](Size, Size) { return splat(-INF); });
    for (Size i = 0; i < scores.size; ++i) {
      const Size id = at(ids, row)[i];
      if (id < 0 || id >= out.size) return worker.fail("a token id is outside the logits");
      at(out, row)[id] = at(scores, row)[i];
    }
  });
}

}  // namespace longstride::ISA
