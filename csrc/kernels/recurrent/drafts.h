// A check that every recurrent kernel makes.
#pragma once

#include "kernels/common/kernel.h"

namespace longstride::ISA {

// Returns whether every row's draft tokens, and those that it accepts, fit in a state. If not, it fails the program.
INLINE bool check_drafts_fit(Worker& worker, const Layout& layout, Size max_drafts) {
  for (Size row = 0; row < *layout.num_rows; ++row) {
    if (layout.rows.num_drafts[row] > max_drafts || layout.rows.num_accepted[row] > max_drafts) {
      worker.fail("a row has more drafts than its state holds");
      return false;
    }
  }
  return true;
}

}  // namespace longstride::ISA
