"""What every rank does to start: from a checkpoint to a model runner whose every tier is captured."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache, partial

import torch

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import open_checkpoint
from longstride.checkpoint.offload_loader import OffloadLoader
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.engine.capacity import Capacity
from longstride.engine.image_encoder import ImageEncoder
from longstride.engine.model_runner import ModelRunner
from longstride.engine.transfers import Transfers
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.kernels.select import select_kernels
from longstride.models.decoder import Decoder
from longstride.models.registry import find_family
from longstride.parallel.ranks import RankCoordinator
from longstride.platform.gpus import find_gpu_platform
from longstride.platform.memory import is_out_of_memory, ulimit_advice
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.drafters.select import DrafterChoice
from longstride.startup.capacity_plan import Notice
from longstride.startup.dry_run import DryRunner
from longstride.startup.expert_placement import ExpertPlacement, place_experts
from longstride.startup.fingerprint import describe_backends, describe_model, describe_options
from longstride.startup.lora_setup import plan_lora
from longstride.startup.offload_setup import check_cache_dir, start_offload
from longstride.startup.parallel_setup import avoid_uncapturable_collectives, set_up_peer_memory
from longstride.startup.parameters import ParameterLister
from longstride.startup.rank_planner import RankPlanner
from longstride.startup.residency import RankResidency
from longstride.startup.sampling_defaults import read_suppressed_tokens
from longstride.startup.vision_setup import VisionPlan, plan_vision
from longstride.startup.weight_updater import LiveParameters, WeightUpdater

log = logging.getLogger("longstride")

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
WORKER_MODULE = "longstride.startup.tp_worker_main"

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
        self._suppressed_token_ids = read_suppressed_tokens(config, source.read_json("generation_config.json"))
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
            options = avoid_uncapturable_collectives(options, gpus, ranks.parallel, self._notice)
        self._options = options

    def run(self, backend: Backend | None) -> StartedRank:
        options = self._options
        ranks = self._ranks
        with _torch_threads(self._num_threads), _explaining_out_of_memory():
            with self._timed("device"):
                kernels = self._new_kernels(backend)

            with self._timed("files"):
                dry_runner = self._new_dry_runner(kernels)
                planner = RankPlanner(self._source, dry_runner, ranks, self._notice)
                planner.check_before_download()
                checkpoint = open_checkpoint(self._source, self._config, options.load_format)
                # It finds a wrong tensor or a lack of memory before any time goes into reading.
                dry_run = dry_runner.run(checkpoint, options.quantization)
                ranks.parallel.check()
                num_moe_layers = len(dry_run.needs.expert_bytes)
                host_experts = place_experts(options, kernels, num_moe_layers, self._num_threads, self._notice)
                _check_routed_experts(options, dry_run.model, host_experts)
                vision = plan_vision(options, kernels, checkpoint, dry_run.model, self._notice)
                lora = plan_lora(options, kernels, dry_run.model)

            with self._timed("ranks"):
                work = {"model": self._source.name, "options": asdict(options), "commits": self._source.commits}
                ranks.connect(kernels.device, WORKER_MODULE, work)
                memory = planner.agree_on_memory(dry_run, host_experts, vision)
                set_up_peer_memory(options, kernels, ranks.parallel, self._notice)
                capacity = planner.plan_capacity(checkpoint, dry_run, memory, vision, lora)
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
                    suppressed_token_ids=self._suppressed_token_ids,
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
            backend_description=host_experts.describe_backends(kernels),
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

    def _new_dry_runner(self, kernels: Kernels) -> DryRunner:
        return DryRunner(
            config=self._config,
            options=self._options,
            kernels=kernels,
            parallel=self._ranks.parallel,
            drafter_choice=self._drafter_choice,
        )

    def _load(
        self, kernels: Kernels, checkpoint: Checkpoint, host_experts: ExpertPlacement, capacity: Capacity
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
        if capacity.num_windows == 0:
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
        host_experts: ExpertPlacement,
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


def _check_routed_experts(options: EngineOptions, model: Decoder, host_experts: ExpertPlacement) -> None:
    if options.enable_return_routed_experts and (not model.routers or host_experts.layers):
        raise LongstrideError("--enable-return-routed-experts needs a MoE model, and no --cpu-moe-layers; leave it out")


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
