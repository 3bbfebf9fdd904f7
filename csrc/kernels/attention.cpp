// Paged attention.
//
// Keys are cut into segments on a fixed grid of positions. A query's softmax is taken over each segment alone, and the
// parts are folded from first to last. One thread may do all of that, or several may take a segment each and leave the
// fold until after a barrier: the bits are the same, for prompts and generated tokens alike.
#include "kernels/cache.h"
#include "kernels/cache_product.h"
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

constexpr Size SEGMENT = STREAMS * PAGE;
constexpr Size STRIP = 2 * PANEL;           // keys, or dimensions of values, that are multiplied together
constexpr Size QUERIES = 48;                // that share a pass over the keys
constexpr Size FEW_QUERIES = 4;             // up to here, memory sets the pace
constexpr Size MAX_PARTS_BYTES = 64 << 20;  // more parts than this are folded as they are made

constexpr float LN_2 = 0.693147181f;  // scores are logarithms to the base 2

// 2^x within two units in the last place, for x up to 0. It is exactly 1 at 0, and exactly 0 from -127 down.
// Several vectors go through each stage together, since one's stages wait for each other.
template <int N>
INLINE void raise(F (&x)[N]) {
  F shifted[N], p[N];
  UNROLL for (int i = 0; i < N; ++i) x[i] = max(splat(-127.f), x[i]), shifted[i] = x[i] + (ROUNDER + 127);
  UNROLL for (int i = 0; i < N; ++i) x[i] -= shifted[i] - (ROUNDER + 127), p[i] = splat(1.32647272e-3f);
  constexpr float TERMS[] = {9.67151281e-3f, 5.55073374e-2f, 0.240222421f, 0.693146978f, 1};
  UNROLL for (const float term : TERMS) {
    UNROLL for (int i = 0; i < N; ++i) p[i] = fma(p[i], x[i], splat(term)), pin(p[i]);
  }
  UNROLL for (int i = 0; i < N; ++i) x[i] = p[i] * F(U(shifted[i]) << 23);
}

// The softmax of one query over some keys. Its weighted sum of values, not yet divided, follows it in memory.
struct alignas(LINE) Part {
  float peak, total;
};

// Consecutive queries of one row, `count` for each of some KV heads. A head's query i is the row's token i / group, and
// head i % group of the group. Where queries are few a block has several heads, which lie side by side in a page: a
// core that read only one would also fetch the start of its neighbour, in vain.
struct Block {
  Size row, first_head, heads, first, count, first_segment, segments;
  Size end;  // of the keys that any of them sees

  Size queries() const { return heads * count; }
  bool operator==(const Block&) const = default;
};

// One segment and head of a block, each counted from its first, and where the parts of that whole segment go.
struct Task {
  Block block;
  Size segment, head;
  float* parts;
};

template <class Element>
struct Attention {
  using Bits = typename Element::Bits;

  const Tensor &q, &gate, &out, &lse;
  const Cache& cache;
  const Layout& layout;
  const float scale;
  const Mask mask;
  const Size group = q.heads / cache.heads, size = q.size, padded = round_up(size, PANEL);
  const Size part_stride = padded + sizeof(Part) / sizeof(float);

  struct Scratch {
    float queries[QUERIES][MAX_HEAD + 16];  // the odd strides spread rows over the sets of the cache
    float scores[QUERIES][SEGMENT + 16];
    float parts[2][QUERIES * (MAX_HEAD + 16)];
    Range keys[QUERIES];  // those that each query sees
  };

  static Part& part_at(float* part) { return *reinterpret_cast<Part*>(part); }
  static float* sums_at(float* part) { return part + sizeof(Part) / sizeof(float); }

  const std::int32_t* pages_of(Size row) const {
    return layout.sequences.pages + layout.row_slot[row] * layout.sequences.pages_per_slot;
  }

  // As places in this rank's share of the keys, where there may be none.
  Range keys_seen(Size row, Size query) const {
    const Size own = layout.row_position[row] + query / group;
    const Size end = mask.causal ? own + 1 : layout.row_position[row] + layout.row_length[row];
    const Range seen =
        mask.window ? Range{max(own + 1 - mask.window, Size(0)), min(end, own + mask.window)} : Range{0, end};
    return {held_before(layout.sequences, seen.begin), held_before(layout.sequences, seen.end)};
  }

  bool pages_exist() const {
    bool exist = true;
    for (Size row = 0; row < *layout.live_rows; ++row) {
      const std::int32_t* pages = pages_of(row);
      const Size keys = held_before(layout.sequences, layout.row_position[row] + layout.row_length[row]);
      for (Size i = ceil_div(keys, PAGE); i--;) {
        exist &= pages[i] >= 0 && pages[i] < cache.pages;
      }
    }
    return exist;
  }

  // A row's last and longest blocks come first, so that threads end together.
  void for_blocks(auto visit) const {
    for (Size row = 0; row < *layout.live_rows; ++row) {
      const Size queries = layout.row_length[row] * group;
      for (Size first = (queries - 1) / QUERIES * QUERIES; first >= 0; first -= QUERIES) {
        const Size count = min(QUERIES, queries - first), skipped = keys_seen(row, first).begin / SEGMENT;
        const Size end = keys_seen(row, first + count - 1).end, segments = ceil_div(end, SEGMENT) - skipped;
        for (Size head = 0, most = count > FEW_QUERIES ? 1 : QUERIES / count; head < cache.heads; head += most)
          visit(Block{row, head, min(most, cache.heads - head), first, count, skipped, segments, end});
      }
    }
  }

  float* query_in(const Tensor& tensor, const Block& block, Size i) const {
    const Size query = block.first + i % block.count, head = block.first_head + i / block.count;
    return at(tensor, layout.query_start_loc[block.row] + query / group, head * group + query % group);
  }

  Range keys_seen(const Block& block, Size i) const { return keys_seen(block.row, block.first + i % block.count); }

  void load_queries(const Block& block, Scratch& scratch) const {
    for (Size i = 0; i < block.queries(); ++i) {
      const float* query = query_in(q, block, i);
      for (Size d = 0; d < size; d += LANES) store(scratch.queries[i] + d, load(query + d) * scale);
      scratch.keys[i] = i < block.count ? keys_seen(block, i) : scratch.keys[i - block.count];
    }
  }

  // Turns those of `width` scores from `unseen` up to `seen` into weights, and the rest, which may be NaN, into zeros.
  static INLINE Part soften(float* scores, Size unseen, Size seen, Size width, auto prefetch) {
    for (Size i = 0; i < min(unseen, width); ++i) scores[i] = -INF;
    for (Size i = max(seen, 0) / LANES * LANES; i < width; i += LANES) {
      store(scores + i, lane_numbers() < std::int32_t(seen - i) ? load(scores + i) : splat(-INF));
    }
    F peaks = splat(-__FLT_MAX__), totals{};
    for (Size i = 0; i < width; i += STRIP) {
      const auto larger = [&](Size j) INLINED { return max(load(scores + j), load(scores + j + LANES)); };
      peaks = max(max(larger(i), larger(i + PANEL)), peaks);
    }
    const float peak = max_of(peaks);
    for (Size i = 0; i < width; i += STRIP) {
      prefetch();
      F weights[4];
      UNROLL for (int v = 0; v < 4; ++v) weights[v] = load(scores + i + v * LANES) - peak;
      raise(weights);
      UNROLL for (int v = 0; v < 4; ++v) store(scores + i + v * LANES, weights[v]);
      totals += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    }
    return {peak, sum_of(totals)};
  }

  static Size start_of(const Task& task) { return (task.block.first_segment + task.segment) * SEGMENT; }

  // A stream for each page of a task's keys or values. The row's last page stands in for those that it lacks.
  Prefetcher pages_in(const Task& task, auto half_of) const {
    const Block& block = task.block;
    const Size last = (block.end - 1) / PAGE;
    Prefetcher prefetcher{{}, PAGE * size * Size(sizeof(Bits))};
    for (Size s = 0; s < STREAMS; ++s)
      prefetcher.streams[s] =
          half_of(cache, pages_of(block.row)[min(start_of(task) / PAGE + s, last)], block.first_head + task.head, size);
    return prefetcher;
  }

  // Writes each query's part. Scoring prefetches the values and summing the next task's keys, and both leave an eighth
  // of that to the softmax, so that memory is never idle.
  void attend_segment(const Task& task, const Task& next, Scratch& scratch) const {
    const Size count = task.block.count, start = start_of(task), keys = min(SEGMENT, task.block.end - start);
    const Size pages = ceil_div(keys, PAGE), width = round_up(keys, STRIP);
    float* parts = task.parts + task.head * count * part_stride;
    constexpr Size PACE = 7 * PANEL * sizeof(Bits) / STREAMS;
    Prefetcher values = pages_in(task, values_of<Element>), next_keys = pages_in(next, keys_of<Element>);
    const Bits *key_pages[STREAMS], *value_pages[STREAMS];
    for (Size s = 0; s < pages; ++s) {
      key_pages[s] =
          keys_of<Element>(cache, pages_of(task.block.row)[start / PAGE + s], task.block.first_head + task.head, size);
      value_pages[s] = static_cast<const Bits*>(values.streams[s]);
    }
    for (Size key = 0; key < keys; key += STRIP) {
      const auto panel = [&](Size from) { return key_pages[from / PAGE] + from % PAGE * size; };
      const Bits* first = panel(key);
      const bool two = key + PANEL < keys;
      const Slices<Element> b{&first, 1, size, size, 0, panel(key + two * PANEL) - first, two};
      multiply_cached<MAX_HEAD + 16>(scratch.queries[task.head * count], count, b,
                                     {scratch.scores[0] + key, SEGMENT + 16}, values, PACE);
    }
    const Size pace = STRIP * size * sizeof(Bits) / STREAMS / 8 / count;
    for (Size i = 0; i < count; ++i) {
      part_at(parts + i * part_stride) =
          soften(scratch.scores[i], scratch.keys[i].begin - start, scratch.keys[i].end - start, width,
                 [&]() INLINED { values.advance(pace), next_keys.advance(pace); });
    }
    for (Size d = 0; d < padded; d += STRIP) {
      const Slices<Element> b{value_pages,       pages, PAGE, keys - (pages - 1) * PAGE, d * PAGE, (d + PANEL) * PAGE,
                              d + PANEL < padded};
      multiply_cached<SEGMENT + 16>(scratch.scores[0], count, b, {sums_at(parts) + d, part_stride}, next_keys, PACE);
    }
  }

  // Does the tasks that `deal` passes to its argument, each once the next is known, and calls `after` with each.
  void attend_all(Scratch& scratch, auto deal, auto after) const {
    Task waiting{};
    Block loaded{};  // whose queries are in `scratch`
    const auto pass = [&](const Task& next) {
      if (waiting.parts) {
        if (waiting.block != loaded) load_queries(loaded = waiting.block, scratch);
        attend_segment(waiting, next, scratch);
        after(waiting);
      } else {
        pages_in(next, keys_of<Element>).advance(PAGE * size * sizeof(Bits));
      }
      waiting = next;
    };
    deal(pass);
    if (waiting.parts) pass(waiting);
  }

  void fold(float* into, float* from) const {
    Part &a = part_at(into), &b = part_at(from);
    const float peak = a.peak > b.peak ? a.peak : b.peak;
    F factors[] = {splat(a.peak - peak), splat(b.peak - peak)};
    raise(factors);
    const F keep = factors[0], take = factors[1];
    a = {peak, a.total * keep[0] + b.total * take[0]};
    for (Size d = 0; d < size; d += LANES) {
      store(sums_at(into) + d, fma(load(sums_at(into) + d), keep, load(sums_at(from) + d) * take));
    }
  }

  void finish(const Block& block, Size i, float* part) const {
    if (lse.data) {
      const auto [begin, end] = keys_seen(block, i);
      *query_in(lse, block, i) = begin < end ? part_at(part).peak * LN_2 + __builtin_logf(part_at(part).total) : -INF;
      if (begin == end) return;
    }
    const float inverse = cache.value_scale * UNIT<Element> / part_at(part).total,
                *gates = gate.data ? query_in(gate, block, i) : nullptr;
    float* to = query_in(out, block, i);
    for (Size d = 0; d < size; d += LANES) {
      const F result = load(sums_at(part) + d) * inverse;
      store(to + d, gates ? result * sigmoid(load(gates + d)) : result);
    }
  }

  void by_blocks(Worker& worker, Scratch& scratch) const {
    const auto finish_all = [&](const Block& block) {
      for (Size i = 0; i < block.queries(); ++i) finish(block, i, scratch.parts[0] + i * part_stride);
    };
    const auto deal = [&](auto& pass) {
      Size index = 0, mine = worker.claim();
      for_blocks([&](const Block& block) {
        if (index++ != mine) return;
        if (block.segments == 0) finish_all(block);
        for (Size segment = 0; segment < block.segments; ++segment) {
          for (Size head = 0; head < block.heads; ++head) pass({block, segment, head, scratch.parts[segment > 0]});
        }
        mine = worker.claim();
      });
    };
    attend_all(scratch, deal, [&](const Task& task) {
      const Block& block = task.block;
      for (Size i = task.head * block.count; task.segment > 0 && i < (task.head + 1) * block.count; ++i) {
        if (scratch.keys[i].end > start_of(task))
          fold(scratch.parts[0] + i * part_stride, task.parts + i * part_stride);
      }
      if (task.segment + 1 == block.segments && task.head + 1 == block.heads) finish_all(block);
    });
  }

  // Roughly, of a block's tasks for one head before a segment. A task's fixed work counts as a strip of keys.
  static Size cost_before(const Block& block, Size segment) {
    return block.count * (min(segment * SEGMENT, block.end - block.first_segment * SEGMENT) + segment * STRIP);
  }

  // Parts are [block][segment][query]. A thread takes the tasks whose middle lies in its ranges of the cost.
  void by_segments(Worker& worker, Scratch& scratch, Size part_count, Size tasks, Size total_cost) const {
    auto* parts = static_cast<float*>(worker.shared(part_count * part_stride * sizeof(float)));
    const auto deal = [&](auto& pass) {
      for_balanced(worker, tasks, [&](Range mine) {
        Size begin = mine.begin * total_cost / tasks, end = mine.end * total_cost / tasks;  // from each block's start
        float* to = parts;
        for_blocks([&](const Block& block) {
          const auto before = [&](Size segment) { return block.heads * cost_before(block, segment); };
          const Size stride = block.queries() * part_stride, all = before(block.segments);
          for (Size segment = max(begin, 0) / before(1); segment < block.segments && before(segment) < end; ++segment) {
            const Size cost = cost_before(block, segment + 1) - cost_before(block, segment);
            for (Size head = 0, middle = before(segment) + cost / 2; head < block.heads; ++head, middle += cost) {
              if (middle >= begin && middle < end) pass({block, segment, head, to + segment * stride});
            }
          }
          begin -= all, end -= all, to += block.segments * stride;
        });
      });
    };
    attend_all(scratch, deal, [](const Task&) {});
    worker.barrier();
    const Range mine = worker.share(*layout.num_tokens * q.heads);
    Size query = 0;
    for_blocks([&](const Block& block) {
      const Size stride = block.queries() * part_stride;
      for (Size i = 0; i < block.queries(); ++i, ++query) {
        if (query < mine.begin || query >= mine.end) continue;
        float* first = parts + i * part_stride;
        const Size segments = ceil_div(keys_seen(block, i).end, SEGMENT) - block.first_segment;
        for (Size segment = 1; segment < segments; ++segment) fold(first, first + segment * stride);
        finish(block, i, first);
      }
      parts += block.segments * stride;
    });
  }

  void run(Worker& worker) const {
    if (!pages_exist()) return worker.fail("a page is outside the KV cache");
    Size blocks = 0, parts = 0, tasks = 0, cost = 0;
    for_blocks([&](const Block& block) {
      ++blocks;
      parts += block.segments * block.queries();
      tasks += block.segments * block.heads;
      cost += block.heads * cost_before(block, block.segments);
    });
    auto& scratch = *static_cast<Scratch*>(worker.scratch(sizeof(Scratch)));
    const bool split =
        worker.count > 1 && blocks < 8 * worker.count && parts * part_stride * Size(sizeof(float)) <= MAX_PARTS_BYTES;
    split ? by_segments(worker, scratch, parts, tasks, cost) : by_blocks(worker, scratch);
  }
};

}  // namespace

void attend(Worker& worker, const Tensor& q, const Tensor& gate, const Cache& cache, float scale, const Mask& mask,
            const Layout& layout, const Tensor& out, const Tensor& lse) {
  with_element(cache, [&]<class Element>(Element) {
    Attention<Element>{q, gate, out, lse, cache, layout, scale / LN_2 * cache.key_scale * UNIT<Element>, mask}.run(
        worker);
  });
}

}  // namespace longstride::ISA
