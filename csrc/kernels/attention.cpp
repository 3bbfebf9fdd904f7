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
constexpr Size QUERIES = 48;                // that share a pass over the keys
constexpr Size MAX_PARTS_BYTES = 64 << 20;  // more parts than this are folded as they are made

// The softmax of one query over some keys. Its weighted sum of values, not yet divided, follows it in memory.
struct alignas(LINE) Part {
  float peak, total;
};

// Consecutive queries of one row and KV head. Query i of a row is its token i / group, and head i % group of the group.
struct Block {
  Size row, head, first, count, first_segment, segments;
};

template <class Element>
struct Attention {
  using Bits = typename Element::Bits;

  const Tensor &q, &gate, &out, &log_sums;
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
        const Size segments = ceil_div(keys_seen(row, first + count - 1).end, SEGMENT) - skipped;
        for (Size head = 0; head < cache.heads; ++head) visit(Block{row, head, first, count, skipped, segments});
      }
    }
  }

  float* query_in(const Tensor& tensor, const Block& block, Size i) const {
    const Size query = block.first + i;
    return at(tensor, layout.row_start[block.row] + query / group, block.head * group + query % group);
  }

  void load_queries(const Block& block, Scratch& scratch) const {
    for (Size i = 0; i < block.count; ++i) {
      const float* query = query_in(q, block, i);
      for (Size d = 0; d < size; d += LANES) store(scratch.queries[i] + d, load(query + d) * scale);
      scratch.keys[i] = keys_seen(block.row, block.first + i);
    }
  }

  // Turns those of `width` scores from `unseen` up to `seen` into weights, and the rest, which may be NaN, into zeros.
  static Part soften(float* scores, Size unseen, Size seen, Size width) {
    for (Size i = 0; i < min(unseen, width); ++i) scores[i] = -INF;
    for (Size i = max(seen, 0) / LANES * LANES; i < width; i += LANES) {
      store(scores + i, lane_numbers() < std::int32_t(seen - i) ? load(scores + i) : splat(-INF));
    }
    F peaks = splat(-__FLT_MAX__), totals{};
    for (Size i = 0; i < width; i += PANEL) peaks = max(max(load(scores + i), load(scores + i + LANES)), peaks);
    const float peak = max_of(peaks);
    for (Size i = 0; i < width; i += LANES) {
      const F weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      totals += weights;
    }
    return {peak, sum_of(totals)};
  }

  // Writes each query's part for one segment. Scoring prefetches the values, and summing the next segment's keys.
  void attend_segment(const Block& block, Size segment, Scratch& scratch, float* parts) const {
    const Size start = (block.first_segment + segment) * SEGMENT, remaining = scratch.keys[block.count - 1].end - start;
    const Size keys = min(SEGMENT, remaining);
    const std::int32_t* pages = pages_of(block.row) + start / PAGE;
    Prefetcher values, next_keys;
    for (Size s = 0, last = (remaining - 1) / PAGE; s < STREAMS; ++s) {
      values.streams[s] = values_of<Element>(cache, pages[min(s, last)], block.head, size);
      next_keys.streams[s] = keys_of<Element>(cache, pages[min(STREAMS + s, last)], block.head, size);
    }
    const auto keys_from = [&](Size key) {
      return key < keys ? keys_of<Element>(cache, pages[key / PAGE], block.head, size) + key % PAGE * size : nullptr;
    };
    for (Size key = 0; key < keys; key += 2 * PANEL) {
      multiply_cached<Element, MAX_HEAD + 16>(scratch.queries[0], block.count, keys_from(key), keys_from(key + PANEL),
                                              size, false, {scratch.scores[0] + key, SEGMENT + 16}, values);
    }
    for (Size i = 0; i < block.count; ++i) {
      part_at(parts + i * part_stride) =
          soften(scratch.scores[i], scratch.keys[i].begin - start, scratch.keys[i].end - start, round_up(keys, PANEL));
    }
    for (Size key = 0; key < keys; key += PAGE) {
      const Bits* b = values_of<Element>(cache, pages[key / PAGE], block.head, size);
      for (Size d = 0; d < padded; d += 2 * PANEL) {
        multiply_cached<Element, SEGMENT + 16>(
            scratch.scores[0] + key, block.count, b + d * PAGE, d + PANEL < padded ? b + (d + PANEL) * PAGE : nullptr,
            min(PAGE, keys - key), key > 0, {sums_at(parts) + d, part_stride}, next_keys);
      }
    }
  }

  void fold(float* into, float* from) const {
    Part &a = part_at(into), &b = part_at(from);
    const float peak = a.peak > b.peak ? a.peak : b.peak;
    const F keep = exp(splat(a.peak - peak)), take = exp(splat(b.peak - peak));
    a = {peak, a.total * keep[0] + b.total * take[0]};
    for (Size d = 0; d < size; d += LANES) {
      store(sums_at(into) + d, fma(load(sums_at(into) + d), keep, load(sums_at(from) + d) * take));
    }
  }

  void finish(const Block& block, Size i, float* part) const {
    if (log_sums.data) {
      const auto [begin, end] = keys_seen(block.row, block.first + i);
      *query_in(log_sums, block, i) = begin < end ? part_at(part).peak + __builtin_logf(part_at(part).total) : -INF;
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
    Size index = 0, mine = worker.claim();
    for_blocks([&](const Block& block) {
      if (index++ != mine) return;
      load_queries(block, scratch);
      for (Size segment = 0; segment < block.segments; ++segment) {
        attend_segment(block, segment, scratch, scratch.parts[segment > 0]);
        for (Size i = 0; segment > 0 && i < block.count; ++i) {
          if (scratch.keys[i].end > (block.first_segment + segment) * SEGMENT)
            fold(scratch.parts[0] + i * part_stride, scratch.parts[1] + i * part_stride);
        }
      }
      for (Size i = 0; i < block.count; ++i) finish(block, i, scratch.parts[0] + i * part_stride);
      mine = worker.claim();
    });
  }

  // Parts are [block][segment][query]. A thread takes the segments whose first part lies in its share.
  void by_segments(Worker& worker, Scratch& scratch, Size part_count) const {
    auto* parts = static_cast<float*>(worker.shared(part_count * part_stride * sizeof(float)));
    Range mine = worker.share(part_count);
    Size part = 0;
    for_blocks([&](const Block& block) {
      bool loaded = false;
      for (Size segment = 0; segment < block.segments; ++segment, part += block.count) {
        if (part < mine.begin || part >= mine.end) continue;
        if (!loaded) load_queries(block, scratch);
        loaded = true;
        attend_segment(block, segment, scratch, parts + part * part_stride);
      }
    });
    worker.barrier();
    mine = worker.share(*layout.live_tokens * q.heads);
    Size query = 0;
    for_blocks([&](const Block& block) {
      for (Size i = 0; i < block.count; ++i, ++query) {
        if (query < mine.begin || query >= mine.end) continue;
        float* first = parts + i * part_stride;
        const Size segments = ceil_div(keys_seen(block.row, block.first + i).end, SEGMENT) - block.first_segment;
        for (Size segment = 1; segment < segments; ++segment) fold(first, first + segment * block.count * part_stride);
        finish(block, i, first);
      }
      parts += block.segments * block.count * part_stride;
    });
  }

  void run(Worker& worker) const {
    if (!pages_exist()) return worker.fail("a page is outside the KV cache");
    Size blocks = 0, parts = 0;
    for_blocks([&](const Block& block) {
      ++blocks;
      parts += block.segments * block.count;
    });
    auto& scratch = *static_cast<Scratch*>(worker.scratch(sizeof(Scratch)));
    const bool split =
        worker.count > 1 && blocks < 8 * worker.count && parts * part_stride * Size(sizeof(float)) <= MAX_PARTS_BYTES;
    split ? by_segments(worker, scratch, parts) : by_blocks(worker, scratch);
  }
};

}  // namespace

void attend(Worker& worker, const Tensor& q, const Tensor& gate, const Cache& cache, float scale, const Mask& mask,
            const Layout& layout, const Tensor& out, const Tensor& log_sums) {
  with_element(cache, [&]<class Element>(Element) {
    Attention<Element>{q, gate, out, log_sums, cache, layout, scale * cache.key_scale * UNIT<Element>, mask}.run(
        worker);
  });
}

}  // namespace longstride::ISA
