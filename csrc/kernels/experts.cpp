// A mixture-of-experts layer, from the router's scores on.
//
// The up products are one flat list of tasks, each a slice of the panels for a batch of one expert's tokens. In the
// down products a task is a slice of the result's columns, to which it adds every batch in the order of the experts. So
// all those tasks cost the same whatever the routing, and a token's sum has a fixed order without being held in parts.
// For a few tokens that a device sends, the tasks are those of slices.h instead.
#include <initializer_list>

#include "kernels/slices.h"

namespace longstride::ISA {
namespace {

constexpr Size TASKS_PER_THREAD = 16;  // where tasks are claimed

INLINE Size encoded_bytes(const Weight& weight) { return weight.data ? blocks_of(weight) * input_bytes(weight) : 0; }

struct Mixer {
  Worker& worker;
  const Tensor &x, &out;
  const Norm& norm;
  const Mixture& mixture;
  const Size tokens;
  const Guessed* const guessed;  // if not null, each thread multiplies its `Slice`s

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
  Slice* slices = nullptr;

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
    slices = own.take<Slice>(guessed ? 2 * tokens * each : 0);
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
    const Size parts = worker.count * max(1, min(tasks, total / (STREAMS * worker.count)));
    for_claimed(worker, parts, [&](Size part) { visit(part_of(total, part, parts)); });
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

  Product begin_up(const Batch& batch, Range panels) const {
    const Weight up = up_of(batch);
    prefetch_panels(up, panels);
    gather(batch, up);
    return {up, gathered, batch.rows, hidden_of(batch), false};
  }

  void encode_hidden() const {
    for (const Kind& kind : kinds) {  // other threads wrote them, and `encode_row` would wait for each line in turn
      for (Size i = 0; alone && i < kind.picks * kind.hidden.token_stride; i += LINE / sizeof(float))
        __builtin_prefetch(kind.hidden.data + i);
    }
    const Batch* batch = batches.begin();
    for_all_to_read(worker, alone, tokens * each, [&](Size pick) {
      while (pick >= batch->first + batch->rows) ++batch;
      const Size row = pick - batch->first;
      encode_row(down_of(*batch), at(hidden_of(*batch), row), {}, down_inputs_of(*batch), row, batch->rows);
    });
  }

  Product begin_down(const Batch& batch, Range panels) const {
    if (&batch + 1 != batches.end()) prefetch_panels(down_of((&batch)[1]), panels);
    return {down_of(batch), down_inputs_of(batch), batch.rows, out, true, picks + batch.first};
  }

  void multiply_dealt() const {
    Size cost = 0, total = 0;
    for (const Batch& batch : batches) cost += cost_of(batch), total += panels_of(kind_of(batch).up);
    deal(total, TASKS_PER_THREAD, [&](Range range) {
      Size begin = range.begin * cost / total, end = range.end * cost / total;  // from the start of each batch
      for (const Batch* batch = batches.begin(); end > 0; ++batch) {
        const Size own = cost_of(*batch), count = panels_of(kind_of(*batch).up);
        const Range panels{max(begin, 0) * count / own, min(end, own) * count / own};
        if (panels.begin < panels.end) multiply(begin_up(*batch, panels), panels);
        begin -= own, end -= own;
      }
    });
    worker.barrier();
    encode_hidden();
    deal(panels_of(mixture.down), TASKS_PER_THREAD / 4, [&](Range panels) {
      for (const Batch& batch : batches) multiply(begin_down(batch, panels), panels);
    });
  }

  void multiply_slices() const {
    Slice *ups = slices, *downs = ups + batches.count, *end = downs + batches.count;
    for (Size i = 0; i < batches.count; ++i) {
      const Batch& batch = batches.data[i];
      ups[i] = guessed->resumed(up_slice(worker, up_of(batch), batch.expert));
      downs[i] = guessed->resumed(down_slice(worker, down_of(batch)));
    }
    for (const bool fetched_only : {true, false}) {
      for (Size i = 0; i < batches.count; ++i) {
        if (ups[i].empty() || (fetched_only && !ups[i].fetched())) continue;
        ups[i].multiply(begin_up(batches.data[i], ups[i].panels), ups, end);
      }
    }
    const Ticket ticket = worker.arrive();
    for (Slice* down = downs; down != end && down->fetch([&] { return worker.may_leave(ticket); });) ++down;
    worker.leave(ticket);
    encode_hidden();
    for (Size i = 0; i < batches.count; ++i) {
      if (!downs[i].empty()) downs[i].multiply(begin_down(batches.data[i], downs[i].panels), downs, end);
    }
  }

  void run(const Tensor& scores, const std::int32_t* ids) {
    Carver own, team;
    carve(own, team);
    own = {worker.scratch(own.used)}, team = {worker.shared(team.used)};
    carve(own, team);
    route(scores, ids);
    guessed ? multiply_slices() : multiply_dealt();
  }
};

// The first thread alone looks at the flag, and holds a barrier meanwhile, so that all agree on whether it was in time.
bool await_rows(Worker& worker, std::uint32_t* flag, auto pass_time) {
  if (worker.index == 0) {
    const auto sent = [&] { return __atomic_load_n(flag, __ATOMIC_ACQUIRE) != 0; };
    pass_time(sent);
    if (worker.watch(flag)) __atomic_store_n(flag, TAKEN, __ATOMIC_RELAXED);
    worker.barrier();
  } else {
    const Ticket ticket = worker.arrive();
    pass_time([&] { return worker.may_leave(ticket); });
    worker.leave(ticket);
  }
  return __atomic_load_n(flag, __ATOMIC_RELAXED) == TAKEN;
}

}  // namespace

void fused_moe(Worker& worker, const Tensor& x, const Norm& norm, const Tensor& scores, const std::int32_t* ids,
               const Mixture& mixture, const Live& live, std::uint32_t* flag, const Tensor& guesses, bool add,
               const Tensor& out) {
  Guessed guessed;
  if (flag && !await_rows(worker, flag, [&](auto stop) { guessed.fetch(worker, guesses, ids, mixture, live, stop); }))
    return;
  if (!add) {
    for_share(worker, live.capacity, out.size, PANEL, [&](Size row, Range columns) {
      __builtin_memset(at(out, row) + columns.begin, 0, (columns.end - columns.begin) * sizeof(float));
    });
  }
  const Size tokens = rows_of(worker, live);
  const bool sliced = flag && tokens <= GUESSED_ROWS;
  if (tokens) Mixer{worker, x, out, norm, mixture, tokens, sliced ? &guessed : nullptr}.run(scores, ids);
}

}  // namespace longstride::ISA
