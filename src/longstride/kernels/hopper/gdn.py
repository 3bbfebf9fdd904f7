"""Launches the kernels of the gated delta rule: gdn_chunk_prepare.cu, gdn_chunk_scan.cu and gdn_decode.cu."""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import K_BLOCK_BYTES, launch, plain_map, swizzled_map
from longstride.kernels.hopper.wgmma import Wgmma
from longstride.kernels.hopper.work_list import CHUNK_SIZE, RECORD_CONSTANTS
from longstride.kernels.layout import Layout
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.work_lists import work_lists

HEAD_DIM = 128
_HEAD_K_BLOCKS = HEAD_DIM * 2 // K_BLOCK_BYTES
_NUM_FACTORS = 4  # in `TokenFactors`
_KB = 1024  # each kernel checks, as it compiles, that it gets enough shared memory


@dataclass(frozen=True)
class GdnCall:
    """The tensors of one call. q, k, v and z are aligned [tokens, heads * HEAD_DIM], and `out` is dense."""

    q: Tensor
    k: Tensor
    v: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    params: GdnParams
    ssm_state: Tensor
    out: Tensor

    @property
    def num_v_heads(self) -> int:
        return self.v.shape[1] // HEAD_DIM

    @property
    def num_k_heads(self) -> int:
        return self.k.shape[1] // HEAD_DIM

    def constants(self, **more: int) -> tuple[tuple[str, int], ...]:
        constants = {
            "IS_BFLOAT16": self.v.dtype == torch.bfloat16,
            "NUM_V_HEADS": self.num_v_heads,
            "NUM_K_HEADS": self.num_k_heads,
            "SIGMOID_GATE": self.params.sigmoid_gate,
            **RECORD_CONSTANTS,
            **more,
        }
        return tuple(constants.items())

    def arguments(self) -> bytes:
        """Packs the struct `GdnArguments` of gdn.cuh."""
        inputs = (self.q, self.k, self.v, self.z, self.a, self.b)
        rows = b"".join(struct.pack("Pq", x.data_ptr(), x.stride(0)) for x in inputs)
        return rows + struct.pack(
            "PPPPqPfi",
            self.params.decay_rate.data_ptr(),
            self.params.dt_bias.data_ptr(),
            self.params.norm.weight.data_ptr(),
            self.ssm_state.data_ptr(),
            self.ssm_state.stride(0),
            self.out.data_ptr(),
            self.params.norm.eps,
            len(self.out),
        )


def gdn_prefill(gpu: Gpu, call: GdnCall, layout: Layout) -> None:
    """Writes the outputs and the states of the prefill rows."""
    max_tokens = len(call.out)
    matrices = call.v.new_empty(max_tokens, call.num_v_heads * 2 * CHUNK_SIZE)
    factors = call.v.new_empty(call.num_v_heads, max_tokens * _NUM_FACTORS, dtype=torch.float32)
    q_map = swizzled_map(call.q, CHUNK_SIZE, _HEAD_K_BLOCKS)
    k_map = swizzled_map(call.k, CHUNK_SIZE, _HEAD_K_BLOCKS)
    lists = work_lists(layout)
    max_chunks = cdiv(max_tokens, CHUNK_SIZE)  # but for short rows, which share the blocks

    def chunk_arguments(spans: Tensor) -> bytes:
        return struct.pack("PPP", spans.data_ptr(), matrices.data_ptr(), factors.data_ptr())

    group_size = call.num_v_heads // call.num_k_heads
    heads_per_item = next(count for count in (3, 2, 1) if group_size % count == 0)
    blocks_per_sm = 4
    prepare = KernelSpec(
        name="gdn_chunk_prepare_hopper_kernel",
        file="gdn_chunk_prepare.cu",
        constants=call.constants(HEADS_PER_ITEM=heads_per_item, BLOCKS_PER_SM=blocks_per_sm),
        wgmmas=(Wgmma(CHUNK_SIZE, call.v.dtype),),
        num_threads=128,
        shared_bytes=54 * _KB,
    )
    num_blocks = min(max_chunks * call.num_v_heads // heads_per_item, blocks_per_sm * gpu.num_sms)
    launch(gpu, prepare, num_blocks, [q_map, k_map, call.arguments(), chunk_arguments(lists.prefill_chunks)])

    scan = KernelSpec(
        name="gdn_chunk_scan_hopper_kernel",
        file="gdn_chunk_scan.cu",
        constants=call.constants(),
        wgmmas=(
            Wgmma(CHUNK_SIZE, call.v.dtype, a_in_registers=True),
            Wgmma(HEAD_DIM, call.v.dtype, a_in_registers=True, transposes_b=True),
        ),
        num_threads=384,
        shared_bytes=208 * _KB,
        cluster_size=2,
    )
    v_map = swizzled_map(call.v, CHUNK_SIZE, 1)
    matrices_map = swizzled_map(matrices, CHUNK_SIZE, 2)
    factors_map = plain_map(factors, 1, CHUNK_SIZE * _NUM_FACTORS)
    maps = q_map + k_map + v_map + matrices_map + factors_map
    num_blocks = min(max_chunks * call.num_v_heads, gpu.num_sms // scan.cluster_size) * scan.cluster_size
    launch(gpu, scan, num_blocks, [maps, call.arguments(), chunk_arguments(lists.prefill_rows)])


def gdn_decode(gpu: Gpu, call: GdnCall, buffered_updates: Tensor, layout: Layout) -> None:
    """Writes the outputs, the buffered updates and the states of the decode rows."""
    spec = KernelSpec(
        name="gdn_decode_hopper_kernel",
        file="gdn_decode.cu",
        constants=call.constants(RING_SIZE=buffered_updates.shape[1]),
        wgmmas=(),
        num_threads=256,
        shared_bytes=91 * _KB,
    )
    arguments = struct.pack("PP", work_lists(layout).decode_rows.data_ptr(), buffered_updates.data_ptr())
    num_blocks = min(layout.max_rows * call.num_v_heads, 2 * gpu.num_sms)
    launch(gpu, spec, num_blocks, [call.arguments(), arguments])
