// The exact top-k of items that the ranks of decode context parallelism (DCP) share, from each rank's own top-k.
//
// The ranks' lists ascend, so merging them gives the items in the order in which one rank would have scored them, and
// the same streaming top-k then breaks ties in the same way.
#include "kernels/deepseek_v4/caches.h"
#include "kernels/deepseek_v4/top_k.h"

namespace longstride::ISA {
namespace {

struct TopKMerger {
  Size num_ranks, top_k, interleave;
  TopK top;
  Size* num_taken;  // from each rank's list

  TopKMerger(BumpAllocator& allocator, Size num_ranks, Size top_k, Size interleave)
      : num_ranks(num_ranks),
        top_k(top_k),
        interleave(interleave),
        top(allocator, top_k, num_ranks * top_k + 1),
        num_taken(allocator.allocate<Size>(num_ranks)) {}

  // Each of `lists` is top_k indices, and then their scores.
  void select(const std::int32_t* lists) {
    top.clear();
    for (Size rank = 0; rank < num_ranks; ++rank) num_taken[rank] = 0;
    while (push_next_item(lists)) {
    }
    top.prune();
  }

  // Pushes the first item that has not been taken. Returns whether there was one.
  bool push_next_item(const std::int32_t* lists) {
    Size first_rank = -1;
    Size first_item = 0;
    for (Size rank = 0; rank < num_ranks; ++rank) {
      const Size index = num_taken[rank] < top_k ? lists[2 * top_k * rank + num_taken[rank]] : -1;
      if (index < 0) continue;
      const Size item = Shard{rank, num_ranks, interleave}.to_item(index);
      if (first_rank >= 0 && first_item < item) continue;
      first_rank = rank;
      first_item = item;
    }
    if (first_rank < 0) return false;

    const std::int32_t* scores = lists + 2 * top_k * first_rank + top_k;
    top.push(scores[num_taken[first_rank]], first_item);
    ++num_taken[first_rank];
    return true;
  }
};

}  // namespace

void merge_top_k(Worker& worker, const IndexMatrix& best, Size rank, Size interleave, const RowCount& num_tokens,
                 const IndexMatrix& out) {
  const Size top_k = out.width;
  const Shard shard{rank, best.width / (2 * top_k), interleave};

  BumpAllocator scratch_size;
  TopKMerger{scratch_size, shard.num_ranks, top_k, interleave};
  BumpAllocator allocator{worker.thread_scratch(scratch_size.num_bytes)};
  TopKMerger merger{allocator, shard.num_ranks, top_k, interleave};

  parallel_for(worker, checked_count(worker, num_tokens), [&](Size token) {
    merger.select(at(best, token));
    std::int32_t* own_indices = at(out, token);
    Size num_own = 0;
    for (Size i = 0; i < merger.top.count; ++i) {
      const Size item = merger.top.indices[i];
      if (shard.holds(item)) own_indices[num_own++] = shard.to_index(item);
    }
    for (Size i = num_own; i < top_k; ++i) own_indices[i] = -1;
  });
}

}  // namespace longstride::ISA
