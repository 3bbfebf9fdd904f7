// Routes a step that takes the grouped GEMMs, with the bits of the kernels for few tokens. A block is one token.
//
// It writes the `Routing` of triton/moe/routing.py, before compaction.
#include "moe_routing.cuh"

struct RouteArguments {
  RouterLogits logits;
  const int* num_tokens;
  int* topk_ids;
  float* topk_weights;
  float* shared_weights;  // or null
  int* expert_pairs;
  int* counters;
};

extern "C" __global__ void __launch_bounds__(NUM_THREADS) KERNEL_NAME(const RouteArguments args) {
  pdl_launch_dependents();
  pdl_wait();
  int token = blockIdx.x;
  int lane = lane_index();
  bool is_live = token < *args.num_tokens;
  float shared_weight = args.logits.shared_weight(token);
  Choice choice = choose_experts(args.logits, token);

  if (token == 0) {
    for (int index = lane; index < NUM_COUNTERS; index += WARP_SIZE) args.counters[index] = 0;
  }
  int* pairs = args.expert_pairs + i64(token) * NUM_EXPERTS;
  for (int expert = lane; expert < NUM_EXPERTS; expert += WARP_SIZE) pairs[expert] = -1;
  __syncwarp();
  if (lane >= TOP_K) return;

  int pair = token * TOP_K + lane;
  if (is_live) pairs[choice.expert] = pair;
  args.topk_ids[pair] = choice.expert;
  args.topk_weights[pair] = choice.weight;
  if (lane == 0 && args.shared_weights) args.shared_weights[token] = shared_weight;
}
