"""The reference back end with every op set."""

from longstride.kernels.reference.all_reduce import ReferenceAllReduceOps
from longstride.kernels.reference.core import ReferenceCoreOps
from longstride.kernels.reference.deepseek_v4 import ReferenceSparseMlaOps
from longstride.kernels.reference.drafting import ReferenceDraftingOps
from longstride.kernels.reference.gdn import ReferenceGdnOps
from longstride.kernels.reference.hyper_connections import ReferenceHyperConnectionOps
from longstride.kernels.reference.lora import ReferenceLoraOps
from longstride.kernels.reference.mamba2 import ReferenceMamba2Ops
from longstride.kernels.reference.multimodal import ReferenceMultimodalOps
from longstride.kernels.reference.qwen4 import ReferenceQwen4Ops
from longstride.kernels.reference.sharded_sampling import ReferenceShardedSamplingOps


class ReferenceKernels(
    ReferenceCoreOps,
    ReferenceGdnOps,
    ReferenceMamba2Ops,
    ReferenceDraftingOps,
    ReferenceMultimodalOps,
    ReferenceLoraOps,
    ReferenceShardedSamplingOps,
    ReferenceAllReduceOps,
    ReferenceSparseMlaOps,
    ReferenceHyperConnectionOps,
    ReferenceQwen4Ops,
):
    """Computes in float32 with PyTorch's sums, so unlike other back ends its last bits may vary with the batch."""
