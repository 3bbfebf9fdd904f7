"""Builds a model and its drafter without reading a weight, to check the checkpoint and to add up their bytes."""

from dataclasses import dataclass
from typing import NamedTuple

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.offload_loader import OffloadLoader
from longstride.config.options import EngineOptions
from longstride.kernels.ops.core import Kernels
from longstride.models.decoder import Decoder
from longstride.models.registry import find_family
from longstride.models.unsupported import refuse_unsupported
from longstride.parallel.state import ParallelState
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.drafters.select import DrafterChoice
from longstride.startup.capacity_plan import ModelNeeds


class DryRun(NamedTuple):
    """A model that is built without reading a weight."""

    needs: ModelNeeds
    model: Decoder
    drafter: Drafter | None
    target_weight_bytes: int
    draft_head_bytes: int  # beside `needs`, if memory allows


@dataclass(frozen=True, kw_only=True)
class DryRunner:
    """Makes dry runs of one rank's shard."""

    config: ModelConfig
    options: EngineOptions
    kernels: Kernels
    parallel: ParallelState
    drafter_choice: DrafterChoice

    def run(
        self, checkpoint: Checkpoint, quantization: str | None, drafter_preview: Checkpoint | None = None
    ) -> DryRun:
        kv_cache_dtype = self.options.kv_cache_dtype
        loader = OffloadLoader(self.kernels, checkpoint, quantization, kv_cache_dtype, self.parallel, is_dry_run=True)
        model = find_family(self.config)(self.config, loader)
        refuse_unsupported(self.config)
        loader.checkpoint.check_all_used()
        target_weight_bytes = loader.nbytes

        wants_draft_head = self.options.speculative_draft_head == "auto"
        built = self.drafter_choice.build(model, drafter_preview, with_draft_head=wants_draft_head)
        drafter = built.drafter
        needs = ModelNeeds(
            weight_bytes=target_weight_bytes + built.weight_bytes,
            cache_spec=built.cache_spec,
            max_model_len=model.max_model_len,
            num_drafts=drafter.num_drafts if drafter and drafter.has_draft_model else 0,
            expert_bytes=loader.expert_bytes_by_layer,
        )
        return DryRun(needs, model, drafter, target_weight_bytes, built.draft_head_bytes)
