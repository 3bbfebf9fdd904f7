// A mixture-of-experts layer, from the router's scores on.
//
// The up products are one flat list of tasks, each a slice of the panels for a batch of one expert's tokens. In the
// down products a task is a slice of the result's columns, to which it adds every batch in the order of the experts. So
// all those tasks cost the same whatever the routing, and a token's sum has a fixed order without being held in parts.
#include "kernels/routing.h"

namespace longstride::ISA {
namespace {

constexpr Size TASKS_PER_THREAD = 16;  // where tasks are claimed
constexpr Size GUESSED_ROWS = 4;       // the experts of more would not fit in the caches

INLINE Size encoded_bytes(const Weight& weight) { return weight.data ? blocks_of(weight) * input_bytes(weight) : 0; }
INLINE Range slice_of(Size total, Size slice, Size slices) {
  return {total * slice / slices, total * (slice + 1) / slices};
}

struct Mixer {
  Worker& worker;
  const Tensor &x, &out;
  const Norm& norm;
  const Mixture& mixture;
  const Size tokens;
  const bool awaited;

  const Size shared = mixture.shared_up.data != nullptr;
  const Size each = mixture.top + shared, experts = mixture.up.experts + shared;
  const bool alone = tokens <= FEW_ROWS, streaming = tokens <= STREAMED_ROWS;

  // What the routed experts have for themselves, and the shared expert for itself.
  struct Kind {
    const Weight &up, &down;
    Size first, picks;
    Size expert_kib = up.data ? ceil_div(weight_bytes(expert_of(up, 0)), 1024) : 0;
    Size up_bytes = encoded_bytes(up), down_bytes = encoded_bytes(down);  // of a row
    std::byte *up_inputs = nullptr, *down_inputs = nullptr;               // [token][block]; [batch][block][row]
    // The odd stride spreads rows over the sets of the cache.
    Tensor hidden{nullptr, 1, down.inputs, round_up(down.inputs, PANEL) + PANEL, 0};
  } kinds[2] = {{mixture.up, mixture.down, 0, tokens * mixture.top},
                {mixture.shared_up, mixture.shared_down, tokens * mixture.top, tokens * shared}};

  Choice* choices = nullptr;
  std::byte* gathered = nullptr;
  Size* places = nullptr;
  Pick* picks = nullptr;
  Batches batches{};

  void carve(Carver& own, Carver& team) {
    Carver& for_all = alone ? own : team;
    choices = for_all.take<Choice>(tokens * each);
    for (Kind& kind : kinds) {
      kind.hidden.data = team.take<float>(kind.picks * kind.hidden.token_stride);
      kind.up_inputs = for_all.take<std::byte>(tokens * kind.up_bytes);
      kind.down_inputs = for_all.take<std::byte>(kind.picks * kind.down_bytes);
    }
    gathered = own.take<std::byte>(BATCH * max(kinds[0].up_bytes, kinds[1].up_bytes));
    places = own.take<Size>(experts);
    picks = own.take<Pick>(tokens * each);
    batches.data = own.take<Batch>(tokens * each);
  }

  const Kind& kind_of(const Batch& batch) const { return kinds[batch.expert == mixture.up.experts]; }
  Weight up_of(const Batch& batch) const { return expert_of(kind_of(batch).up, batch.expert % mixture.up.experts); }
  Weight down_of(const Batch& batch) const { return expert_of(kind_of(batch).down, batch.expert % mixture.up.experts); }
  Tensor hidden_of(const Batch& batch) const {
    return from_token(kind_of(batch).hidden, batch.first - kind_of(batch).first);
  }
  std::byte* down_inputs_of(const Batch& batch) const {
    const Kind& kind = kind_of(batch);
    return kind.down_inputs + (batch.first - kind.first) * kind.down_bytes;
  }

  // Calls `visit` with this thread's ranges of [0, total). Unless memory sets the pace, each has about `tasks`.
  void deal(Size total, Size tasks, auto visit) const {
    if (streaming) return for_streamed(worker, total, visit);
    const Size slices = worker.count * max(1, min(tasks, total / (STREAMS * worker.count)));
    for_claimed(worker, slices, [&](Size slice) { visit(slice_of(total, slice, slices)); });
  }

  // Of the up product, roughly: reading a weight takes as long as multiplying it with a few rows.
  // It counts KiB, since bytes would overflow when the cost of a long step is multiplied by its panels.
  Size cost_of(const Batch& batch) const { return (batch.rows + 4) * kind_of(batch).expert_kib; }

  void route(const Tensor& scores, const std::int32_t* ids) {
    for_all_to_read(worker, alone, tokens, [&](Size token) {
      if (!choose_experts(at(scores, token), scores.size, ids ? ids[token] : 0, mixture, choices + token * each))
        worker.fail("a token id is outside the table of experts, or an expert outside the layer");
      for (const Kind& kind : kinds) {
        if (kind.picks && !kind.up.order)
          encode_row(kind.up, at(x, token), norm, kind.up_inputs + token * kind.up_bytes, 0, 1);
      }
    });
    group_by_expert(choices, tokens, each, experts, places, picks, batches);
  }

  void gather(const Batch& batch, const Weight& up) const {
    const Kind& kind = kind_of(batch);
    const Size bytes = input_bytes(up);
    for (Size row = 0; row < batch.rows; ++row) {
      const Size token = picks[batch.first + row].token;
      if (up.order) {
        encode_row(up, at(x, token), norm, gathered, row, batch.rows);
        continue;
      }
      for (Size offset = 0; offset < kind.up_bytes; offset += bytes)
        __builtin_memcpy(gathered + offset * batch.rows + row * bytes, kind.up_inputs + token * kind.up_bytes + offset,
                         bytes);
    }
  }

  // After `await_experts`, the list makes a pass over the batches for each thread, through the slices that it fetched.
  void multiply_up() const {
    const Size passes = awaited && tokens <= GUESSED_ROWS ? worker.count : 1;
    Size cost = 0, total = 0;
    for (const Batch& batch : batches) cost += passes * cost_of(batch), total += panels_of(kind_of(batch).up);
    deal(total, TASKS_PER_THREAD, [&](Range range) {
      Size begin = range.begin * cost / total, end = range.end * cost / total;  // from the start of each slice
      Size pass = begin * passes / cost;
      for (begin -= pass * cost / passes, end -= pass * cost / passes; end > 0; ++pass) {
        for (const Batch* batch = batches.begin(); batch != batches.end() && end > 0; ++batch) {
          const auto [first, last] = slice_of(panels_of(kind_of(*batch).up), (pass + batch->expert) % passes, passes);
          const Size own = cost_of(*batch), count = last - first;
          const Range panels{first + max(begin, 0) * count / own, first + min(end, own) * count / own};
          begin -= own, end -= own;
          if (panels.begin >= panels.end) continue;
          const Weight up = up_of(*batch);
          prefetch_panels(up, panels);
          gather(*batch, up);
          multiply({up, gathered, batch->rows, hidden_of(*batch), false}, panels);
        }
      }
    });
    worker.barrier();
  }

  void encode_hidden() const {
    const Batch* batch = batches.begin();
    for_all_to_read(worker, alone, tokens * each, [&](Size pick) {
      while (pick >= batch->first + batch->rows) ++batch;
      const Size row = pick - batch->first;
      encode_row(down_of(*batch), at(hidden_of(*batch), row), {}, down_inputs_of(*batch), row, batch->rows);
    });
  }

  void multiply_down() const {
    deal(panels_of(mixture.down), TASKS_PER_THREAD / 4, [&](Range panels) {
      for (const Batch& batch : batches) {
        if (&batch + 1 != batches.end()) prefetch_panels(down_of((&batch)[1]), panels);
        multiply({down_of(batch), down_inputs_of(batch), batch.rows, out, true, picks + batch.first}, panels);
      }
    });
  }

  void run(const Tensor& scores, const std::int32_t* ids) {
    Carver own, team;
    carve(own, team);
    own = {worker.scratch(own.used)}, team = {worker.shared(team.used)};
    carve(own, team);
    route(scores, ids);
    multiply_up();
    encode_hidden();
    multiply_down();
  }
};

// Brings a slice of the panels into this thread's caches. False once `flag` is set.
bool fetch_slice(const Worker& worker, const Weight& weight, Size slice, const std::uint32_t* flag) {
  const Range panels = slice_of(panels_of(weight), slice % worker.count, worker.count);
  const Size each = panel_bytes(weight), bytes = (panels.end - panels.begin) * each;
  Prefetcher prefetcher = Prefetcher::over(weight.data + panels.begin * each, bytes);
  for (Size left = bytes; left > 0; left -= STREAMS * LINE) {
    if (__atomic_load_n(flag, __ATOMIC_RELAXED)) return false;
    prefetcher.advance(LINE);
  }
  return true;
}

}  // namespace

// A device may be writing the count and the guesses. Whatever they hold, the choices are experts of this layer.
void await_experts(Worker& worker, const Tensor& guesses, const std::int32_t* ids, const Mixture& mixture,
                   const Live& live, const std::uint32_t* flag) {
  const Size rows = max(0, min(__atomic_load_n(live.count, __ATOMIC_RELAXED), min(live.capacity, GUESSED_ROWS)));
  const Size each = mixture.top + 1;
  auto* choices = static_cast<Choice*>(worker.scratch(rows * each * sizeof(Choice)));
  for (Size row = 0; row < rows; ++row)
    choose_experts(at(guesses, row), guesses.size, ids ? ids[row] : 0, mixture, choices + row * each);
  for (Size i = 0; i < rows * mixture.top; ++i) {  // the surest first
    const Size expert = choices[i % rows * each + i / rows].expert;
    if (!fetch_slice(worker, expert_of(mixture.up, expert), worker.index + expert, flag)) return;
    if (!fetch_slice(worker, expert_of(mixture.down, expert), worker.index, flag)) return;
  }
  worker.watch(flag);
}

void mix_experts(Worker& worker, const Tensor& x, const Norm& norm, const Tensor& scores, const std::int32_t* ids,
                 const Mixture& mixture, const Live& live, bool awaited, bool add, const Tensor& out) {
  if (!add)
    for_share(worker, live.capacity, [&](Size row) { __builtin_memset(at(out, row), 0, out.size * sizeof(float)); });
  if (const Size tokens = rows_of(worker, live)) Mixer{worker, x, out, norm, mixture, tokens, awaited}.run(scores, ids);
}

}  // namespace longstride::ISA
