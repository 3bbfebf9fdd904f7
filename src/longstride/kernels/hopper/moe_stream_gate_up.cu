// The first projection of a few tokens' experts, with its activation; see moe_stream.cuh.
//
// The warps of the grid take each token's routed panels in turn, and then those of its shared expert.
#include "moe_stream.cuh"

constexpr int NUM_WARPS = NUM_THREADS / WARP_SIZE;
constexpr int ROUTED_PANELS = TOP_K * PANELS_PER_EXPERT;
constexpr int PANELS_PER_TOKEN = ROUTED_PANELS + HAS_SHARED * SHARED_OUT_FEATURES / PANEL_ROWS;
constexpr int BLOCKS_PER_TOKEN = ceil_div(PANELS_PER_TOKEN, NUM_WARPS);

using Storage = Chunk[NUM_WARPS][NUM_STAGES];

DEVICE int find_expert(const StreamArguments& args, int token, int rank) {
  if constexpr (!CHOOSES_EXPERTS) return __ldcg(args.topk_ids + token * TOP_K + rank);
  return __shfl_sync(~0u, choose_experts(args.logits, token, rank + 1).expert, rank);
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS) KERNEL_NAME(const __grid_constant__ StreamArguments args) {
  int warp = warp_index();
  int lane = lane_index();
  int token = blockIdx.x / BLOCKS_PER_TOKEN;
  int index = blockIdx.x % BLOCKS_PER_TOKEN * NUM_WARPS + warp;
  if (index >= PANELS_PER_TOKEN) return;

  bool is_shared = HAS_SHARED && index >= ROUTED_PANELS;
  int rank = is_shared ? TOP_K : index / PANELS_PER_EXPERT;
  int panel = index - rank * PANELS_PER_EXPERT;
  const ExpertWeights& weights = is_shared ? args.shared : args.routed;
  const u16* x = args.x + i64(token) * args.x_stride;
  PanelStream<IN_FEATURES, NUM_STAGES> stream{shared_storage<Storage>()[warp], weights, panel, x};

  // The down projection may start once the router has finished.
  is_shared ? stream.start_ahead() : pdl_wait();
  pdl_launch_dependents();
  int expert = 0;
  if (!is_shared) {
    int num_tokens = __ldcg(args.num_tokens);
    expert = find_expert(args, token, rank);
    if (token >= num_tokens) return;
    stream.panel += i64(expert) * PANELS_PER_EXPERT;
    stream.start();
  }

  int out_features = is_shared ? SHARED_OUT_FEATURES : OUT_FEATURES;
  BiasPair bias(weights.bias + expert * OUT_FEATURES, PANEL_ROWS * panel + lane / 4, out_features);
  PanelSums sums = stream.multiply();

  int h = lane % 4;
  float value = GATED ? bias.gated(sums.first, sums.second)
                : h   ? bias.ungated(sums.second, 1)
                      : bias.ungated(sums.first, 0);
  value *= weights.output_scale;
  constexpr int NUM_HALVES = GATED ? 1 : 2;
  u16* row = static_cast<u16*>(args.out) + i64(token * EXPERTS_PER_TOKEN + rank) * args.out_stride;
  if (h < NUM_HALVES) row[8 * (NUM_HALVES * panel + h) + lane / 4] = pack_halves(value, value);
}
