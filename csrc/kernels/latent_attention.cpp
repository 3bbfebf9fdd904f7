// Latent attention.
//
// A token's keys are its window and then its entries, cut into segments. As in paged attention, the softmax is taken
// over each segment alone and the parts are folded in order, by one thread or after a barrier, with the same bits.
#include "kernels/head_product.h"

namespace longstride::ISA {
namespace {

struct LatentAttention {
  static constexpr Size SEGMENT = 64;
  static constexpr Size HEADS = 64;                   // the most that share a pass over the keys
  static constexpr Size MAX_PARTS_BYTES = 128 << 20;  // more parts than this are folded as they are made

  Worker& worker;
  const Tensor &q, &rotary, &keys, &out;
  const bool normalize;
  const float eps;
  const Window& window;
  const float* sinks;
  const Entries& entries;
  const Indices& picks;
  const Layout& layout;

  const Size tokens = *layout.num_tokens, size = q.size;
  const Size width = tokens >= 4 * worker.count ? HEADS : PANEL, groups = ceil_div(q.heads, width);  // of heads

  // The softmax of some heads over some keys. The weighted sums of the values are not yet divided.
  struct alignas(LINE) Part {
    float peaks[HEADS], totals[HEADS];

    float* sums(Size head) { return reinterpret_cast<float*>(this + 1) + head * KEY_STRIDE; }
  };
  const Size part_bytes = sizeof(Part) + min(width, q.heads) * KEY_STRIDE * sizeof(float);

  // What the sums of a part and of the next are multiplied by when they are folded.
  struct Factors {
    float keep[HEADS], take[HEADS];
  };

  struct Scratch {
    float queries[HEADS * MAX_LATENT], keys[SEGMENT][KEY_STRIDE], scores[SEGMENT][HEADS + 16];
    Part part;
    float sums[HEADS][KEY_STRIDE];
  }& scratch = *static_cast<Scratch*>(worker.scratch(sizeof(Scratch)));

  struct Seen {
    Range window;
    SeenEntries entries;
    Size count;

    Size segments() const { return ceil_div(count, SEGMENT); }
  };

  Seen seen_by(Size token) const {
    const Size row = layout.token_row[token], start = layout.row_position[row], next = layout.positions[token] + 1;
    const Range near = window.block ? Range{max(start - window.span, 0), start + layout.row_length[row]}
                                    : Range{max(next - window.span, 0), next};
    const SeenEntries far{worker, entries, layout, token};
    return {near, far, near.end - near.begin + (picks.data ? count_listed(picks, token) : far.count)};
  }

  Size heads_in(Size group) const { return min(width, q.heads - group * width); }

  Queries load_queries(Size token, Size group) const {
    const Queries queries{scratch.queries, heads_in(group), size};
    queries.take(q, rotary, token, group * width, [&](F squares) {
      return 1.f / sqrt(normalize ? squares + eps * size : splat(float(size)));  // scores are over sqrt(size)
    });
    return queries;
  }

  // The entries among the keys of a segment, which may lie past the last. Returns how many.
  Size find_entries(const Seen& seen, Size segment, const std::byte** rows) const {
    const Size near = seen.window.end - seen.window.begin, end = min((segment + 1) * SEGMENT, seen.count) - near;
    Size count = 0;
    for (Size i = max(segment * SEGMENT - near, 0); i < end; ++i)
      rows[count++] = seen.entries[picks.data ? at(picks, seen.entries.token)[i] : i];
    return count;
  }

  // Turns scores into weights.
  void soften(Size count, Size heads, Part& part) const {
    for (Size h = 0; h < heads; h += LANES) {
      F peak = splat(-__FLT_MAX__), total{};
      for (Size k = 0; k < count; ++k) peak = max(load(scratch.scores[k] + h), peak);
      for (Size k = 0; k < count; ++k) {
        const F weight = exp(load(scratch.scores[k] + h) - peak);
        store(scratch.scores[k] + h, weight), total += weight;
      }
      store(part.peaks + h, peak), store(part.totals + h, total);
    }
  }

  // Folds all but the sums.
  static void fold(Part& into, const Part& from, Size heads, Factors& factors) {
    for (Size h = 0; h < heads; h += LANES) {
      const F a = load(into.peaks + h), b = load(from.peaks + h), peak = max(a, b);
      const F keep = exp(a - peak), take = exp(b - peak);
      store(into.peaks + h, peak),
          store(into.totals + h, folded(load(into.totals + h), keep, load(from.totals + h), take));
      store(factors.keep + h, keep), store(factors.take + h, take);
    }
  }

  static INLINE F folded(F a, F keep, F b, F take) { return fma(a, keep, b * take); }

  template <int Rows>
  __attribute__((noinline)) void sum_values(Size count, Size head, const Factors* factors, Part& part) const {
    const Strided<const float> weights{scratch.scores[0] + head, 1, HEADS + 16};
    const float* values = scratch.keys[0];
    for (Size d = 0, end = size; d < end; d += PANEL) {
      F sums[Rows][2] = {};
      add_products<Float32>(weights, {values + d, KEY_STRIDE}, count, sums);
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < 2; ++v) {
          float* to = part.sums(head + r) + d + v * LANES;
          store(to, factors
                        ? folded(load(to), splat(factors->keep[head + r]), sums[r][v], splat(factors->take[head + r]))
                        : sums[r][v]);
        }
      }
    }
  }

  // Writes a segment's part, or with `add` folds it into `part`. Meanwhile it fetches the next segment's entries.
  void attend_segment(const Seen& seen, const Queries& queries, Size segment, bool add, Part& part) const {
    const std::byte* rows[SEGMENT];
    const Size count = min(SEGMENT, seen.count - segment * SEGMENT), near = count - find_entries(seen, segment, rows);
    for (Size k = 0, position = seen.window.begin + segment * SEGMENT; k < near; ++k, ++position)
      widen_row(Format::FLOAT32, recall(keys, window.ring, layout, seen.entries.token, position), size,
                scratch.keys[k]);
    for (Size k = near; k < count; ++k) widen_row(entries.format, rows[k - near], size, scratch.keys[k]);
    RowPrefetcher prefetcher{rows, rows + find_entries(seen, segment + 1, rows), seen.entries.bytes};
    score_heads(queries, scratch.keys[0], count, {scratch.scores[0], HEADS + 16}, prefetcher);
    Part fresh;
    Factors factors;
    soften(count, queries.heads, add ? fresh : part);
    if (add) fold(part, fresh, queries.heads, factors);
    for_tiles(queries.heads, [&](Size head, auto height)
                                 INLINED { sum_values<height.value>(count, head, add ? &factors : nullptr, part); });
  }

  void finish(Size token, Size head, float peak, float total, const float* sums) const {
    const F highest = max(splat(sinks[head]), splat(peak)), keep = exp(peak - highest);
    const F factor = keep / fma(splat(total), keep, exp(sinks[head] - highest));
    float* to = at(out, token, head);
    for (Size d = 0; d < size; d += LANES) store(to + d, load(sums + d) * factor);
    turn_pairs(to + size, at(rotary, token, 0), at(rotary, token, 1), rotary.size, -1);
  }

  // The last tokens see the most, and come first.
  void by_tokens() const {
    for_claimed(worker, tokens * groups, [&](Size task) {
      const Size token = tokens - 1 - task / groups, group = task % groups;
      const Seen seen = seen_by(token);
      const Queries queries = load_queries(token, group);
      Part& part = scratch.part;
      for (Size segment = 0; segment < seen.segments(); ++segment)
        attend_segment(seen, queries, segment, segment > 0, part);
      for (Size h = 0; h < queries.heads; ++h)
        finish(token, group * width + h, part.peaks[h], part.totals[h], part.sums(h));
    });
  }

  // Parts are [token][group][segment].
  void by_segments(Size count) const {
    auto* parts = static_cast<std::byte*>(worker.shared(count * part_bytes));
    const auto part_at = [&](Size index) -> Part& { return *reinterpret_cast<Part*>(parts + index * part_bytes); };
    const auto for_groups = [&](auto visit) {
      for (Size token = 0, first = 0; token < tokens; ++token) {
        const Seen seen = seen_by(token);
        for (Size group = 0; group < groups; ++group, first += seen.segments()) visit(token, group, seen, first);
      }
    };
    Range mine = worker.share(count);
    for_groups([&](Size token, Size group, const Seen& seen, Size first) {
      const Size begin = max(mine.begin, first), end = min(mine.end, first + seen.segments());
      if (begin >= end) return;
      const Queries queries = load_queries(token, group);
      for (Size i = begin; i < end; ++i) attend_segment(seen, queries, i - first, false, part_at(i));
    });
    worker.barrier();
    mine = worker.share(tokens * q.heads);
    for_groups([&](Size token, Size group, const Seen& seen, Size first) {
      const Size before = token * q.heads + group * width;
      const Size begin = max(mine.begin - before, 0), end = min(mine.end - before, heads_in(group));
      if (begin >= end) return;
      Part all = part_at(first);
      for (Size i = first + 1; i < first + seen.segments(); ++i) {
        Factors factors;
        fold(all, part_at(i), end, factors);
        for (Size h = begin; h < end; ++h) {
          float *into = part_at(first).sums(h), *from = part_at(i).sums(h);
          const F keep = splat(factors.keep[h]), take = splat(factors.take[h]);
          for (Size d = 0; d < size; d += LANES) store(into + d, folded(load(into + d), keep, load(from + d), take));
        }
      }
      for (Size h = begin; h < end; ++h)
        finish(token, group * width + h, all.peaks[h], all.totals[h], part_at(first).sums(h));
    });
  }

  void run() const {
    if (tokens * groups >= 4 * worker.count || groups % worker.count == 0) return by_tokens();
    Size parts = 0;
    for (Size token = 0; token < tokens; ++token) parts += groups * seen_by(token).segments();
    parts* part_bytes <= MAX_PARTS_BYTES ? by_segments(parts) : by_tokens();
  }
};

}  // namespace

void sparse_mla(Worker& worker, const Tensor& q, bool normalize, float eps, const Tensor& rotary, const Tensor& keys,
                const Window& window, const float* sinks, const Entries& entries, const Indices& picks,
                const Layout& layout, const Tensor& out) {
  LatentAttention{worker, q, rotary, keys, out, normalize, eps, window, sinks, entries, picks, layout}.run();
}

}  // namespace longstride::ISA
