"""Launches the kernels of Mamba-2's scan: mamba2_chunk_scan.cu and mamba2_decode.cu."""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from longstride.kernels.hopper.compiler import KernelSpec
from longstride.kernels.hopper.driver import K_BLOCK_BYTES, launch, pack_pointers, swizzled_map
from longstride.kernels.hopper.wgmma import Wgmma
from longstride.kernels.hopper.work_list import CHUNK_SIZE, RECORD_CONSTANTS
from longstride.kernels.layout import Layout
from longstride.kernels.ops.mamba2 import Mamba2Params
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.work_lists import work_lists

HEAD_DIM = 64
STATE_SIZE = 128
_STATE_K_BLOCKS = STATE_SIZE * 2 // K_BLOCK_BYTES
_DECODE_BLOCKS_PER_SM = 4
_MAX_DECODE_WAVES = 8  # a block takes several items rather than that most of a large tier's blocks find none
_KB = 1024  # each kernel checks, as it compiles, that it gets enough shared memory


@dataclass(frozen=True)
class Mamba2Call:
    """The tensors of one call. x, b, c and z are aligned matrices with a row for each token, and `out` is dense."""

    x: Tensor
    b: Tensor
    c: Tensor
    z: Tensor
    dt: Tensor
    params: Mamba2Params
    ssm_state: Tensor
    out: Tensor

    @property
    def num_heads(self) -> int:
        return self.x.shape[1] // HEAD_DIM

    def constants(self, **more: int) -> tuple[tuple[str, int], ...]:
        constants = {
            "IS_BFLOAT16": self.x.dtype == torch.bfloat16,
            "NUM_V_HEADS": self.num_heads,
            "NUM_K_HEADS": self.b.shape[1] // STATE_SIZE,
            **RECORD_CONSTANTS,
            **more,
        }
        return tuple(constants.items())

    def arguments(self) -> bytes:
        """Packs the struct `Mamba2Arguments` of mamba2.cuh."""
        inputs = (self.x, self.b, self.c, self.z, self.dt)
        matrices = b"".join(struct.pack("Pq", matrix.data_ptr(), matrix.stride(0)) for matrix in inputs)
        pointers = pack_pointers(self.params.decay_rate, self.params.dt_bias, self.params.skip, self.ssm_state)
        return matrices + pointers + struct.pack("qP", self.ssm_state.stride(0), self.out.data_ptr())


def mamba2_prefill(gpu: Gpu, call: Mamba2Call, layout: Layout) -> None:
    """Writes the outputs and the states of the prefill rows."""
    dtype = call.x.dtype
    spec = KernelSpec(
        name="mamba2_chunk_scan_hopper_kernel",
        file="mamba2_chunk_scan.cu",
        constants=call.constants(),
        wgmmas=(
            Wgmma(CHUNK_SIZE, dtype),
            Wgmma(HEAD_DIM, dtype, a_in_registers=True, transposes_b=True),
            Wgmma(STATE_SIZE, dtype, a_in_registers=True, transposes_b=True),
        ),
        num_threads=512,
        shared_bytes=199 * _KB,
        cluster_size=2,
    )
    maps = swizzled_map(call.x, CHUNK_SIZE, 1)
    maps += swizzled_map(call.b, CHUNK_SIZE, _STATE_K_BLOCKS)
    maps += swizzled_map(call.c, CHUNK_SIZE, _STATE_K_BLOCKS)
    num_blocks = min(layout.max_rows * call.num_heads, gpu.num_sms // spec.cluster_size) * spec.cluster_size
    launch(gpu, spec, num_blocks, [maps, call.arguments(), pack_pointers(work_lists(layout).prefill_rows)])


def mamba2_decode(gpu: Gpu, call: Mamba2Call, buffered_updates: Tensor, layout: Layout) -> None:
    """Writes the outputs, the buffered updates and the states of the decode rows."""
    spec = KernelSpec(
        name="mamba2_decode_hopper_kernel",
        file="mamba2_decode.cu",
        constants=call.constants(RING_SIZE=buffered_updates.shape[1], BLOCKS_PER_SM=_DECODE_BLOCKS_PER_SM),
        wgmmas=(),
        num_threads=128,
        shared_bytes=16 * _KB,
    )
    arguments = pack_pointers(work_lists(layout).decode_rows, buffered_updates)
    num_blocks = min(layout.max_rows * call.num_heads, _MAX_DECODE_WAVES * _DECODE_BLOCKS_PER_SM * gpu.num_sms)
    launch(gpu, spec, num_blocks, [call.arguments(), arguments])
