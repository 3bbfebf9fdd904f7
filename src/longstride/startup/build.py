"""Builds an engine from its parts, on rank 0."""

import logging
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.source import ModelSource
from longstride.config.kv_events import parse_kv_events_config
from longstride.config.options import EngineOptions
from longstride.engine.engine import Engine
from longstride.engine.in_process_client import InProcessClient
from longstride.engine.protocol import ConstraintFactory, EngineClient, EngineInfo
from longstride.engine.speculator import Speculator
from longstride.errors import LongstrideError
from longstride.parallel.launch import find_rank_placement
from longstride.parallel.ranks import RankCoordinator
from longstride.platform.replica import this_replica
from longstride.speculation.policy.cost_model import CostModel
from longstride.speculation.policy.policy import SpeculationPolicy
from longstride.startup.lora_setup import describe_lora_support
from longstride.startup.parallel_setup import new_ranks
from longstride.startup.rank_setup import Backend, StartedRank, start_rank
from longstride.startup.sampling_defaults import SamplingDefaults, read_sampling_defaults
from longstride.startup.summary import log_summary

if TYPE_CHECKING:
    from longstride.engine.kv_events.publisher import KVEventPublisher

log = logging.getLogger("longstride")

# Makes the constraint factory for a vocabulary's size, which is known only once the model is built.
NewConstraintFactory = Callable[[int], ConstraintFactory]


def start_in_process(
    source: ModelSource, options: EngineOptions, new_constraint_factory: NewConstraintFactory
) -> EngineClient:
    """Builds an engine in this process, and returns its client."""
    return InProcessClient(build_engine(source, options, new_constraint_factory))


def build_engine(
    source: ModelSource,
    options: EngineOptions,
    new_constraint_factory: NewConstraintFactory | None = None,
    *,
    backend: Backend | None = None,
    ranks: RankCoordinator | None = None,
) -> Engine:
    """Loads a model and captures its steps. Under torchrun, the other ranks call `run_if_tp_worker` in its place.

    Without a constraint factory, the engine takes no grammar and no token limits. `backend` and `ranks` replace those
    that the options choose.
    """
    config = ModelConfig.read(source)
    defaults = read_sampling_defaults(config.values, source.read_json("generation_config.json"))
    ranks = ranks or new_ranks(options, find_rank_placement(options.tp_size))
    if ranks.parallel.rank != 0:
        raise LongstrideError(f"only rank 0 has an engine, and this is rank {ranks.parallel.rank}; run it on one rank")

    kv_events = _start_kv_events(options)  # first, so that a port in use costs no load
    try:
        with ranks.collective_work(is_step=False):
            started = start_rank(source, config, options, backend, ranks)
        log_summary(source.name, options, started)

        info = _engine_info(started, defaults, ranks)
        return Engine(
            info=info,
            options=options,
            model=started.model,
            weight_bytes=started.target_weight_bytes,
            runner=started.runner,
            ranks=ranks,
            transfers=started.transfers,
            speculator=_new_speculator(started, config, options),
            constraint_factory=new_constraint_factory(info.vocab_size) if new_constraint_factory else None,
            kv_events=kv_events,
            residency=started.residency,
        )
    except BaseException:
        ranks.close()
        if kv_events:
            kv_events.close()
        raise


def _start_kv_events(options: EngineOptions) -> "KVEventPublisher | None":
    config = parse_kv_events_config(options.kv_events_config)
    if config is None:
        return None

    from longstride.engine.kv_events.publisher import KVEventPublisher  # no other engine needs ZeroMQ

    publisher = KVEventPublisher(config, this_replica().dp_rank)
    log.info("KV events, with the tokens of unsalted requests: %s", publisher.endpoint)
    return publisher


def _engine_info(started: StartedRank, defaults: SamplingDefaults, ranks: RankCoordinator) -> EngineInfo:
    capacity = started.runner.capacity
    kernels = started.runner.kernels
    drafter = started.drafter
    image_encoder = started.runner.image_encoder
    experts = started.runner.routed_experts
    return EngineInfo(
        vocab_size=started.model.vocab_size,
        max_model_len=capacity.max_model_len,
        sampling_defaults=defaults.sampling,
        eos_token_ids=defaults.eos_token_ids,
        max_running_requests=capacity.max_running_requests,
        max_batch_tokens=capacity.max_batch_tokens,
        kv_cache_tokens=capacity.kv_cache_tokens,
        page_size=capacity.page_size,
        has_recurrent_state=bool(started.model.cache_spec.states),
        device_type=kernels.device.type,
        num_cpu_threads=started.num_cpu_threads * ranks.placement.local_world_size,
        speculative_algorithm=drafter.algorithm if drafter else None,
        max_drafts=drafter.max_drafts if drafter else 0,
        vision=image_encoder.info if image_encoder else None,
        lora=describe_lora_support(started.model, capacity),
        embedding_size=started.model.builder.hidden_size if started.model.is_embedding_model else None,
        routed_experts_shape=None if experts is None else (experts.shape[0], experts.shape[2]),
    )


def _new_speculator(started: StartedRank, config: ModelConfig, options: EngineOptions) -> Speculator | None:
    drafter = started.drafter
    if drafter is None:
        return None

    # Step costs are stored between runs, under a key that holds all that they depend on.
    kernels = started.runner.kernels
    machine = (platform.node(), started.backend_description, kernels.dtype, options.enforce_eager)
    drafting = (drafter.algorithm, drafter.num_drafts, str(options.speculative_draft_model_path))
    draft_formats = (options.speculative_draft_model_quantization, started.runner.capacity.has_draft_head)
    layout = (
        started.runner.capacity.tiers,
        options.tp_size,
        options.dcp_size,
        options.ep_size,
        options.dcp_comm_backend,
    )
    cost_key = repr((machine, config.values, options.quantization, drafting, draft_formats, layout))

    policy = SpeculationPolicy(
        CostModel(cost_key),
        adaptive=options.speculative_verify == "adaptive",
        runs_ahead=kernels.max_batches_in_flight > 1,
    )
    return Speculator(drafter, policy, started.runner.capacity)
