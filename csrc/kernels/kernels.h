// What every kernel includes: its declaration, vectors, and access to its arguments.
#pragma once

#include "simd/functions.h"

namespace longstride::ISA {

#define X(name) op::name name;
LONGSTRIDE_OPS(X)
#undef X

Size weight_bytes(const Weight&);

INLINE float* at(const Tensor& tensor, Size token, Size head = 0) {
  return tensor.data + token * tensor.token_stride + head * tensor.head_stride;
}

// Calls `visit` with this thread's even part of [0, total).
INLINE void for_share(Worker& worker, Size total, auto visit) {
  for (auto [i, end] = worker.share(total); i < end; ++i) visit(i);
}

// Calls `visit` with those of [0, total) that this thread reaches first. For items of uneven or large cost.
INLINE void for_claimed(Worker& worker, Size total, auto visit) {
  for (Size i = worker.claim(); i < total; i = worker.claim()) visit(i);
}

}  // namespace longstride::ISA
