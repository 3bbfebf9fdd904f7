// The down projections of a few tokens' experts, and their weighted sum; see moe_experts.cuh.
//
// A block has one panel of one token's output, and a warp for each expert. The router has finished when the kernel
// starts, so the weights load while the gate and up projections run. The sum is that of Triton's `moe_sum_kernel`.
#include "moe_experts.cuh"

static_assert(NUM_THREADS == EXPERTS_PER_TOKEN * WARP_SIZE);

struct Storage {
  RoutedPanel routed[TOP_K];
  SharedPanel shared;
  Token x[EXPERTS_PER_TOKEN];
  float results[EXPERTS_PER_TOKEN][PANEL_ROWS];
  float weights[EXPERTS_PER_TOKEN];
};

extern "C" __global__ void __launch_bounds__(NUM_THREADS) KERNEL_NAME(const ExpertArguments args) {
  pdl_launch_dependents();
  Storage& storage = shared_storage<Storage>();
  int token = blockIdx.x / PANELS_PER_EXPERT;
  int index = blockIdx.x % PANELS_PER_EXPERT;
  int rank = warp_index();
  int lane = lane_index();
  bool is_live = token < __ldcg(args.num_tokens);

  Token& x = storage.x[rank];
  if (lane == 0) x.loaded.init(1);
  if (rank < TOP_K) {
    storage.routed[rank].barriers.init();
    Choice choice = choose_experts(args.logits, token);
    int expert = __shfl_sync(~0u, choice.expert, rank);
    storage.routed[rank].start_loading(args.routed, i64(expert) * PANELS_PER_EXPERT + index);
    if (lane == rank) storage.weights[rank] = choice.weight;
  } else {
    storage.shared.barriers.init();
    storage.shared.start_loading(args.shared, index);
    if (lane == 0) storage.weights[rank] = args.logits.shared_weight(token);
  }

  pdl_wait();
  if (lane == 0) x.start_loading(args.x + i64(token * EXPERTS_PER_TOKEN + rank) * args.x_stride);
  float* out = static_cast<float*>(args.out) + i64(token) * args.out_stride + PANEL_ROWS * index + lane;
  bool stores = threadIdx.x < PANEL_ROWS;
  float total = ADD_RESIDUAL && stores ? __ldcg(out) : 0;

  x.loaded.wait(0);
  PanelSums sums = rank < TOP_K ? storage.routed[rank].multiply(x) : storage.shared.multiply(x);
  float scale = rank < TOP_K ? args.routed_scale : args.shared_scale;
  u32 rounded = pack_halves(sums.first * scale, sums.second * scale);
  if (lane % 4 < 2) storage.results[rank][lane / 4 + 8 * (lane % 4)] = unpack_half(rounded, lane % 4);
  __syncthreads();

  if (!stores) return;
  UNROLL
  for (int expert = 0; expert < EXPERTS_PER_TOKEN; ++expert) {
    total = fmaf(storage.results[expert][lane], storage.weights[expert], total);
  }
  if (is_live || !ADD_RESIDUAL) *out = is_live ? total : 0;
}
