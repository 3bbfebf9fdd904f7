"""What every rank does to start: from a checkpoint to a model runner whose every tier is captured."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import open_checkpoint
from longstride.checkpoint.offload_loader import OffloadLoader
from longstride.checkpoint.preflight import preview_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.capacity import Capacity
from longstride.engine.image_encoder import ImageEncoder
from longstride.engine.model_runner import ModelRunner
from longstride.engine.transfers import Transfers
from longstride.errors import LongstrideError, format_bytes
from longstride.kernels.offload import SupportsHostExperts, choose_host_layers
from longstride.kernels.ops.core import Kernels
from longstride.kernels.select import create_cpu_kernels, select_kernels
from longstride.models.decoder import Decoder
from longstride.models.registry import find_family
from longstride.models.unsupported import refuse_unsupported
from longstride.parallel.launch import RankPlacement
from longstride.parallel.links import Link
from longstride.parallel.ranks import RankCoordinator
from longstride.parallel.state import ParallelState
from longstride.platform.gpus import GpuPlatform, find_gpu_platform
from longstride.platform.memory import host_memory, is_out_of_memory, ulimit_advice
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.drafters.select import DrafterChoice
from longstride.startup.capacity_plan import ModelNeeds, Notice
from longstride.startup.fingerprint import describe_backends, describe_model, describe_options
from longstride.startup.lora_setup import LoraPlan, plan_lora
from longstride.startup.memory_plan import MemoryPlanner
from longstride.startup.offload_setup import check_cache_dir, start_offload
from longstride.startup.parameters import ParameterLister
from longstride.startup.rank_agreement import RankMemory, agree, shared_settings
from longstride.startup.residency import RankResidency
from longstride.startup.vision_setup import VisionPlan, plan_vision
from longstride.startup.weight_updater import LiveParameters, WeightUpdater

if TYPE_CHECKING:  # the C++ extension is optional on a GPU
    from longstride.kernels.cpu import CpuKernels

log = logging.getLogger("longstride")

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
WORKER_MODULE = "longstride.startup.tp_worker"

Backend = Callable[[torch.dtype], Kernels]


@dataclass(frozen=True, kw_only=True)
class StartedRank:
    """A rank that is ready for its first step."""

    model: Decoder
    drafter: Drafter | None
    runner: ModelRunner
    transfers: Transfers | None  # to and from the host and disk caches
    residency: RankResidency
    backend_description: str  # the kernels, and those of any experts on the host
    num_cpu_threads: int  # that a step keeps busy
    target_weight_bytes: int
    total_weight_bytes: int  # with the drafter's; on rank 0, the most of any rank
    host_expert_bytes: int  # the part of those that --cpu-moe-layers keeps on the host
    vision_bytes: int  # that are set aside for the vision tower, beside the weights above
    lora_bytes: int  # the same for adapters
    draft_head_bytes: int  # the same for the draft model's copy of the LM head
    phase_seconds: dict[str, float]


class _DryRun(NamedTuple):
    """A model that is built without reading a weight."""

    needs: ModelNeeds
    model: Decoder
    drafter: Drafter | None
    target_weight_bytes: int
    draft_head_bytes: int  # beside `needs`, if memory allows


class _HostExperts(NamedTuple):
    """The MoE layers whose routed experts run on the host, and the kernels that run them."""

    layers: list[int]
    kernels: "CpuKernels | None"


def _describe_backends(kernels: Kernels, host_experts: _HostExperts) -> str:
    if host_experts.kernels is None:
        return kernels.name
    num_layers = len(host_experts.layers)
    noun = "layer" if num_layers == 1 else "layers"
    return f"{kernels.name} with the experts of {num_layers} {noun} on {host_experts.kernels.name}"


def new_ranks(options: EngineOptions, place: RankPlacement, link: Link | None = None) -> RankCoordinator:
    ep_size = math.gcd(options.ep_size, options.tp_size)
    parallel = ParallelState(place.rank, options.tp_size, options.dcp_size, options.dcp_comm_backend, ep_size=ep_size)
    return RankCoordinator(parallel, place, options.watchdog_timeout, link)


def start_rank(
    source: ModelSource, config: ModelConfig, options: EngineOptions, backend: Backend | None, ranks: RankCoordinator
) -> StartedRank:
    """Loads this rank's shard and captures its steps. It returns once all ranks have done so."""
    return _RankSetup(source, config, options, ranks).run(backend)


class _RankSetup:
    def __init__(
        self, source: ModelSource, config: ModelConfig, options: EngineOptions, ranks: RankCoordinator
    ) -> None:
        self._source = source
        self._config = config
        self._ranks = ranks
        self._notice: Notice = log.warning if ranks.parallel.rank == 0 else log.debug
        self._phase_seconds: dict[str, float] = {}

        check_cache_dir(options)
        if ranks.parallel.ep_size < options.ep_size:
            self._notice("--ep-size lowered to %d, which divides --tp-size %d", ranks.parallel.ep_size, options.tp_size)
        self._family = find_family(config)
        self._dtype = _model_dtype(config, options)
        self._drafter_choice = DrafterChoice(
            config,
            "NONE" if config.is_embedding_model else options.speculative_algorithm,
            options.speculative_draft_model_path,
            options.num_drafts,
            options.load_format,
            mixed=options.speculative_mix == "ngram",
            quantization=options.speculative_draft_model_quantization,
        )

        gpus = find_gpu_platform(options.device)
        num_cores = ranks.claim_device(gpus)
        self._num_threads = options.threads or num_cores
        if gpus and options.tp_size > 1:
            options = _avoid_uncapturable_collectives(options, gpus, ranks.parallel, self._notice)
        self._options = options

    def run(self, backend: Backend | None) -> StartedRank:
        options = self._options
        ranks = self._ranks
        with _torch_threads(self._num_threads), _explaining_out_of_memory():
            with self._timed("device"):
                kernels = self._new_kernels(backend)

            with self._timed("files"):
                self._check_before_download(kernels)
                checkpoint = open_checkpoint(self._source, self._config, options.load_format)
                # It finds a wrong tensor or a lack of memory before any time goes into reading.
                dry_run = self._dry_run(kernels, checkpoint, options.quantization)
                ranks.parallel.check()
                _check_routed_experts(options, dry_run.model)
                host_experts = self._place_experts(kernels, len(dry_run.needs.expert_bytes))
                vision = plan_vision(options, kernels, checkpoint, dry_run.model, self._notice)
                lora = plan_lora(options, kernels, dry_run.model)

            with self._timed("ranks"):
                work = {"model": self._source.name, "options": asdict(options), "commits": self._source.commits}
                ranks.connect(kernels.device, WORKER_MODULE, work)
                memory = self._agree_on_memory(kernels, dry_run, host_experts, vision)
                capacity = self._plan_capacity(kernels, checkpoint, dry_run, memory, vision, lora)
                if not capacity.max_image_tokens:
                    vision = None

            with self._timed("weights"):
                model, drafter, parameters = self._load(kernels, checkpoint, host_experts, capacity)
                image_encoder = self._load_vision(kernels, model, capacity, vision) if vision else None

            with self._timed("compile and capture"):
                new_runner = partial(
                    ModelRunner,
                    kernels,
                    model,
                    drafter,
                    capacity,
                    ranks,
                    enforce_eager=options.enforce_eager,
                    image_encoder=image_encoder,
                    logs_routed_experts=options.enable_return_routed_experts,
                )
                runner = new_runner()

            with self._timed("prefix cache"):
                describe = cache(partial(self._describe_bits, checkpoint, vision, model, kernels, host_experts))
                transfers = start_offload(options, runner, ranks, describe, self._notice)
                ranks.finish_startup()

        def restart_runner() -> tuple[ModelRunner, Transfers | None]:
            restarted = new_runner()
            return restarted, start_offload(options, restarted, ranks, describe, self._notice)

        updater = WeightUpdater(
            options=options,
            model=model,
            parameters=parameters,
            drafter_choice=self._drafter_choice,
            vision=vision,
            image_encoder=image_encoder,
            ranks=ranks,
            limit_threads=partial(_torch_threads, self._num_threads),
        )
        return StartedRank(
            model=model,
            drafter=drafter,
            runner=runner,
            transfers=transfers,
            residency=RankResidency(updater, restart_runner, has_host_experts=bool(host_experts.layers)),
            backend_description=_describe_backends(kernels, host_experts),
            num_cpu_threads=(host_experts.kernels or kernels).num_threads,
            target_weight_bytes=dry_run.target_weight_bytes,
            total_weight_bytes=memory.weight_bytes,
            host_expert_bytes=sum(dry_run.needs.expert_bytes[layer] for layer in host_experts.layers),
            vision_bytes=vision.nbytes if vision else 0,
            lora_bytes=lora.nbytes,
            draft_head_bytes=dry_run.draft_head_bytes if capacity.has_draft_head else 0,
            phase_seconds=self._phase_seconds,
        )

    def _new_kernels(self, backend: Backend | None) -> Kernels:
        if backend:
            return backend(self._dtype)
        return select_kernels(self._options.device, self._dtype, self._num_threads, self._options.cpu_isa)

    def _check_before_download(self, kernels: Kernels) -> None:
        """Refuses a model or drafter that is not supported or will not fit on this rank, from the files' headers."""
        options = self._options
        preview = preview_checkpoint(self._source, self._config, options.load_format)
        drafter_preview = self._drafter_choice.preview_checkpoint()
        if not (preview or drafter_preview):
            return
        checkpoint = preview or open_checkpoint(self._source, self._config, options.load_format)

        def dry_run(quantization: str | None) -> ModelNeeds:
            return self._dry_run(kernels, checkpoint, quantization, drafter_preview).needs

        def measure(other: Checkpoint) -> ModelNeeds:
            return self._dry_run(kernels, other, options.quantization, drafter_preview).needs

        needs = dry_run(options.quantization)
        self._ranks.parallel.check()
        planner = self._new_planner(kernels, self._own_memory(kernels, needs))
        planner.check_before_download(needs, dry_run, self._source, measure)

    def _dry_run(
        self,
        kernels: Kernels,
        checkpoint: Checkpoint,
        quantization: str | None,
        drafter_preview: Checkpoint | None = None,
    ) -> _DryRun:
        kv_cache_dtype = self._options.kv_cache_dtype
        loader = OffloadLoader(kernels, checkpoint, quantization, kv_cache_dtype, self._ranks.parallel, is_dry_run=True)
        model = self._family(self._config, loader)
        refuse_unsupported(self._config)
        loader.checkpoint.check_all_used()
        target_weight_bytes = loader.nbytes

        wants_draft_head = self._options.speculative_draft_head == "auto"
        built = self._drafter_choice.build(model, drafter_preview, with_draft_head=wants_draft_head)
        drafter = built.drafter
        needs = ModelNeeds(
            weight_bytes=target_weight_bytes + built.weight_bytes,
            cache_spec=built.cache_spec,
            max_model_len=model.max_model_len,
            num_drafts=drafter.num_drafts if drafter and drafter.has_draft_model else 0,
            expert_bytes=loader.expert_bytes_by_layer,
        )
        return _DryRun(needs, model, drafter, target_weight_bytes, built.draft_head_bytes)

    def _place_experts(self, kernels: Kernels, num_moe_layers: int) -> _HostExperts:
        """Follows --cpu-moe-layers as far as the model and the back end allow."""
        asked = self._options.cpu_moe_layers
        if not asked:
            return _HostExperts([], None)
        if num_moe_layers == 0 or not isinstance(kernels, SupportsHostExperts):
            reason = "the whole model is on the CPU" if num_moe_layers else "the model has no experts"
            self._notice("--cpu-moe-layers is ignored: %s", reason)
            return _HostExperts([], None)
        if asked > num_moe_layers:
            self._notice("--cpu-moe-layers lowered to %d, which is every layer that has experts", num_moe_layers)

        layers = choose_host_layers(num_moe_layers, asked)
        host = create_cpu_kernels(
            self._dtype, self._num_threads, self._options.cpu_isa, ", which --cpu-moe-layers needs,"
        )
        return _HostExperts(layers, host)

    def _own_memory(self, kernels: Kernels, needs: ModelNeeds) -> RankMemory:
        num_local_ranks = self._ranks.placement.local_world_size
        return RankMemory(
            weight_bytes=needs.weight_bytes,
            host_free=host_memory(num_local_ranks).free,
            device_free=kernels.memory(num_local_ranks).free,
        )

    def _new_planner(self, kernels: Kernels, memory: RankMemory) -> MemoryPlanner:
        return MemoryPlanner(
            options=self._options,
            kernels=kernels,
            device_free=memory.device_free,
            host_free=memory.host_free if isinstance(kernels, SupportsHostExperts) else None,
        )

    def _agree_on_memory(
        self, kernels: Kernels, dry_run: _DryRun, host_experts: _HostExperts, vision: VisionPlan | None
    ) -> RankMemory:
        memory = self._own_memory(kernels, dry_run.needs)
        settings = shared_settings(self._options, kernels, self._config, dry_run.drafter)
        settings["vision tower"] = "on" if vision else "off"
        settings["host experts"] = "none"
        if host_experts.kernels:
            settings["host experts"] = f"{len(host_experts.layers)} layers on {host_experts.kernels.target}"
        for repo, commit in self._source.commits.items():
            settings[f"commit of {repo}"] = commit
        return agree(self._ranks, memory, settings)

    def _plan_capacity(
        self,
        kernels: Kernels,
        checkpoint: Checkpoint,
        measured: _DryRun,
        memory: RankMemory,
        vision: VisionPlan | None,
        lora: LoraPlan,
    ) -> Capacity:
        """Rank 0 plans for all, as if it had the weights of the rank with the most. Adapters count as weights."""
        extra_bytes = memory.weight_bytes - measured.needs.weight_bytes + lora.nbytes

        def on_largest_rank(own: ModelNeeds) -> ModelNeeds:
            return replace(own, weight_bytes=own.weight_bytes + extra_bytes)

        def dry_run(quantization: str) -> ModelNeeds:
            return on_largest_rank(self._dry_run(kernels, checkpoint, quantization).needs)

        def plan() -> Capacity:
            planner = self._new_planner(kernels, memory)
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

    def _load(
        self, kernels: Kernels, checkpoint: Checkpoint, host_experts: _HostExperts, capacity: Capacity
    ) -> tuple[Decoder, Drafter | None, LiveParameters]:
        options = self._options
        ranks = self._ranks
        ranks.is_loading = True
        loader = OffloadLoader(
            kernels,
            checkpoint,
            options.quantization,
            options.kv_cache_dtype,
            ranks.parallel,
            host_kernels=host_experts.kernels,
            offloaded_layers=host_experts.layers,
        )
        model = self._family(self._config, loader)
        lister = ParameterLister()
        model_parameters = lister.list("model", model)
        built = self._drafter_choice.build(model, with_draft_head=capacity.has_draft_head)
        draft_model = built.drafter if built.drafter and built.drafter.has_draft_model else None
        parameters = LiveParameters(
            model_parameters, lister.list("draft_head", built.draft_head), lister.list("drafter", draft_model)
        )
        model.cache_spec = built.cache_spec  # the target's layers, and then the drafter's
        if not capacity.recycles_windows:
            model.cache_spec = model.cache_spec.without_windows()
        checkpoint.tensors.check_unchanged()
        ranks.is_loading = False

        ranks.check()
        return model, built.drafter, parameters

    def _load_vision(
        self, kernels: Kernels, model: Decoder, capacity: Capacity, vision: VisionPlan
    ) -> ImageEncoder | None:
        self._ranks.is_loading = True
        image_encoder = vision.load(kernels, model, capacity)
        self._ranks.is_loading = False
        return image_encoder

    def _describe_bits(
        self,
        checkpoint: Checkpoint,
        vision: VisionPlan | None,
        model: Decoder,
        kernels: Kernels,
        host_experts: _HostExperts,
    ) -> dict[str, object]:
        """Returns all that decides the contents of this rank's pages and state snapshots."""
        mmproj = vision.files.checkpoint if vision and self._source.gguf else None
        checkpoints = filter(None, [checkpoint, mmproj, self._drafter_choice.checkpoint])
        return {
            "model": describe_model(self._config, checkpoints),
            "options": describe_options(self._options),
            "back ends": describe_backends(filter(None, [kernels, host_experts.kernels])),
            "cache": model.cache_spec,
        }

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phase_seconds[phase] = time.perf_counter() - start


def _check_routed_experts(options: EngineOptions, model: Decoder) -> None:
    if options.enable_return_routed_experts and (not model.routers or options.cpu_moe_layers):
        raise LongstrideError("--enable-return-routed-experts needs a MoE model, and no --cpu-moe-layers; leave it out")
    if options.enable_return_routed_experts and model.parallel.ep_size > 1:
        raise LongstrideError("--enable-return-routed-experts does not work with --ep-size; leave one of them out")


def _model_dtype(config: ModelConfig, options: EngineOptions) -> torch.dtype:
    name: str = options.dtype
    if name == "auto":
        name = str(config.values.get("dtype") or config.values.get("torch_dtype"))
    dtype = DTYPES.get(name, torch.bfloat16)

    if options.kv_cache_dtype == "bf16" and dtype.itemsize != 2:
        raise LongstrideError(
            "--kv-cache-dtype bf16 needs a 16-bit model, and this one is float32; add --dtype bfloat16"
        )
    return dtype


def _avoid_uncapturable_collectives(
    options: EngineOptions, gpus: GpuPlatform, parallel: ParallelState, notice: Notice
) -> EngineOptions:
    """Keeps out of graphs the collectives that these GPUs cannot capture. No bit changes."""
    if options.enforce_eager:
        return options
    library = gpus.dist_backend.upper()
    if not gpus.captures_all_gather:
        notice("torch %s cannot capture %s; using --enforce-eager", torch.__version__, library)
        return replace(options, enforce_eager=True)

    if not gpus.captures_all_to_all:
        if parallel.dcp_size > 1 and parallel.dcp_comm_backend == "a2a":
            notice("%s's all-to-all is not captured; using --dcp-comm-backend ag_rs", library)
        parallel.allows_all_to_all = False
        parallel.dcp_comm_backend = "ag_rs"
    return options


@contextmanager
def _torch_threads(num_kernel_threads: int) -> Iterator[None]:
    """Limits torch's threads while loading, which is all that computes with torch, and puts back the caller's setting.

    It gets half as many as our kernels. Its threads spin between small operations, so one without a core stalls all.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, max(1, num_kernel_threads // 2)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not isinstance(error, torch.OutOfMemoryError) and not is_out_of_memory(error):
            raise
        raise LongstrideError(
            f"ran out of memory while starting; {ulimit_advice()}lower --mem-fraction-static or "
            "--chunked-prefill-size, or use --quantization"
        ) from None
