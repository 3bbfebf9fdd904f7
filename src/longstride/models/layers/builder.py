"""What layers are built from."""

import torch

from longstride.cache.storage import CacheSpec
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.core import MAX_HEAD_DIM
from longstride.kernels.ops.moe import Router
from longstride.kernels.weights import RMSNorm
from longstride.models.layers.lora_target import LoraTarget


class ModelBuilder:
    """Gives a layer its config and weights, and collects in `cache_spec` the caches that it asks for.

    A family whose norms scale by 1 + weight sets `norm_offset` to 1. `default_eps` is the family's default for
    rms_norm_eps.
    """

    def __init__(
        self,
        config: ModelConfig,
        loader: Loader,
        norm_offset: float = 0,
        cache_spec: CacheSpec | None = None,
        default_eps: float = 1e-6,
    ) -> None:
        config.expect("hidden_act", "silu", "swish")
        self.config = config
        self.loader = loader
        self.parallel = loader.parallel
        self.cache_spec = cache_spec or CacheSpec()
        self.lora_targets: list[LoraTarget] = []  # each `Linear` adds its own
        self.routers: list[Router] = []  # of the MoE layers, in order; a layer's own copy shares the `log`
        self.hidden_size = config.get_size("hidden_size")
        self.residual_size = self.hidden_size  # the channels that a sublayer's norm covers
        self.eps = config.get_float("rms_norm_eps", default_eps)
        self._norm_offset = norm_offset

    def load_norm(self, prefix: str, size: int | None = None) -> RMSNorm:
        """Loads an RMSNorm over `size` channels, by default residual_size."""
        weight = self.loader.float_tensor(f"{prefix}.weight", size or self.residual_size)
        return RMSNorm(weight + self._norm_offset, self.eps)

    def unweighted_norm(self, size: int) -> RMSNorm:
        """Returns an RMSNorm that has no weight in the checkpoint."""
        return RMSNorm(torch.ones(size, device=self.loader.kernels.device), self.eps)

    def read_head_dim(self, key: str, default: int | None = None, maximum: int = MAX_HEAD_DIM) -> int:
        """Reads a head dimension from the config, and refuses one that the kernels do not support."""
        head_dim = self.config.get_size(key, default, multiple_of=16)
        if head_dim > maximum:
            raise self.config.error_for(key, f"at most {maximum}")
        return head_dim

    def read_llama_head_dim(self) -> int:
        """Reads head_dim, which is hidden_size / num_attention_heads where the config does not give it."""
        return self.read_head_dim("head_dim", self.hidden_size // self.config.get_size("num_attention_heads"))
