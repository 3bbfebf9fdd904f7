// A mixture-of-experts layer, from the router's scores on.
//
// The up products are one flat list of tasks, each a slice of the panels for a batch of one expert's tokens. In the
// down products a task is a slice of the result's columns, to which it adds every batch in the order of the experts. So
// all those tasks cost the same whatever the routing, and a token's sum has a fixed order without being held in parts.
#include "kernels/routing.h"

namespace longstride::ISA {
namespace {

constexpr Size TASKS_PER_THREAD = 8;  // where tasks are claimed

// Cuts arrays from a buffer. Without one, it only adds up their sizes.
struct Carver {
  void* buffer = nullptr;
  Size used = 0;

  template <class T>
  T* take(Size count) {
    const Size start = used;
    used += round_up(count * sizeof(T), LINE);
    return buffer ? reinterpret_cast<T*>(static_cast<std::byte*>(buffer) + start) : nullptr;
  }
};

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

  const Size shared = mixture.shared_up.data != nullptr, each = mixture.top + shared,
             experts = mixture.up.experts + shared;
  const bool alone = tokens <= FEW_ROWS, streaming = tokens <= STREAMED_ROWS;

  // What the routed experts have for themselves, and the shared expert for itself.
  struct Kind {
    const Weight &up, &down;
    Size first, picks;
    Size up_bytes = encoded_bytes(up), down_bytes = encoded_bytes(down);  // of a row
    std::byte *up_inputs = nullptr, *down_inputs = nullptr;               // [token][block]; [batch][block][row]
    Tensor hidden{nullptr, 1, down.inputs, round_up(down.inputs, PANEL) + PANEL,
                  0};  // the odd stride spreads rows over the cache
  } kinds[2] = {{mixture.up, mixture.down, 0, tokens * mixture.top},
                {mixture.shared_up, mixture.shared_down, tokens * mixture.top, tokens * shared}};

  Choice* choices = nullptr;
  std::byte* gathered = nullptr;
  Size *places = nullptr, batch_count = 0;
  Pick* picks = nullptr;
  Batch* batches = nullptr;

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
    batches = own.take<Batch>(tokens * each);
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

  // While memory sets the pace, tasks are few and alike, and dealing them in turn spares a contended counter.
  void for_tasks(Size total, auto visit) const {
    for (Size i = streaming ? worker.index : worker.claim(); i < total;
         i = streaming ? i + worker.count : worker.claim())
      visit(i);
  }

  void route(const Tensor& scores) {
    for_all_to_read(worker, alone, tokens, [&](Size token) {
      choose_experts(at(scores, token), mixture, choices + token * each);
      for (const Kind& kind : kinds) {
        if (kind.picks && !kind.up.order)
          encode_row(kind.up, at(x, token), norm, kind.up_inputs + token * kind.up_bytes, 0, 1);
      }
    });
    batch_count = group_by_expert(choices, tokens, each, experts, places, picks, batches);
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

  void multiply_up() const {
    const Size wanted = streaming ? worker.count : ceil_div(TASKS_PER_THREAD * worker.count, batch_count);
    const Size slices = min(wanted, ceil_div(panels_of(mixture.up), STREAMS));
    for_tasks(batch_count * slices, [&](Size task) {
      const Batch& batch = batches[task / slices];
      const Weight up = up_of(batch);
      const Range panels = slice_of(panels_of(up), task % slices, slices);
      prefetch_panels(up, panels);
      gather(batch, up);
      multiply({up, gathered, batch.rows, hidden_of(batch), false}, panels);
    });
    worker.barrier();
  }

  void multiply_down() const {
    const Batch* batch = batches;
    for_all_to_read(worker, alone, tokens * each, [&](Size pick) {
      while (pick >= batch->first + batch->rows) ++batch;
      const Size row = pick - batch->first;
      encode_row(down_of(*batch), at(hidden_of(*batch), row), {}, down_inputs_of(*batch), row, batch->rows);
    });
    const Size total = panels_of(mixture.down), most = streaming ? 1 : TASKS_PER_THREAD / 2;
    const Size slices = worker.count * max(1, min(most, total / (STREAMS * worker.count)));
    for_tasks(slices, [&](Size slice) {
      const Range panels = slice_of(total, slice, slices);
      for (const Batch *b = batches, *end = b + batch_count; b != end; ++b) {
        if (b + 1 != end) prefetch_panels(down_of(b[1]), panels);
        multiply({down_of(*b), down_inputs_of(*b), b->rows, out, true, picks + b->first}, panels);
      }
    });
  }

  void run(const Tensor& scores) {
    Carver own, team;
    carve(own, team);
    own = {worker.scratch(own.used)}, team = {worker.shared(team.used)};
    carve(own, team);
    route(scores);
    multiply_up();
    multiply_down();
  }
};

}  // namespace

void mix_experts(Worker& worker, const Tensor& x, const Norm& norm, const Tensor& scores, const Mixture& mixture,
                 const Live& live, bool add, const Tensor& out) {
  if (!add)
    for_share(worker, live.capacity, [&](Size row) { __builtin_memset(at(out, row), 0, out.size * sizeof(float)); });
  if (const Size tokens = rows_of(worker, live)) Mixer{worker, x, out, norm, mixture, tokens}.run(scores);
}

}  // namespace longstride::ISA
