// The GEMM's epilogue: LoRA adapters, bias, the activation, the output scale, the routing weight and the residual.
#pragma once

#include "kernels/gemm/panel_group.h"

namespace longstride::ISA {

INLINE float* output_row(const Gemm& args, Size row) {
  return at(args.out, args.routed_tokens ? args.routed_tokens[row].token : row);
}

// A gated panel gives one vector of output from its two.
INLINE Size output_columns_per_panel(const Weight& weight) { return weight.gated ? LANES : PANEL_WIDTH; }

// GELU's tanh approximation, with (1 + tanh(u)) / 2 written as sigmoid(2u).
INLINE VecF gelu_tanh(VecF x) {
  constexpr float TWICE_SQRT_2_OVER_PI = 1.59576912f;
  return x / sigmoid_denominator(TWICE_SQRT_2_OVER_PI * x * fma(0.044715f * x, x, splat(1.f)));
}

INLINE VecF activate(Activation activation, VecF x) {
  constexpr float SWIGLU_OAI_ALPHA = 1.702f;
  if (activation == Activation::IDENTITY) return x;
  if (activation == Activation::SILU) return silu(x);
  if (activation == Activation::GELU_TANH) return gelu_tanh(x);
  if (activation == Activation::RELU2) return x * max(VecF{}, x);
  return x / sigmoid_denominator(SWIGLU_OAI_ALPHA * x);
}

// The gate is held below `limit`, and the up projection within `limit` of 0.
INLINE VecF activate_and_multiply(Activation activation, VecF gate, VecF up, VecF limit) {
  up = max(-limit, min(limit, up));
  if (activation == Activation::SWIGLU_OAI) up += 1.f;
  return activate(activation, min(limit, gate)) * up;
}

// `FastPath` is the usual case, in which there is no bias and every column of the panels exists.
template <bool FastPath>
void write_outputs(const Gemm& args, const PanelGroup& group, const float* sums) {
  const Size width = args.out.width;
  const Size num_rows = args.num_rows;
  const Size num_panels = group.count;
  const float* bias = args.weight.bias;
  const bool gated = args.weight.gated;
  const Activation activation = args.weight.activation;
  const bool accumulate = args.accumulate;
  const Size first_column = group.first * output_columns_per_panel(args.weight);
  const Size column_stride = group.stride * output_columns_per_panel(args.weight);
  const VecF limit = splat(args.weight.swiglu_limit);

  for (Size row = 0; row < num_rows; ++row) {
    float* out = output_row(args, row);
    const float scale = args.weight.output_scale * (args.routed_tokens ? args.routed_tokens[row].weight : 1);
    const auto write = [&](Size column, VecF result) INLINE_LAMBDA {
      const Size remaining = FastPath ? LANES : width - column;
      store_partial(out + column, remaining,
                    accumulate ? result * scale + load_partial(out + column, remaining) : result * scale);
    };

    for (Size p = 0, column = first_column; p < num_panels; ++p, column += column_stride) {
      const float* panel_sums = sums + (p * num_rows + row) * PANEL_WIDTH;
      VecF first = load(panel_sums);
      VecF second = load(panel_sums + LANES);
      if (!FastPath && bias) {
        const Size remaining = width - column;
        first += load_partial(bias + column, remaining);
        second += gated ? load_partial(bias + width + column, remaining)
                        : load_partial(bias + column + LANES, remaining - LANES);
      }
      if (gated) {
        write(column, activate_and_multiply(activation, first, second, limit));
      } else {
        write(column, activate(activation, first));
        write(column + LANES, activate(activation, second));
      }
    }
  }
}

// `sums` is [panel][row][PANEL_WIDTH].
INLINE void epilogue(const Gemm& args, const PanelGroup& group, float* sums) {
  if (args.lora) {
    for (Size p = 0; p < group.count; ++p) {
      ISA_BASE::lora_expand(*args.lora, args.row_block, group[p], sums + p * args.num_rows * PANEL_WIDTH);
    }
  }

  const bool panels_are_full = (group[group.count - 1] + 1) * PANEL_WIDTH <= args.weight.out_features;
  if (panels_are_full && !args.weight.bias) {
    write_outputs</*FastPath=*/true>(args, group, sums);
  } else {
    write_outputs</*FastPath=*/false>(args, group, sums);
  }
}

// Rows of the output are far apart, so without this the epilogue would wait for each.
INLINE void prefetch_outputs(const Gemm& args, const PanelGroup& group, Range rows) {
  constexpr int FOR_WRITING = 1;
  const Size panel_columns = output_columns_per_panel(args.weight);
  for (Size row = rows.begin; row < rows.end; ++row) {
    for (Size p = 0; p < group.count; ++p) {
      const float* columns = output_row(args, row) + group[p] * panel_columns;
      __builtin_prefetch(columns, FOR_WRITING);
      if (panel_columns > FLOATS_PER_CACHE_LINE) __builtin_prefetch(columns + FLOATS_PER_CACHE_LINE, FOR_WRITING);
    }
  }
}

}  // namespace longstride::ISA
