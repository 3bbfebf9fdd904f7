// The lightning indexer of DeepSeek Sparse Attention (introduced with DeepSeek-V3.2), over the compressed KV. It
// chooses the top-k entries that each token attends to. An entry's score is:
//
//   the sum over heads of weight * relu(q . key)
//
// A token's candidates are all the entries that it sees, or those in its candidate blocks. They are scored a few at a
// time, and only the best so far are held. A token with many candidates has them cut into splits for several threads,
// whose best are merged after a barrier. If asked to, the indexer also chooses the blocks that hold the best scores.
//
// With decode context parallelism (DCP) it searches this rank's entries, and writes the scores too, for `merge_top_k`.
#include "kernels/deepseek_v4/caches.h"
#include "kernels/deepseek_v4/mqa_scores.h"
#include "kernels/deepseek_v4/top_k.h"

namespace longstride::ISA {
namespace {

struct Indexer {
  static constexpr Size KEYS_PER_BATCH = 48;  // whole tiles and whole vectors on every instruction set
  static constexpr Size MIN_SPLIT_SIZE = 4 * KEYS_PER_BATCH;
  static constexpr Size TASKS_PER_THREAD = 4;

  Worker& worker;
  const Tensor& q;
  const Tensor& head_weights;
  const Tensor& cos_sin;
  const CompressedKV& cache;
  const CandidateBlocks& blocks;
  const Layout& layout;
  const IndexMatrix& out;

  const Size num_tokens = *layout.num_tokens;
  const bool is_sharded = shard_of(cache, layout.sequences).num_ranks > 1;
  const Size words_per_index = is_sharded ? 2 : 1;
  const Size top_k = out.width / words_per_index;
  const Size padded_heads = round_up(q.num_heads, LANES);
  const Size num_output_blocks = blocks.is_output ? blocks.indices.width / words_per_index : 0;
  const bool has_input_blocks = blocks.indices.data && !blocks.is_output;

  struct Scratch {
    float* queries;
    float* head_weights;
    float* keys;
    float* head_scores;  // [key][padded_heads]
    TopK top_entries;
    TopK top_blocks;
  };

  // The candidates that are scored together.
  struct KeyBatch {
    Size count;
    std::int32_t entries[KEYS_PER_BATCH];
    const std::byte* keys[KEYS_PER_BATCH];
  };

  Scratch allocate_scratch(BumpAllocator& allocator) const {
    return {.queries = allocator.allocate<float>(QueryPanels::num_floats(q.num_heads, q.width)),
            .head_weights = allocator.allocate<float>(padded_heads),
            .keys = allocator.allocate<float>(TILE_ROWS * KEY_STRIDE),
            .head_scores = allocator.allocate<float>(KEYS_PER_BATCH * padded_heads),
            .top_entries = TopK(allocator, top_k, 2 * top_k + KEYS_PER_BATCH),
            .top_blocks = TopK(allocator, num_output_blocks, 2 * num_output_blocks + KEYS_PER_BATCH)};
  }

  // Candidates

  Size count_candidates(Size token) const {
    const Size num_visible = VisibleEntries{worker, cache, layout, token}.count;
    if (!has_input_blocks) return num_visible;

    // Only the last block can be partly visible.
    const Size num_blocks = count_valid_indices(blocks.indices, token);
    if (num_blocks == 0) return 0;
    const Size last_block_start = at(blocks.indices, token)[num_blocks - 1] * blocks.block_size;
    const Size last_block_size = max(min(num_visible - last_block_start, blocks.block_size), 0);
    return (num_blocks - 1) * blocks.block_size + last_block_size;
  }

  std::int32_t entry_of_candidate(Size token, std::uint32_t candidate) const {
    if (!has_input_blocks) return candidate;
    const std::uint32_t block_size = blocks.block_size;
    return at(blocks.indices, token)[candidate / block_size] * block_size + candidate % block_size;
  }

  // Whether all the candidates will be chosen, so that none need be scored.
  bool takes_all(Size num_candidates) const {
    const bool takes_all_blocks = num_output_blocks == 0 || num_candidates <= num_output_blocks * blocks.block_size;
    return num_candidates <= top_k && takes_all_blocks && (!is_sharded || num_candidates == 0);
  }

  // Scoring

  // Fills a batch with the first of some candidates.
  void locate_keys(const VisibleEntries visible, Range candidates, KeyBatch& batch) const {
    const Size count = max(min(KEYS_PER_BATCH, candidates.end - candidates.begin), 0);
    batch.count = count;
    for (Size i = 0; i < count; ++i) {
      const std::int32_t entry = entry_of_candidate(visible.token, candidates.begin + i);
      batch.entries[i] = entry;
      batch.keys[i] = visible[entry];
    }
  }

  // Returns the scores of LANES keys, from their scores for each head.
  INLINE VecI sum_over_heads(const float* head_scores, const float* weights) const {
    VecF sums[LANES] = {};
    for (Size head = 0; head < padded_heads; head += LANES) {
      const VecF weight = load(weights + head);
      UNROLL
      for (Size key = 0; key < LANES; ++key) {
        const VecF relu = max(load(head_scores + key * padded_heads + head), VecF{});
        sums[key] = fma(relu, weight, sums[key]);
      }
    }
    transpose(sums);
    UNROLL
    for (Size i = 1; i < LANES; ++i) sums[0] += sums[i];
    return to_integer_scores(sums[0]);
  }

  // Calls on_score(score, entry) for each of some candidates in turn. Each batch prefetches the next one's keys.
  void score_candidates(Size token, Range candidates, const Scratch& scratch, auto on_score) const {
    const VisibleEntries visible{worker, cache, layout, token};
    const QueryPanels queries{scratch.queries, q.num_heads, q.width};
    queries.load_heads(q, cos_sin, token, /*first_head=*/0, [](VecF) { return splat(1.f); });
    for (Size head = 0; head < padded_heads; head += LANES) {
      store(scratch.head_weights + head, load_partial(at(head_weights, token) + head, q.num_heads - head));
    }

    KeyBatch batches[2];
    locate_keys(visible, candidates, batches[0]);
    for (int current = 0; batches[current].count > 0; current ^= 1) {
      const KeyBatch& batch = batches[current];
      KeyBatch& next = batches[current ^ 1];
      candidates.begin += KEYS_PER_BATCH;
      locate_keys(visible, candidates, next);
      GatherPrefetcher prefetcher{next.keys, next.keys + next.count, visible.entry_bytes};

      // Keys are widened one tile at a time, so that they stay in the L1 cache.
      for (Size first = 0; first < batch.count; first += TILE_ROWS) {
        const Size count = min(TILE_ROWS, batch.count - first);
        for (Size i = 0; i < count; ++i) widen_entry(cache, batch.keys[first + i], scratch.keys + i * KEY_STRIDE);
        mqa_scores(queries, scratch.keys, count, {scratch.head_scores + first * padded_heads, padded_heads},
                   prefetcher);
      }

      for (Size first = 0; first < batch.count; first += LANES) {
        const VecI scores = sum_over_heads(scratch.head_scores + first * padded_heads, scratch.head_weights);
        for (Size i = 0; i < min(LANES, batch.count - first); ++i) on_score(scores[i], batch.entries[first + i]);
      }
    }
  }

  // Leaves the best entries and blocks of one split in `scratch`. A split begins at the start of a block.
  void search_split(Size token, Range split, Size num_candidates, Scratch& scratch) const {
    TopK top_entries = scratch.top_entries;  // a copy stays in registers
    top_entries.clear();
    scratch.top_blocks.clear();

    // A block scores as its best entry, and the block of the newest entry always wins.
    const bool has_newest = VisibleEntries{worker, cache, layout, token}.has_newest();
    std::int32_t block_score = MIN_SCORE;
    Size block = split.begin / blocks.block_size;
    Size left_in_block = blocks.block_size;
    const auto on_score = [&](std::int32_t score, std::int32_t entry) INLINE_LAMBDA {
      top_entries.push(score, entry);
      if (num_output_blocks == 0) return;

      const bool is_last = entry + 1 == num_candidates;
      block_score = is_last && has_newest ? MAX_SCORE : max(block_score, score);
      --left_in_block;
      if (left_in_block > 0 && !is_last) return;
      scratch.top_blocks.push(block_score, block);
      ++block;
      block_score = MIN_SCORE;
      left_in_block = blocks.block_size;
    };

    if (takes_all(num_candidates)) {
      for (Size i = 0; i < num_candidates; ++i) on_score(0, entry_of_candidate(token, i));
    } else {
      score_candidates(token, split, scratch, on_score);
    }
    scratch.top_entries = top_entries;
  }

  void write_outputs(Size token, Scratch& scratch) const {
    const auto write = is_sharded ? &TopK::write_indices_and_scores : &TopK::write_indices;
    (scratch.top_entries.*write)(at(out, token));
    if (num_output_blocks > 0) (scratch.top_blocks.*write)(at(blocks.indices, token));
  }

  // Scheduling

  Size choose_split_size() const {
    Size num_candidates = 0;
    for (Size token = 0; token < num_tokens; ++token) num_candidates += count_candidates(token);
    const bool is_uneven = worker.num_threads > 1 && num_tokens > 1;
    const Size num_tasks = is_uneven ? TASKS_PER_THREAD * worker.num_threads : worker.num_threads;
    return round_up(max(ceil_div(num_candidates, num_tasks), MIN_SPLIT_SIZE), blocks.block_size);
  }

  // Calls body(token, its candidates, its splits), starting from the last token, which has the most.
  void for_each_token(Size split_size, auto body) const {
    for (Size token = num_tokens - 1; token >= 0; --token) {
      const Size num_candidates = count_candidates(token);
      body(token, num_candidates, takes_all(num_candidates) ? 1 : ceil_div(num_candidates, split_size));
    }
  }

  // The words between the partial results of two splits.
  Size partial_stride() const {
    return round_up(TopK::serialized_words(top_k) + TopK::serialized_words(num_output_blocks), CACHE_LINE);
  }

  // A token with one split gets its outputs here. The splits of the others are left in `partials`.
  void search_all_splits(Size split_size, std::int32_t* partials, Scratch& scratch) const {
    Size first_task = 0;
    Size claimed = worker.claim_task();
    for_each_token(split_size, [&](Size token, Size num_candidates, Size num_splits) {
      for (; claimed < first_task + num_splits; claimed = worker.claim_task()) {
        const Size split = claimed - first_task;
        const Range candidates{split * split_size, min((split + 1) * split_size, num_candidates)};
        search_split(token, candidates, num_candidates, scratch);
        if (num_splits == 1) {
          write_outputs(token, scratch);
        } else {
          std::int32_t* entries_end = scratch.top_entries.serialize(partials + split * partial_stride());
          scratch.top_blocks.serialize(entries_end);
        }
      }
      first_task += num_splits;
      if (num_splits > 1) partials += num_splits * partial_stride();
    });
  }

  void merge_splits(Size split_size, const std::int32_t* partials, Scratch& scratch) const {
    Size task = 0;
    for_each_token(split_size, [&](Size token, Size, Size num_splits) {
      if (num_splits == 1) return;
      if (task % worker.num_threads == worker.index) {
        scratch.top_entries.clear();
        scratch.top_blocks.clear();
        for (Size split = 0; split < num_splits; ++split) {
          const std::int32_t* entries_end = scratch.top_entries.push_serialized(partials + split * partial_stride());
          scratch.top_blocks.push_serialized(entries_end);
        }
        write_outputs(token, scratch);
      }
      ++task;
      partials += num_splits * partial_stride();
    });
  }

  void run() const {
    const Size split_size = choose_split_size();
    Size num_partials = 0;
    for_each_token(split_size, [&](Size, Size, Size num_splits) {
      if (num_splits > 1) num_partials += num_splits;
    });

    BumpAllocator scratch_size;
    allocate_scratch(scratch_size);
    BumpAllocator allocator{worker.thread_scratch(scratch_size.num_bytes)};
    Scratch scratch = allocate_scratch(allocator);
    const Size partial_bytes = num_partials * partial_stride() * sizeof(std::int32_t);
    auto* partials = static_cast<std::int32_t*>(worker.shared_scratch(partial_bytes));

    search_all_splits(split_size, partials, scratch);
    if (num_partials == 0) return;
    worker.barrier();
    merge_splits(split_size, partials, scratch);
  }
};

}  // namespace

void indexer_top_k(Worker& worker, const Tensor& q, const Tensor& head_weights, const Tensor& cos_sin,
                   const CompressedKV& compressed_k, const CandidateBlocks& candidates, const Layout& layout,
                   const IndexMatrix& out) {
  Indexer{worker, q, head_weights, cos_sin, compressed_k, candidates, layout, out}.run();
}

}  // namespace longstride::ISA
