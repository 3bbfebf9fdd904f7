// Engram (Cheng et al., "Conditional Memory via Scalable Lookup", 2026), in three kernels. Each token's last few
// n-grams are hashed to rows of a large table, those rows are looked up, and what is made of them is gated into the
// residual.
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/common/dtypes.h"
#include "kernels/common/kernel.h"

namespace longstride::ISA {
namespace {

// The table may be a mapped file. A page fault there waits for the disk, and reads far around its page. This asks for
// the page alone, and returns at once.
void request_pages(const void* data, Size num_bytes) {
  const auto address = std::uintptr_t(data);
  const std::uintptr_t offset_in_page = address % getpagesize();
  madvise(reinterpret_cast<void*>(address - offset_in_page), offset_in_page + num_bytes, MADV_WILLNEED);
}

// Widens a row of floats, and applies its scales if the table has any.
template <class Dtype>
struct FloatRows {
  using Storage = typename Dtype::Storage;

  const HostTable& table;

  Size row_bytes() const { return table.width * sizeof(Storage); }

  void decode(const std::uint8_t* stored, const std::uint8_t* scales, float* out) const {
    fill_row(out, table.width, [&](Size column, Size remaining) {
      const Storage* from = reinterpret_cast<const Storage*>(stored) + column;
      Storage padded[LANES] = {};
      if (remaining < LANES) {
        __builtin_memcpy(padded, from, remaining * sizeof(Storage));
        from = padded;
      }
      const VecF widened = Dtype::widen(from) * WIDEN_SCALE<Dtype>;
      if (!scales) return widened;
      const std::int32_t exponent = scales[column / GROUP_SIZE];
      return widened * VecF(splat(exponent << 23));
    });
  }
};

// Decodes a row of GGUF's blocks, which `BlockEncoding` in kernels/ops/hyper_connections.py describes.
struct BlockRows {
  static constexpr Size HALF_BLOCK = GROUP_SIZE / 2;

  const HostTable& table;

  Size header_bytes() const { return table.has_minimum ? 4 : 2; }
  Size block_bytes() const { return header_bytes() + GROUP_SIZE * table.code_bits / 8; }
  Size row_bytes() const { return table.width / GROUP_SIZE * block_bytes(); }

  Size code(const std::uint8_t* block, Size index) const {
    const std::uint8_t* codes = block + header_bytes();
    if (table.code_bits == 8) return codes[index];

    const std::uint8_t* nibbles = block + block_bytes() - HALF_BLOCK;
    const Size low_bits = nibbles[index % HALF_BLOCK] >> (index / HALF_BLOCK * 4) & 15;
    const Size high_bit = table.code_bits == 5 ? codes[index / 8] >> (index % 8) & 1 : 0;
    return low_bits + 16 * high_bit;
  }

  void decode(const std::uint8_t* block, const std::uint8_t*, float* out) const {
    for (Size first = 0; first < table.width; first += GROUP_SIZE, block += block_bytes()) {
      Float16::Storage halves[LANES] = {};
      __builtin_memcpy(halves, block, header_bytes());
      const VecF header = Float16::widen(halves);
      for (Size i = 0; i < GROUP_SIZE; ++i) out[first + i] = table.levels[code(block, i)] * header[0] + header[1];
    }
  }
};

// Does some of the lookups. It asks for all their pages before it reads any.
void look_up_rows(Worker& worker, const auto& rows, const std::int32_t* indices, Range lookups, const Tensor& out) {
  const HostTable& table = rows.table;
  const Size num_groups = table.width / GROUP_SIZE;
  const auto values_of = [&](Size row) {
    const auto* shard = reinterpret_cast<const std::uint8_t*>(table.shards[row / table.rows_per_shard]);
    return shard + row % table.rows_per_shard * rows.row_bytes();
  };
  const auto scales_of = [&](Size row) { return table.scales ? table.scales + row * num_groups : nullptr; };

  for (Size i = lookups.begin; i < lookups.end; ++i) {
    const Size row = indices[i];
    if (row < 0 || row >= table.num_rows) return worker.fail("an index is outside its table");
    request_pages(values_of(row), rows.row_bytes());
    if (table.scales) request_pages(scales_of(row), num_groups);
  }

  for (Size i = lookups.begin; i < lookups.end; ++i) {
    rows.decode(values_of(indices[i]), scales_of(indices[i]), at(out, i / out.num_heads, i % out.num_heads));
  }
}

}  // namespace

// A token gets a column for each hash head of each n-gram size, from 2 on.
void hash_ngrams(Worker& worker, const NgramHash& ngram_hash, const Layout& layout, const IndexMatrix& out) {
  const Size num_heads = out.width / (ngram_hash.max_ngram_size - 1);
  parallel_for(worker, *layout.num_tokens, [&](Size token) {
    const std::int32_t* tokens = slot_tokens(layout.sequences, slot_of_token(layout, token));
    std::uint64_t hash = 0;
    bool has_stopped = false;
    for (Size lag = 0; lag < ngram_hash.max_ngram_size; ++lag) {
      const Size position = layout.positions[token] - lag;
      const Size token_id = position < 0 ? 0 : tokens[position];
      if (token_id < 0 || token_id >= ngram_hash.vocab_size)
        return worker.fail("a token id is outside the n-grams' token map");

      const std::uint64_t mapped_id = position < 0 || has_stopped ? ngram_hash.pad_id : ngram_hash.token_map[token_id];
      hash ^= mapped_id * ngram_hash.multipliers[lag];
      if (lag == 0) continue;
      has_stopped = ngram_hash.stops_at_pad && Size(mapped_id) == ngram_hash.pad_id;
      for (Size column = (lag - 1) * num_heads; column < lag * num_heads; ++column) {
        at(out, token)[column] = ngram_hash.offsets[column] + hash % ngram_hash.primes[column];
      }
    }
  });
}

// `out` is [tokens, columns, width].
void host_embedding(Worker& worker, const HostTable& table, const std::int32_t* indices, const RowCount& num_tokens,
                    const Tensor& out) {
  const Range lookups = worker.static_range(checked_count(worker, num_tokens) * out.num_heads);
  if (table.levels) return look_up_rows(worker, BlockRows{table}, indices, lookups, out);

  const auto look_up = [&]<class Dtype>(Dtype) {
    look_up_rows(worker, FloatRows<Dtype>{table}, indices, lookups, out);
  };
  if (table.format == Format::FP8) return look_up(Float8{});
  dispatch_dtype(table.format, look_up);
}

// `kv` holds a token's key for each stream, and then its one value.
void engram_gate(Worker& worker, const Tensor& streams, const Tensor& kv, const float* weight, float eps,
                 bool add_streams, const RowCount& num_tokens, const Tensor& out) {
  const Size num_streams = streams.num_heads;
  const Size width = streams.width;
  parallel_for(worker, checked_count(worker, num_tokens) * num_streams, [&](Size task) {
    const Size token = task / num_streams;
    const Size stream = task % num_streams;
    const float* x = at(streams, token, stream);
    const float* key = at(kv, token, stream);
    const float* value = at(kv, token, num_streams);

    VecF sums{};
    for (Size c = 0; c < width; c += LANES)
      sums = fma(load(x + c) * load(key + c), load(weight + stream * width + c), sums);
    const float score =
        reduce_sum(sums) * inverse_rms(x, width, eps) * inverse_rms(key, width, eps) / __builtin_sqrtf(width);

    const VecF root = sqrt(max(splat(1e-6f), abs(splat(score))));
    const VecF gate = sigmoid(score < 0 ? -root : root);
    fill_row(at(out, token, stream), width,
             [&](Size c, Size) { return fma(load(value + c), gate, add_streams ? load(x + c) : VecF{}); });
  });
}

}  // namespace longstride::ISA
