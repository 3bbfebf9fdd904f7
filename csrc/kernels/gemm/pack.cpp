// Moves rows into and out of a packed matrix, whose layout is in formats/packing.h. A row of the matrix that Python
// sees is a column of a panel. An embedding table is such a matrix, so it can also serve as the LM head.
#include "kernels/common/kernel.h"
#include "kernels/gemm/packed_weight.h"

namespace longstride::ISA {
namespace {

struct RowLocation {
  std::byte* panel;
  Size column;
};

// The rows of each expert follow those of the one before.
RowLocation locate_row(const Weight& weight, Size row) {
  const Size expert = row / weight.out_features;
  const Size feature = row % weight.out_features;
  Size panel = feature / PANEL_WIDTH;
  Size column = feature % PANEL_WIDTH;
  if (weight.gated) {
    const Size half = weight.out_features / 2;
    const Size vector = feature / half;  // 0 for the gate, 1 for the up projection
    panel = feature % half / LANES;
    column = feature % half % LANES + vector * LANES;
  }
  return {weight.data + (expert * panels_per_matrix(weight) + panel) * bytes_per_panel(weight), column};
}

void dequantize_row(const Weight& weight, Size row, float scale, float* out) {
  const RowLocation location = locate_row(weight, row);
  dispatch_packing(weight.format, [&]<class Packing>(Packing) {
    BlockCursor<Packing> cursor(weight);
    typename Packing::Reader reader(weight);
    for (Size k = 0; k < weight.in_features; k += BLOCK_K) {
      float values[BLOCK_K];
      Packing::read_block(cursor.block_in(location.panel, reader), location.column, values);
      for (Size i = 0; i < BLOCK_K; i += LANES) {
        store_partial(out + k + i, weight.in_features - k - i, load(values + i) * scale);
      }
      cursor.advance();
    }
  });
}

// Packs row `row` of the arguments of `pack`. For a format with sub-scales, `zeros` holds those.
template <class Packing>
void pack_row(const Weight& weight, RowLocation location, Size row, const std::byte* values, const std::byte* scales,
              const std::int8_t* zeros) {
  using Value = typename Packing::Value;
  const Size in_features = weight.in_features;
  const Value* next_values =
      reinterpret_cast<const Value*>(values) + row * in_features * Packing::VALUES_PER_BLOCK / BLOCK_K;
  [[maybe_unused]] Size group = row * (in_features / weight.group_size);

  BlockCursor<Packing> cursor(weight);
  for (Size k = 0; k + BLOCK_K <= in_features; k += BLOCK_K) {
    std::byte* block = location.panel + cursor.values_offset;
    Packing::write_block(block, location.column, next_values);
    next_values += Packing::VALUES_PER_BLOCK;
    if constexpr (requires { requires Packing::NUM_SUB_SCALES > 0; }) {
      const Size count = weight.num_sub_scales;
      Packing::write_sub_scales(block, location.column, zeros + (row * in_features + k) / BLOCK_K * count, count);
    }
    if constexpr (Packing::HEADER_BYTES > 0) {
      if (cursor.blocks_left_in_group == 1) {
        const auto scale = reinterpret_cast<const typename Packing::Scale*>(scales)[group];
        Packing::write_header(location.panel + cursor.header_offset, location.column, scale, zeros ? zeros[group] : 0);
        ++group;
      }
    }
    cursor.advance();
  }

  // Only an unquantized matrix can end in a partial block.
  const Size remainder = in_features % BLOCK_K;
  if (remainder != 0) {
    Value padded[BLOCK_K] = {};
    __builtin_memcpy(padded, next_values, remainder * sizeof(Value));
    Packing::write_block(location.panel + cursor.values_offset, location.column, padded);
  }
}

}  // namespace

void pack(Worker& worker, const Weight& weight, Size start_row, Size num_rows, const std::byte* values,
          const std::byte* scales, const std::int8_t* zeros) {
  dispatch_packing(weight.format, [&]<class Packing>(Packing) {
    parallel_for(worker, num_rows, [&](Size row) {
      pack_row<Packing>(weight, locate_row(weight, start_row + row), row, values, scales, zeros);
    });
  });
}

void unpack(Worker& worker, const Weight& weight, const Tensor& out) {
  const Size num_rows = weight.num_experts * weight.out_features;
  parallel_for(worker, num_rows, [&](Size row) { dequantize_row(weight, row, /*scale=*/1, at(out, row)); });
}

void embed(Worker& worker, const Weight& weight, const std::int32_t* token_ids, bool is_shard, Size vocab_start,
           const RowCount& num_tokens, const Tensor& out) {
  parallel_for(worker, checked_count(worker, num_tokens), [&](Size token) {
    const Size row = token_ids[token] - vocab_start;
    if (row >= 0 && row < weight.out_features) {
      dequantize_row(weight, row, weight.output_scale, at(out, token));
    } else if (is_shard) {
      zero_floats(at(out, token), out.width);
    } else {
      worker.fail("a token id is outside the embedding table");
    }
  });
}

}  // namespace longstride::ISA
