// The PTX instructions that the Hopper kernels use. NVRTC compiles them without any of CUDA's headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int WARP_SIZE = 32;
constexpr int WARPGROUP_SIZE = 128;

__host__ __device__ constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

// The warp's index in its block, in a form that the compiler knows to be the same in all lanes.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / WARP_SIZE, 0); }
DEVICE int lane_index() { return threadIdx.x % WARP_SIZE; }
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch (PDL).

DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// Clusters and warpgroups.

DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Waits for every thread of the cluster that has not exited.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }

// The same, and makes each thread's earlier stores visible to the others.
DEVICE void cluster_sync_stores() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// The address of the same place in the shared memory of another block of the cluster.
DEVICE u32 cluster_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

DEVICE void store_in_cluster(u32 address, const float* values) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
}

DEVICE void warpgroup_sync(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(WARPGROUP_SIZE) : "memory");
}

// In a block of three warpgroups, the producer gives up most of its registers, and the others may take them.
template <int COUNT = 232>
DEVICE void take_consumer_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT = 40>
DEVICE void keep_producer_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A barrier in shared memory that counts arrivals and the bytes of TMA loads.
struct Mbarrier {
  u64 state;

  DEVICE void init(int num_arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(num_arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank)) : "memory");
  }

  DEVICE void arrive_and_expect(int num_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(num_bytes)
                 : "memory");
  }

  // Waits until the phase of this parity has completed.
  DEVICE void wait(int parity) {
    asm volatile(
        "{\n.reg .pred done;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN;\n}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Stores a number at the same place in another block, and counts its bytes on that block's barrier.
DEVICE void send_to_block(int rank, const float* place, float value, Mbarrier& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(cluster_address(place, rank)),
      "f"(value), "r"(cluster_address(&barrier, rank))
      : "memory");
}

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders ordinary loads and stores of shared memory before the accesses of TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The tensor memory accelerator (TMA).

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// L2 cache policies, as `createpolicy` encodes them.
constexpr u64 EVICT_NORMAL = 0x1000000000000000;
constexpr u64 EVICT_FIRST = 0x12F0000000000000;

DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Loads consecutive bytes.
DEVICE void tma_load_bytes(void* target, const void* source, int num_bytes, Mbarrier& barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(target)),
      "l"(source), "r"(num_bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Loads a box of a matrix whose map `driver.plain_map` made.
DEVICE void tma_load(void* target, const TensorMap& map, Mbarrier& barrier, int row, int column,
                     u64 policy = EVICT_NORMAL) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(column), "r"(row), "l"(policy)
      : "memory");
}

// Loads a box of a matrix whose map `driver.swizzled_map` made, into NUM_RECEIVERS blocks of the cluster.
template <int NUM_RECEIVERS = 1>
DEVICE void tma_load_swizzled(void* target, const TensorMap& map, Mbarrier& barrier, int row, int k_block,
                              u64 policy = EVICT_NORMAL) {
  if constexpr (NUM_RECEIVERS == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {0, %3, %4}], [%2], %5;" ::"r"(shared_address(target)),
        "l"(&map), "r"(shared_address(&barrier)), "r"(row), "r"(k_block), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {0, %3, %4}], [%2], %5, %6;" ::"r"(shared_address(target)),
        "l"(&map), "r"(shared_address(&barrier)), "r"(row), "r"(k_block), "h"(u16((1 << NUM_RECEIVERS) - 1)),
        "l"(policy)
        : "memory");
  }
}

// Loads one k-block of some rows of a matrix, whose map `driver.padded_rows_map` made.
DEVICE void tma_load_rows(void* target, const TensorMap& map, Mbarrier& barrier, int matrix, int row, int k_block,
                          u64 policy = EVICT_NORMAL) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(k_block * 128), "r"(row), "r"(matrix), "l"(policy)
      : "memory");
}

// Tensor cores. `wgmma.py` writes the wgmma instructions themselves, since each width has its own operand list.

// A k-block is 128 bytes of each row of an operand, the span of the swizzle. One MMA takes 32 of them.
constexpr int K_BLOCK_BYTES = 128;
constexpr int MMA_K_BYTES = 32;
constexpr int MMAS_PER_K_BLOCK = K_BLOCK_BYTES / MMA_K_BYTES;
constexpr int WGMMA_M = 64;

// Describes a swizzled operand in shared memory. `block_stride` matters only if wgmma transposes the operand.
DEVICE u64 wgmma_descriptor(const void* tile, int block_stride = 16) {
  constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
  constexpr u64 EIGHT_ROWS = 8 * K_BLOCK_BYTES;
  u64 address = shared_address(tile) & 0x3FFFF;
  return SWIZZLE_128_BYTES | (EIGHT_ROWS / 16) << 32 | u64(block_stride / 16) << 16 | address / 16;
}

DEVICE u64 advance_descriptor(u64 descriptor, int num_bytes) { return descriptor + num_bytes / 16; }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most NUM_PENDING of the committed groups are still running.
template <int NUM_PENDING = 0>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NUM_PENDING) : "memory");
}

DEVICE void wgmma_commit_and_wait() {
  wgmma_commit();
  wgmma_wait();
}

// Keeps the compiler from moving the uses of registers that wgmma accesses across a fence or a wait.
template <int N>
DEVICE void pin_registers(float (&values)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
DEVICE void pin_registers(u32 (&values)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

template <class T, int N>
DEVICE void pin_registers(T (&arrays)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) pin_registers(arrays[i]);
}

DEVICE void load_four_matrices(u32 (&fragments)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_four_matrices_transposed(u32 (&fragments)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(shared_address(row))
               : "memory");
}

// Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void store_four_matrices(void* row, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// Lane i gives the address of row i % 8 of the transpose of matrix i / 8.
DEVICE void store_four_matrices_transposed(void* row, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// Lane i < 16 gives the address of row i % 8 of the transpose of matrix i / 8.
DEVICE void store_two_matrices_transposed(void* row, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(row)), "r"(first),
               "r"(second)
               : "memory");
}

#if IS_BFLOAT16
#define HALF_OPERANDS "bf16.bf16"
#else
#define HALF_OPERANDS "f16.f16"
#endif

DEVICE void mma_m16n8k16(float* acc, const u32 (&a)[4], const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_OPERANDS
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Arithmetic. "Half" is the activations' type: bfloat16 if IS_BFLOAT16, and otherwise float16.

template <bool AS_BFLOAT16 = IS_BFLOAT16>
DEVICE u32 pack_halves(float low, float high) {
  u32 pair;
  if constexpr (AS_BFLOAT16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE float float16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u32 fp8_pair_to_float16(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

DEVICE u32 bfloat16_pair_to_halves(u32 pair) {
  return pack_halves(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000));
}

// Rounds accumulators to left operands, one for every 16 columns.
template <int N>
DEVICE void round_to_fragments(u32 (&fragments)[N / 8][4], const float (&acc)[N]) {
  UNROLL
  for (int i = 0; i < N / 2; ++i) fragments[i / 4][i % 4] = pack_halves(acc[2 * i], acc[2 * i + 1]);
}

// The low (0) or high (1) half of a pair.
template <bool AS_BFLOAT16 = IS_BFLOAT16>
DEVICE float unpack_half(u32 pair, int index) {
  if constexpr (AS_BFLOAT16) return __uint_as_float(index ? pair & 0xFFFF0000 : pair << 16);
  return float16_to_float(pair >> 16 * index);
}

DEVICE u32 fma_bfloat16_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

constexpr float LOG2_E = 1.4426950408889634f;
#define NEGATIVE_INFINITY __uint_as_float(0xFF800000)

DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float fast_rsqrt(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The same operations as `sigmoid` in the Triton kernels, so that both give the same bits.
DEVICE float sigmoid(float x) {
  float root = fast_rsqrt(1.0f + fast_exp2(x * -LOG2_E));
  return root * root;
}

DEVICE float swiglu(float gate, float up) { return gate * sigmoid(gate) * up; }

// Adds in the L2 cache, without waiting for the old value. Only one thread adds to an element, so no order is at stake.
// Unlike an ordinary addition, it flushes numbers below 1.2e-38 to zero.
DEVICE void add_to_global(float* target, float first, float second) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(first), "f"(second) : "memory");
}
