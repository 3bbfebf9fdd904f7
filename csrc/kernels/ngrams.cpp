// The rows of an n-gram table that each token takes.
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/elements.h"
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

// A fault on a mapped file waits for the disk, and reads far around its page. This asks for the page alone, and
// returns.
void ask_for(const void* data, Size bytes) {
  const std::uintptr_t address = std::uintptr_t(data), before = address % getpagesize();
  madvise(reinterpret_cast<void*>(address - before), before + bytes, MADV_WILLNEED);
}

template <class Element>
void read_rows(Worker& worker, const HostTable& table, const std::int32_t* rows, Range mine, const Tensor& out) {
  using Bits = typename Element::Bits;
  const Size width = table.width, groups = width / GROUP;
  const auto* values = reinterpret_cast<const Bits*>(table.values);
  for (Size i = mine.begin; i < mine.end; ++i) {
    if (rows[i] < 0 || rows[i] >= table.rows) return worker.fail("an index is outside its table");
    ask_for(values + rows[i] * width, width * sizeof(Bits));
    if (table.scales) ask_for(table.scales + rows[i] * groups, groups);
  }
  for (Size i = mine.begin; i < mine.end; ++i) {
    fill_row(at(out, i / out.heads, i % out.heads), width, [&](Size c, Size left) {
      const Bits* from = values + rows[i] * width + c;
      Bits last[LANES] = {};
      if (left < LANES) __builtin_memcpy(last, from, left * sizeof(Bits)), from = last;
      const F found = Element::widen(from) * UNIT<Element>;
      return table.scales ? found * F(splat(table.scales[rows[i] * groups + c / GROUP] << 23)) : found;
    });
  }
}

}  // namespace

void hash_ngrams(Worker& worker, const NgramHash& hash, const Layout& layout, const Indices& out) {
  const Size heads = out.size / (hash.longest - 1);
  for_share(worker, *layout.num_tokens, [&](Size token) {
    const std::int32_t* ids = layout.sequences.tokens + slot_of(layout, token) * layout.sequences.context;
    std::uint64_t mixed = 0;
    for (Size back = 0, position = layout.positions[token]; back < hash.longest; ++back, --position) {
      const Size id = position < 0 ? 0 : ids[position];
      if (id < 0 || id >= hash.vocabulary) return worker.fail("a token id is outside the n-grams' codes");
      mixed ^= std::uint64_t(position < 0 ? hash.padding : hash.codes[id]) * hash.multipliers[back];
      for (Size c = max(back - 1, 0) * heads; c < back * heads; ++c)
        at(out, token)[c] = hash.offsets[c] + mixed % hash.primes[c];
    }
  });
}

void look_up_rows(Worker& worker, const HostTable& table, const std::int32_t* rows, const Live& live,
                  const Tensor& out) {
  const Range mine = worker.share(rows_of(worker, live) * out.heads);
  const auto read = [&]<class Element>(Element) { read_rows<Element>(worker, table, rows, mine, out); };
  table.scales ? read(Float8{}) : with_element(table.format, read);
}

}  // namespace longstride::ISA
