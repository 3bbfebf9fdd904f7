// Picks the entries that a token attends to.
//
// A token's candidates are scored a few at a time and only the best so far are held. Those of a token that has many are
// cut into pieces for several threads, whose best are merged after a barrier.
#include "kernels/best.h"
#include "kernels/head_product.h"

namespace longstride::ISA {
namespace {

struct Indexer {
  static constexpr Size KEYS = 48;  // scored together: whole tiles and whole vectors on every set
  static constexpr Size SHORTEST_PIECE = 4 * KEYS;

  Worker& worker;
  const Tensor &q, &weights, &rotary;
  const Entries& entries;
  const Blocks& blocks;
  const Layout& layout;
  const Indices& out;

  const Size tokens = *layout.num_tokens, padded = round_up(q.heads, LANES),
             listing = blocks.wanted * blocks.listed.size;
  const bool listed = blocks.listed.data && !blocks.wanted;

  struct Scratch {
    float *queries, *weights, *keys, *scores;
    Best entries, blocks;
  };

  Scratch carve(Carver& carver) const {
    return {carver.take<float>(Queries::room(q.heads, q.size)),
            carver.take<float>(padded),
            carver.take<float>(TILE_ROWS * KEY_STRIDE),
            carver.take<float>(KEYS * padded),
            {carver, out.size, 2 * out.size + KEYS},
            {carver, listing, 2 * listing + KEYS}};
  }

  Size candidates_of(Size token) const {
    const Size seen = SeenEntries{worker, entries, layout, token}.count;
    if (!listed) return seen;
    const Size count = count_listed(blocks.listed, token);
    return count ? (count - 1) * blocks.size +
                       max(min(seen - at(blocks.listed, token)[count - 1] * blocks.size, blocks.size), 0)
                 : 0;
  }

  std::int32_t entry_of(Size token, std::uint32_t candidate) const {
    const std::uint32_t size = blocks.size;
    return listed ? at(blocks.listed, token)[candidate / size] * size + candidate % size : candidate;
  }

  // Whether all are taken, so that none need be scored.
  bool all_fit(Size candidates) const {
    return candidates <= out.size && (!listing || candidates <= listing * blocks.size);
  }

  struct Found {
    Size count;
    std::int32_t numbers[KEYS];
    const std::byte* rows[KEYS];
  };

  // The first few of some candidates.
  void find(const SeenEntries seen, Range candidates, Found& found) const {
    const Size count = found.count = max(min(KEYS, candidates.end - candidates.begin), 0);
    for (Size k = 0; k < count; ++k)
      found.rows[k] = seen[found.numbers[k] = entry_of(seen.token, candidates.begin + k)];
  }

  // Sums over the heads, for LANES keys.
  INLINE I rank_keys(const float* scores, const float* factors) const {
    F sums[LANES] = {};
    for (Size h = 0; h < padded; h += LANES) {
      const F factor = load(factors + h);
      UNROLL for (Size k = 0; k < LANES; ++k) sums[k] = fma(max(load(scores + k * padded + h), F{}), factor, sums[k]);
    }
    transpose(sums);
    UNROLL for (Size k = 1; k < LANES; ++k) sums[0] += sums[k];
    return rank_of(sums[0]);
  }

  // Calls visit(rank, entry) for each of some candidates in turn.
  void rank_all(Size token, Range candidates, const Scratch& scratch, auto visit) const {
    const SeenEntries seen{worker, entries, layout, token};
    const Queries queries{scratch.queries, q.heads, q.size};
    queries.take(q, rotary, token, 0, [](F) { return splat(1.f); });
    for (Size h = 0; h < padded; h += LANES) store(scratch.weights + h, load_some(at(weights, token) + h, q.heads - h));
    Found both[2], *now = both, *next = both + 1;
    for (find(seen, candidates, *now); now->count; now = next, next = both + (now == both)) {
      candidates.begin += KEYS;
      find(seen, candidates, *next);
      RowPrefetcher prefetcher{next->rows, next->rows + next->count, seen.bytes};
      for (Size first = 0; first < now->count; first += TILE_ROWS) {  // so few keys stay in the first cache
        const Size count = min(TILE_ROWS, now->count - first);
        for (Size k = 0; k < count; ++k)
          widen_row(entries.format, now->rows[first + k], q.size, scratch.keys + k * KEY_STRIDE);
        score_heads(queries, scratch.keys, count, {scratch.scores + first * padded, padded}, prefetcher);
      }
      for (Size first = 0; first < now->count; first += LANES) {
        const I ranks = rank_keys(scratch.scores + first * padded, scratch.weights);
        for (Size k = 0; k < min(LANES, now->count - first); ++k) visit(ranks[k], now->numbers[first + k]);
      }
    }
  }

  // Where blocks are wanted, a piece begins with one.
  void search(Size token, Range piece, Size candidates, Scratch& scratch) const {
    Best best = scratch.entries;
    std::int32_t peak = -HIGHEST_RANK;
    Size left = blocks.size, block = piece.begin / blocks.size;
    best.clear(), scratch.blocks.clear();
    const auto offer = [&](std::int32_t rank, std::int32_t entry) INLINED {
      best.offer(rank, entry);
      if (!listing) return;
      peak = entry + 1 == candidates ? HIGHEST_RANK : max(peak, rank);
      if (--left && peak != HIGHEST_RANK) return;
      scratch.blocks.offer(peak, block++);
      peak = -HIGHEST_RANK, left = blocks.size;
    };
    if (all_fit(candidates)) {
      for (Size i = 0; i < candidates; ++i) offer(0, entry_of(token, i));
    } else {
      rank_all(token, piece, scratch, offer);
    }
    scratch.entries = best;
  }

  void write(Size token, Scratch& scratch) const {
    scratch.entries.write(at(out, token));
    if (listing) scratch.blocks.write(at(blocks.listed, token));
  }

  // A piece's best are left as their count, then a rank and a number for each.
  static std::int32_t* leave(Best& best, std::int32_t* to) {
    best.thin();
    *to++ = best.count;
    for (Size i = 0; i < best.count; ++i) *to++ = best.ranks[i], *to++ = best.numbers[i];
    return to;
  }

  static const std::int32_t* merge(Best& best, const std::int32_t* from) {
    for (Size count = *from++; count--; from += 2) best.offer(from[0], from[1]);
    return from;
  }

  void run() const {
    Size total = 0, parts = 0;
    for (Size token = 0; token < tokens; ++token) total += candidates_of(token);
    const Size shares = worker.count > 1 && tokens > 1 ? 4 * worker.count : worker.count;
    const Size length = round_up(max(ceil_div(total, shares), SHORTEST_PIECE), blocks.size);
    // Calls visit(token, its candidates, its pieces), from the last token, which has the most.
    const auto for_tokens = [&](auto visit) {
      for (Size token = tokens; token--;) {
        const Size candidates = candidates_of(token);
        visit(token, candidates, all_fit(candidates) ? 1 : ceil_div(candidates, length));
      }
    };
    for_tokens([&](Size, Size, Size pieces) { parts += pieces > 1 ? pieces : 0; });

    Carver carver;
    carve(carver);
    Scratch scratch = carve(carver = {worker.scratch(carver.used)});
    const Size stride = round_up(2 * (1 + out.size + listing), LINE);
    auto* const shared = static_cast<std::int32_t*>(worker.shared(parts * stride * sizeof(std::int32_t)));
    std::int32_t* part = shared;
    Size task = 0, mine = worker.claim();
    for_tokens([&](Size token, Size candidates, Size pieces) {
      for (; mine < task + pieces; mine = worker.claim()) {
        const Size piece = mine - task;
        search(token, {piece * length, min((piece + 1) * length, candidates)}, candidates, scratch);
        pieces > 1 ? void(leave(scratch.blocks, leave(scratch.entries, part + piece * stride))) : write(token, scratch);
      }
      task += pieces, part += pieces > 1 ? pieces * stride : 0;
    });
    if (parts == 0) return;

    worker.barrier();
    part = shared, task = 0;
    for_tokens([&](Size token, Size, Size pieces) {
      if (pieces == 1) return;
      if (task++ % worker.count == worker.index) {
        scratch.entries.clear(), scratch.blocks.clear();
        for (Size i = 0; i < pieces; ++i) merge(scratch.blocks, merge(scratch.entries, part + i * stride));
        write(token, scratch);
      }
      part += pieces * stride;
    });
  }
};

}  // namespace

void indexer_top_k(Worker& worker, const Tensor& q, const Tensor& weights, const Tensor& rotary, const Entries& entries,
                   const Blocks& blocks, const Layout& layout, const Indices& out) {
  Indexer{worker, q, weights, rotary, entries, blocks, layout, out}.run();
}

}  // namespace longstride::ISA
