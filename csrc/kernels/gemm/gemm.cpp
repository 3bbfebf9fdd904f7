// A GEMM over packed panels, after Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008).
//
// For each group of panels, the main loop walks along K a block at a time, and the format's microkernel adds the block
// times every row to float32 sums in the L1 cache. The epilogue then writes those sums. Weights are read once for up to
// BLOCK_M rows, and are never written back in a wider type.
//
// Every sum runs along K in order, so a row's bits depend neither on the other rows nor on which kernel is chosen here.
#include "kernels/gemm/mainloop.h"
#ifdef ISA_AMX
#include "kernels/gemm/amx_bf16.h"
#include "kernels/gemm/amx_int8.h"
#endif

// An instruction set that only adds bfloat16 products to ISA_PARENT leaves the other GEMMs to that one, which
// spares the build a copy of their kernels.
#ifdef ISA_PARENT
namespace longstride::ISA_PARENT {
void gemm(const Gemm&, Range panels);
}
#endif

namespace longstride::ISA {
namespace {

// With SINGLE_STREAM, fewer rows have kernels of their own, so a shorter tile is never the first.
constexpr int MIN_FIRST_TILE_ROWS = 4;

// `Rows` is the number of rows if they make one tile, and otherwise DYNAMIC_ROWS.
template <class Packing, int Rows, class Block = typename Packing::PackedBlock>
NOINLINE void gemm_kernel(const Gemm& args, const PanelGroup& group, Size panel_bytes) {
  constexpr Size MAX_ROWS = Rows == DYNAMIC_ROWS ? BLOCK_M : Rows;
  const Size num_rows = args.num_rows;
  alignas(CACHE_LINE) float sums[PANELS_PER_GROUP * MAX_ROWS * PANEL_WIDTH];

  const auto multiply_block = [&](BlockPointer pointer, const auto* x, float* block_sums, auto& prefetcher,
                                  Size prefetch_bytes) INLINE_LAMBDA {
    if constexpr (Rows == DYNAMIC_ROWS) {
      if constexpr (!SINGLE_STREAM) prefetcher.advance(prefetch_bytes);
      const Block block{pointer};
      // A decoded block stays in memory, or the compiler would spill it piecemeal.
      if constexpr (sizeof block > sizeof(BlockPointer)) asm("" ::"r"(&block));
      for_each_row_tile<Packing::MAX_TILE_ROWS>(num_rows, [&](Size row, auto height) INLINE_LAMBDA {
        compiler_barrier();
        // A burst of prefetches would stall the core, so the first tile makes them between its instructions.
        if constexpr (SINGLE_STREAM && height.value >= MIN_FIRST_TILE_ROWS) {
          if (row == 0)
            return Packing::template microkernel<height.value>(block, x, block_sums, &prefetcher, prefetch_bytes);
        }
        Packing::template microkernel<height.value>(block, x + row, block_sums + row * PANEL_WIDTH);
      });
    } else {
      compiler_barrier();
      Packing::template microkernel<Rows>(Block{pointer}, x, block_sums, &prefetcher, prefetch_bytes);
    }
  };
  mainloop<Packing, Rows>(args, group, panel_bytes, sums, multiply_block);
  epilogue(args, group, sums);
}

template <class Packing>
NOINLINE void gemv_cached_kernel(Packing, const Gemm& args, Range panels, SidePrefetch side) {
  const Size num_blocks = blocks_per_panel(args.weight);
  const Size panel_bytes = bytes_per_panel(args.weight);
  const auto* x = reinterpret_cast<const typename Packing::Activations*>(args.activations);
  Prefetcher prefetcher = side.prefetcher ? *side.prefetcher : Prefetcher{};  // a copy stays in registers
  typename Packing::Reader reader(args.weight);

  for (Size panel = panels.begin; panel < panels.end; ++panel) {
    alignas(CACHE_LINE) float sums[PANEL_WIDTH] = {};
    const std::byte* data = args.weight.data + panel * panel_bytes;
    BlockCursor<Packing> cursor(args.weight);
    for (Size block = 0; block < num_blocks; ++block) {
      prefetcher.advance(side.bytes_per_block);
      Packing::template microkernel<1>(typename Packing::PackedBlock{cursor.block_in(data, reader)}, x + block, sums);
      cursor.advance();
    }
    epilogue(args, {.first = panel, .stride = 1, .count = 1}, sums);
  }
  if (side.prefetcher) *side.prefetcher = prefetcher;
}

// Up to this many, each number of rows has a kernel of its own. Each kernel adds to the build, a portable one the most.
constexpr int max_specialized_rows() {
  if (LANES == 8 && TILE_ROWS == 6) return 6;       // AVX2
  if (LANES == 4 && !MULTIPLIES_BY_LANE) return 1;  // portable
  return 4;
}
constexpr int MAX_SPECIALIZED_ROWS = max_specialized_rows();

// Up to this many rows, decoding a block for each tile costs less than decoding it once. Only AVX2 has been measured.
constexpr int MAX_PACKED_BLOCK_ROWS = MAX_SPECIALIZED_ROWS > 4 ? 12 : 0;

using GemmKernel = void (*)(const Gemm&, const PanelGroup&, Size panel_bytes);

// Returns the kernel for exactly this many rows if there is one, and otherwise `fallback`.
template <class Packing>
INLINE GemmKernel specialized_kernel_or(GemmKernel fallback, Size num_rows) {
  constexpr int MAX_ROWS = Packing::MAX_TILE_ROWS < 4 ? Packing::MAX_TILE_ROWS : MAX_SPECIALIZED_ROWS;
  GemmKernel kernel = fallback;
  dispatch_constant<MAX_ROWS>(num_rows, [&](auto height) { kernel = gemm_kernel<Packing, height.value>; });
  return kernel;
}

template <class Packing>
INLINE GemmKernel select_kernel(Packing, Size num_rows) {
  GemmKernel fallback = gemm_kernel<Packing, DYNAMIC_ROWS, typename Packing::DecodedBlock>;
  if constexpr (MAX_PACKED_BLOCK_ROWS > MAX_SPECIALIZED_ROWS) {
    if (num_rows <= MAX_PACKED_BLOCK_ROWS) fallback = gemm_kernel<Packing, DYNAMIC_ROWS>;
  }
  return specialized_kernel_or<Packing>(fallback, num_rows);
}

#ifdef ISA_AMX
// AMX rounds bfloat16 otherwise than AVX-512 does, so even a single row takes it.
INLINE GemmKernel select_kernel(BFloat16Packing, Size /*num_rows*/) { return amx_bf16_kernel; }
INLINE void gemv_cached_kernel(BFloat16Packing, const Gemm& args, Range panels, SidePrefetch) { gemm(args, panels); }

template <class Packing>
  requires requires { typename Packing::Arithmetic; }  // the integer formats
INLINE GemmKernel select_kernel(Packing, Size num_rows) {
  return specialized_kernel_or<Packing>(amx_int8_kernel<Packing>, num_rows);
}
#endif

}  // namespace

void prefetch_panels(const Weight& weight, Range panels) {
  if (panels.begin == panels.end) return;
  const Size panel_bytes = bytes_per_panel(weight);
  if constexpr (SINGLE_STREAM) {
    SequentialPrefetcher{weight.data + panels.begin * panel_bytes}.advance(SINGLE_STREAM_DISTANCE_FOR_TILES);
  } else {
    Prefetcher prefetcher = make_prefetcher(weight, PanelGroup::from_streams(panels, 0), panel_bytes);
    prefetcher.advance(panel_bytes / blocks_per_panel(weight) + MULTI_STREAM_DISTANCE);
  }
}

void gemm(const Gemm& args, Range panels) {
  if (has_halves(args.weight)) return gemm_in_halves(args, panels);

  GemmKernel kernel = nullptr;
#ifdef ISA_PARENT
  if (args.weight.format != Format::BFLOAT16) return ISA_PARENT::gemm(args, panels);
  kernel = select_kernel(BFloat16Packing{}, args.num_rows);
#else
  dispatch_packing(args.weight.format, [&](auto packing) { kernel = select_kernel(packing, args.num_rows); });
#endif

  const Size panel_bytes = bytes_per_panel(args.weight);
  for (Size i = 0; i * PANELS_PER_GROUP < panels.end - panels.begin; ++i) {
    kernel(args, PanelGroup::from_streams(panels, i), panel_bytes);
  }
}

void gemv_cached(const Gemm& args, Range panels, SidePrefetch side) {
  if (has_halves(args.weight)) return gemm_in_halves(args, panels);
  dispatch_packing(args.weight.format, [&](auto packing) { gemv_cached_kernel(packing, args, panels, side); });
}

}  // namespace longstride::ISA
