"""The Triton back end, composed of one class for each set of ops."""

from longstride.kernels.triton.attention.ops import TritonAttentionOps
from longstride.kernels.triton.collectives.ops import TritonCollectiveOps
from longstride.kernels.triton.deepseek_v4.ops import TritonHyperConnectionOps, TritonSparseMlaOps
from longstride.kernels.triton.drafting.ops import TritonDraftingOps
from longstride.kernels.triton.gdn.ops import TritonGdnOps
from longstride.kernels.triton.gemm.ops import TritonGemmOps
from longstride.kernels.triton.lora.ops import TritonLoraOps
from longstride.kernels.triton.mamba2.ops import TritonMamba2Ops
from longstride.kernels.triton.metadata import TritonMetadataOps
from longstride.kernels.triton.moe.ops import TritonMoEOps
from longstride.kernels.triton.multimodal import TritonMultimodalOps
from longstride.kernels.triton.qwen4.ops import TritonQwen4Ops
from longstride.kernels.triton.sampling.ops import TritonSamplingOps
from longstride.kernels.triton.vision import TritonVisionOps


class TritonKernels(
    TritonMetadataOps,
    TritonLoraOps,
    TritonGemmOps,
    TritonMoEOps,
    TritonAttentionOps,
    TritonSamplingOps,
    TritonCollectiveOps,
    TritonGdnOps,
    TritonMamba2Ops,
    TritonDraftingOps,
    TritonMultimodalOps,
    TritonVisionOps,
    TritonSparseMlaOps,
    TritonHyperConnectionOps,
    TritonQwen4Ops,
):
    """Implements `Kernels` and every optional op set on a GPU."""

    default_max_batch_tokens = 2048
    max_batches_in_flight = 2
    max_decode_only_tokens = 16
