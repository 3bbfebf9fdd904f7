"""Plans one capacity for all ranks, from each one's dry run and free memory."""

import logging
from dataclasses import asdict, replace

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.loader import open_checkpoint
from longstride.checkpoint.preflight import preview_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.engine.capacity import Capacity
from longstride.errors import format_bytes
from longstride.kernels.offload import SupportsHostExperts
from longstride.parallel.ranks import RankCoordinator
from longstride.platform.memory import host_memory
from longstride.startup.capacity_plan import ModelNeeds, Notice
from longstride.startup.dry_run import DryRun, DryRunner
from longstride.startup.expert_placement import ExpertPlacement
from longstride.startup.lora_setup import LoraPlan
from longstride.startup.memory_plan import MemoryPlanner
from longstride.startup.rank_agreement import RankMemory, agree, shared_settings
from longstride.startup.vision_setup import VisionPlan

log = logging.getLogger("longstride")


class RankPlanner:
    """Gives `MemoryPlanner` the needs and the memory of the ranks. Every rank calls the same methods."""

    def __init__(self, source: ModelSource, dry_runner: DryRunner, ranks: RankCoordinator, notice: Notice) -> None:
        self._source = source
        self._dry_runner = dry_runner
        self._config = dry_runner.config
        self._options = dry_runner.options
        self._kernels = dry_runner.kernels
        self._ranks = ranks
        self._notice = notice

    def check_before_download(self) -> None:
        """Refuses a model or drafter that is not supported or will not fit on this rank, from the files' headers."""
        options = self._options
        preview = preview_checkpoint(self._source, self._config, options.load_format)
        drafter_preview = self._dry_runner.drafter_choice.preview_checkpoint()
        if not (preview or drafter_preview):
            return
        checkpoint = preview or open_checkpoint(self._source, self._config, options.load_format)

        def dry_run(quantization: str | None) -> ModelNeeds:
            return self._dry_runner.run(checkpoint, quantization, drafter_preview).needs

        def measure(other: Checkpoint) -> ModelNeeds:
            return self._dry_runner.run(other, options.quantization, drafter_preview).needs

        needs = dry_run(options.quantization)
        self._ranks.parallel.check()
        planner = self._new_planner(self._own_memory(needs))
        planner.check_before_download(needs, dry_run, self._source, measure)

    def agree_on_memory(self, dry_run: DryRun, host_experts: ExpertPlacement, vision: VisionPlan | None) -> RankMemory:
        memory = self._own_memory(dry_run.needs)
        settings = shared_settings(self._options, self._kernels, self._config, dry_run.drafter)
        settings["vision tower"] = "on" if vision else "off"
        settings["host experts"] = "none"
        if host_experts.kernels:
            settings["host experts"] = f"{len(host_experts.layers)} layers on {host_experts.kernels.target}"
        for repo, commit in self._source.commits.items():
            settings[f"commit of {repo}"] = commit
        return agree(self._ranks, memory, settings)

    def plan_capacity(
        self, checkpoint: Checkpoint, measured: DryRun, memory: RankMemory, vision: VisionPlan | None, lora: LoraPlan
    ) -> Capacity:
        """Rank 0 plans for all, as if it had the weights of the rank with the most. Adapters count as weights."""
        extra_bytes = memory.weight_bytes - measured.needs.weight_bytes + lora.nbytes

        def on_largest_rank(own: ModelNeeds) -> ModelNeeds:
            return replace(own, weight_bytes=own.weight_bytes + extra_bytes)

        def dry_run(quantization: str) -> ModelNeeds:
            return on_largest_rank(self._dry_runner.run(checkpoint, quantization).needs)

        def plan() -> Capacity:
            planner = self._new_planner(memory)
            needs = on_largest_rank(measured.needs)
            max_image_tokens = 0
            if vision and planner.has_room_for(needs, vision.nbytes):
                needs = replace(needs, weight_bytes=needs.weight_bytes + vision.nbytes)
                max_image_tokens = vision.max_image_tokens

            head_bytes = measured.draft_head_bytes
            has_draft_head = head_bytes > 0 and planner.can_spare(needs, head_bytes)
            if has_draft_head:
                needs = replace(needs, weight_bytes=needs.weight_bytes + head_bytes)

            capacity = planner.fit(needs, dry_run)
            if head_bytes and not has_draft_head:
                log.info("drafting through the full LM head, to leave %s for the caches", format_bytes(head_bytes))
            if vision and not max_image_tokens:
                self._notice(
                    "serving text only, since the vision tower needs %s more; lower --image-max-tokens or free memory",
                    format_bytes(vision.nbytes),
                )
            return replace(capacity, max_image_tokens=max_image_tokens, has_draft_head=has_draft_head)

        def plan_with_adapters() -> Capacity:
            return replace(plan(), max_loras=lora.max_loras, max_lora_rank=lora.max_rank)

        fields = self._ranks.broadcast_object(lambda: asdict(plan_with_adapters()))
        return Capacity(**fields)

    def _own_memory(self, needs: ModelNeeds) -> RankMemory:
        num_local_ranks = self._ranks.placement.local_world_size
        return RankMemory(
            weight_bytes=needs.weight_bytes,
            host_free=host_memory(num_local_ranks).free,
            device_free=self._kernels.memory(num_local_ranks).free,
        )

    def _new_planner(self, memory: RankMemory) -> MemoryPlanner:
        return MemoryPlanner(
            options=self._options,
            kernels=self._kernels,
            device_free=memory.device_free,
            host_free=memory.host_free if isinstance(self._kernels, SupportsHostExperts) else None,
        )
