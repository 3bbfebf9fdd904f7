// Moves rows into and out of a packed matrix.
#include "kernels/formats.h"
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

struct Column {
  std::byte* panel;
  Size index;
};

template <class Packing>
Column column_of(const Weight& weight, Size output) {
  Size panel = output / PANEL, index = output % PANEL;
  if (weight.gated) {
    const Size half = weight.outputs / 2;
    panel = output % half / LANES;
    index = output % half % LANES + output / half * LANES;
  }
  return {weight.data + panel * groups_of(weight) * Packing::BYTES, index};
}

void read_output(const Weight& weight, Size output, float* out) {
  with_format(weight.format, [&]<class Packing>(Packing) {
    const Column column = column_of<Packing>(weight, output);
    for (Size k = 0; k < weight.inputs; k += GROUP) {
      float values[GROUP];
      Packing::read(column.panel + k / GROUP * Packing::BYTES, column.index, values);
      __builtin_memcpy(out + k, values, min(GROUP, weight.inputs - k) * sizeof(float));
    }
  });
}

}  // namespace

Size weight_bytes(const Weight& weight) {
  Size block = 0;
  with_format(weight.format, [&]<class Packing>(Packing) { block = Packing::BYTES; });
  return panels_of(weight) * groups_of(weight) * block;
}

void pack(Worker& worker, const Weight& weight, Size start, Size rows, const std::byte* values,
          const std::uint16_t* scales) {
  with_format(weight.format, [&]<class Packing>(Packing) {
    using Value = typename Packing::Value;
    const Size whole = weight.inputs / GROUP, rest = weight.inputs % GROUP;
    for_share(worker, rows, [&](Size row) {
      const Column column = column_of<Packing>(weight, start + row);
      const Value* from = reinterpret_cast<const Value*>(values) + row * weight.inputs;
      for (Size g = 0; g < whole; ++g) {
        Packing::write(column.panel + g * Packing::BYTES, column.index, from + g * GROUP,
                       scales ? scales[row * whole + g] : 0);
      }
      if (rest) {
        Value padded[GROUP] = {};
        __builtin_memcpy(padded, from + whole * GROUP, rest * sizeof(Value));
        Packing::write(column.panel + whole * Packing::BYTES, column.index, padded, 0);
      }
    });
  });
}

void unpack(Worker& worker, const Weight& weight, const Tensor& out) {
  for_share(worker, weight.outputs, [&](Size output) { read_output(weight, output, at(out, output)); });
}

void embed(Worker& worker, const Weight& table, const std::int32_t* ids, const Live& live, const Tensor& out) {
  for_live(worker, live, [&](Size token) {
    const Size id = ids[token];
    if (id < 0 || id >= table.outputs) return worker.fail("a token id is outside the embedding table");
    read_output(table, id, at(out, token));
  });
}

}  // namespace longstride::ISA
