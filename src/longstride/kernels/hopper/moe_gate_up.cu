// The gate and up projections of a few tokens' experts, with SwiGLU; see moe_experts.cuh.
//
// A block has PANELS_PER_BLOCK panels of one routed expert, or one panel of the shared expert. The output has a row for
// each token and expert.
#include "moe_experts.cuh"

constexpr int PANELS_PER_BLOCK = NUM_THREADS / WARP_SIZE;
constexpr int BLOCKS_PER_EXPERT = PANELS_PER_EXPERT / PANELS_PER_BLOCK;
constexpr int ROUTED_BLOCKS = TOP_K * BLOCKS_PER_EXPERT;
constexpr int BLOCKS_PER_TOKEN = ROUTED_BLOCKS + HAS_SHARED * PANELS_PER_EXPERT;
static_assert(PANELS_PER_EXPERT % PANELS_PER_BLOCK == 0);

struct Storage {
  union {
    RoutedPanel routed[PANELS_PER_BLOCK];
    SharedPanel shared;
  };
  Token x;
};

// Waits for the router, which the down projection then may read too.
DEVICE void start_loading_token(Token& x, const ExpertArguments& args, int token) {
  pdl_wait();
  pdl_launch_dependents();
  if (threadIdx.x == 0) x.start_loading(args.x + i64(token) * args.x_stride);
}

DEVICE void store_panel(const ExpertArguments& args, PanelSums sums, float scale, int token, int rank, int panel) {
  if (lane_index() % 4 != 0) return;
  u16* row = static_cast<u16*>(args.out) + i64(token * EXPERTS_PER_TOKEN + rank) * args.out_stride;
  float value = swiglu(sums.first, sums.second) * scale;
  row[PANEL_ROWS / 2 * panel + lane_index() / 4] = pack_halves(value, value);
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS) KERNEL_NAME(const ExpertArguments args) {
  Storage& storage = shared_storage<Storage>();
  int token = blockIdx.x / BLOCKS_PER_TOKEN;
  int block = blockIdx.x % BLOCKS_PER_TOKEN;
  int warp = warp_index();
  if (threadIdx.x == 0) storage.x.loaded.init(1);

  if (block < ROUTED_BLOCKS) {
    int rank = block / BLOCKS_PER_EXPERT;
    int index = block % BLOCKS_PER_EXPERT * PANELS_PER_BLOCK + warp;
    RoutedPanel& panel = storage.routed[warp];
    panel.barriers.init();
    __syncthreads();

    start_loading_token(storage.x, args, token);
    int expert = __shfl_sync(~0u, choose_experts(args.logits, token, rank + 1).expert, rank);
    panel.start_loading(args.routed, i64(expert) * PANELS_PER_EXPERT + index);
    storage.x.loaded.wait(0);
    store_panel(args, panel.multiply(storage.x), args.routed_scale, token, rank, index);
  } else if (warp == 0) {
    int index = block - ROUTED_BLOCKS;
    storage.shared.barriers.init();
    storage.shared.start_loading(args.shared, index);

    start_loading_token(storage.x, args, token);
    storage.x.loaded.wait(0);
    store_panel(args, storage.shared.multiply(storage.x), args.shared_scale, token, TOP_K, index);
  }
}
