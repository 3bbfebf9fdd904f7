"""Puts the CPU back end together from its op sets."""

from longstride.kernels.cpu.attention import CpuAttentionOps
from longstride.kernels.cpu.collectives import CpuCollectiveOps
from longstride.kernels.cpu.deepseek_v4 import CpuSparseMlaOps
from longstride.kernels.cpu.drafting import CpuDraftingOps
from longstride.kernels.cpu.gdn import CpuGdnOps
from longstride.kernels.cpu.gemm import CpuGemmOps
from longstride.kernels.cpu.hyper_connections import CpuHyperConnectionOps
from longstride.kernels.cpu.lora import CpuLoraOps
from longstride.kernels.cpu.mamba2 import CpuMamba2Ops
from longstride.kernels.cpu.moe import CpuMoEOps
from longstride.kernels.cpu.multimodal import CpuMultimodalOps
from longstride.kernels.cpu.qwen4 import CpuQwen4Ops
from longstride.kernels.cpu.sampling import CpuSamplingOps
from longstride.kernels.cpu.step import CpuStepOps


class CpuKernels(
    CpuStepOps,
    CpuGemmOps,
    CpuMoEOps,
    CpuAttentionOps,
    CpuSamplingOps,
    CpuCollectiveOps,
    CpuGdnOps,
    CpuMamba2Ops,
    CpuDraftingOps,
    CpuMultimodalOps,
    CpuLoraOps,
    CpuSparseMlaOps,
    CpuHyperConnectionOps,
    CpuQwen4Ops,
):
    """Implements `Kernels` and every optional op set on the CPU.

    Each op checks its arguments and appends a native call to a program, which runs at once unless it is being captured.
    """
