// The experts of an MoE layer for very few tokens, in two launches: moe_gate_up.cu and moe_down.cu.
//
// Such a step is bound by latency. So no kernel routes for the others: each warp repeats its token's top-k, and then
// multiplies one panel of one expert. Tokens that share an expert each load it, the later ones from the L2 cache.
#pragma once
#include "moe_panels.cuh"
#include "moe_routing.cuh"
#include "pipeline.cuh"

constexpr int PANELS_PER_EXPERT = OUT_FEATURES / PANEL_ROWS;

struct ExpertArguments {
  RouterLogits logits;
  WeightPointers routed;
  WeightPointers shared;
  const int* num_tokens;
  const u16* x;
  void* out;
  int x_stride;
  int out_stride;
  float routed_scale;
  float shared_scale;
};
