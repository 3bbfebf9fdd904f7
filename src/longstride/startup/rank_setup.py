"""From a checkpoint to a runner whose every tier is captured."""

import json
import logging
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, replace
from typing import NamedTuple

import torch

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import open_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.checkpoint.split import SplitLoader
from longstride.config.options import EngineOptions, flag
from longstride.engine.capacity import Capacity, Notice, memory_summary, size
from longstride.engine.model_runner import ModelRunner
from longstride.errors import LongstrideError
from longstride.kernels.offload import Offloading, host_layers
from longstride.kernels.ops.core import Kernels
from longstride.kernels.select import cpu_kernels, select_kernels
from longstride.models.decoder import Decoder
from longstride.models.registry import find_family
from longstride.models.unsupported import refuse_unsupported
from longstride.parallel.launch import Place
from longstride.parallel.links import Link
from longstride.parallel.ranks import Ranks
from longstride.parallel.state import ParallelState
from longstride.platform.gpus import GpuPlatform, find_gpu_platform
from longstride.platform.memory import host_memory, is_out_of_memory, ulimit_advice
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.drafters.select import DrafterChoice
from longstride.startup.memory_plan import Needs, Room

log = logging.getLogger("longstride")

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Backend = Callable[[torch.dtype], Kernels]


class Started(NamedTuple):
    model: Decoder
    drafter: Drafter | None
    weight_bytes: int
    capacity: Capacity
    runner: ModelRunner


def new_ranks(options: EngineOptions, place: Place, link: Link | None = None) -> Ranks:
    shard = ParallelState(place.rank, options.tp_size, options.dcp_size, options.dcp_comm_backend)
    return Ranks(shard, place, options.watchdog_timeout, link)


def start_rank(
    source: ModelSource, config: ModelConfig, options: EngineOptions, backend: Backend | None, ranks: Ranks
) -> Started:
    """Every rank calls it."""
    family = find_family(config)
    stored = config.values.get("dtype") or config.values.get("torch_dtype")
    dtype = DTYPES.get(str(stored) if options.dtype == "auto" else options.dtype, torch.bfloat16)
    if options.kv_cache_dtype == "bf16" and dtype.itemsize != 2:
        raise LongstrideError(
            "--kv-cache-dtype bf16 needs a 16-bit model, and this one is float32; add --dtype bfloat16"
        )
    drafting = (options.speculative_algorithm, options.speculative_draft_model_path, options.drafts)
    choice = DrafterChoice(config, *drafting, options.load_format, mixed=options.speculative_mix == "ngram")
    phases: dict[str, float] = {}

    cores = ranks.claim_device(gpus := find_gpu_platform(options.device))
    if gpus and options.tp_size > 1:
        options = _capturable(options, gpus, ranks.parallel)

    with _torch_threads(threads := options.threads or cores), _explaining_out_of_memory():
        with _timed(phases, "device"):
            kernels = backend(dtype) if backend else select_kernels(options.device, dtype, threads, options.cpu_isa)
        with _timed(phases, "files"):
            checkpoint = open_checkpoint(source, config, options.load_format)
            loading = (options.kv_cache_dtype, ranks.parallel)

            def outline(quantization: str | None) -> tuple[Needs, Drafter | None, int]:
                loader = SplitLoader(kernels, checkpoint, quantization, *loading, dry=True)
                model = family(config, loader)
                refuse_unsupported(config)
                loader.checkpoint.check()
                target_bytes = loader.nbytes
                drafter, drafter_bytes, model.cache_spec = choice.build(model)
                drafts = drafter.num_drafts if drafter and drafter.has_draft_model else 0
                needs = Needs(
                    target_bytes + drafter_bytes, loader.routed, model.cache_spec, model.max_model_len, drafts
                )
                return needs, drafter, target_bytes

            # A dry run finds a wrong tensor or a lack of memory before any time goes into reading.
            needs, drafter, target_bytes = outline(options.quantization)
            ranks.parallel.check()
            layers = _host_layers(
                options, kernels, len(needs.routed), log.debug if ranks.parallel.rank else log.warning
            )
            host = cpu_kernels(dtype, threads, options.cpu_isa, ", which --cpu-moe-layers needs,") if layers else None
            if host:
                kernels.name += f" with the experts of {len(layers)} layer{'s' * (len(layers) > 1)} on {host.name}"
                kernels.threads = host.threads
        with _timed(phases, "ranks"):
            work = {"model": source.name, "options": asdict(options), "commits": source.commits}
            ranks.connect(kernels.device, "longstride.startup.tp_worker", work)
            host_free = host_memory(ranks.place.local_size).free
            free = kernels.memory(ranks.place.local_size).free
            own = (needs.weights, free, host_free)
            common = _common(options, kernels, config, drafter)
            common["host experts"] = f"{len(layers)} layers on {host.target}" if host else "none"
            common |= {f"commit of {repo}": commit for repo, commit in source.commits.items()}
            weights, free, host_free = _agree(ranks, *own, common)
            room, more = Room(kernels, free, host_free if isinstance(kernels, Offloading) else None), weights - own[0]
            plan = (options, needs.plus(more), lambda quantization: outline(quantization)[0].plus(more))
            capacity = Capacity(*ranks.broadcast(lambda: astuple(room.fit(*plan))))
        with _timed(phases, "weights"):
            ranks.loading = True
            loader = SplitLoader(kernels, checkpoint, options.quantization, *loading, host=host, layers=layers)
            model = family(config, loader)
            drafter, _, model.cache_spec = choice.build(model)
            checkpoint.tensors.check_unchanged()
            ranks.loading = False
            ranks.check()
        with _timed(phases, "compile and capture"):
            runner = ModelRunner(kernels, model, drafter, capacity, options.enforce_eager, ranks)
            ranks.ready()
    if ranks.parallel.rank:
        return Started(model, drafter, target_bytes, capacity, runner)

    log.info(
        "%s on %s: %s of %s weights, context %d, %sKV cache of %d tokens, %d requests at once",
        source.name,
        kernels.name + (f", each of {options.tp_size} ranks (DCP {options.dcp_size})" if options.tp_size > 1 else ""),
        size(weights),
        " + ".join(format.value for format, _ in model.build.loader.formats.most_common()),
        capacity.max_model_len,
        "FP8 " if any(scales for *_, scales in model.cache_spec.kv) else "",
        capacity.cache_tokens,
        capacity.num_slots,
    )
    apart = sum(needs.routed[layer] for layer in layers)
    log.info("memory: %s", memory_summary(capacity, model.cache_spec, kernels, weights - apart, apart))
    if drafter:
        held = model.cache_spec.slot_bytes() - replace(model.cache_spec, max_drafts=0).slot_bytes()
        log.info(
            "speculation: %s with up to %d drafts, %s verify%s",
            drafter.algorithm,
            drafter.max_drafts,
            options.speculative_verify,
            f", {size(held)} more state a request" if held else "",
        )
    log.info("start-up: %s", ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in phases.items()))
    return Started(model, drafter, target_bytes, capacity, runner)


def _host_layers(options: EngineOptions, kernels: Kernels, most: int, notice: Notice) -> list[int]:
    """Which layers, among those that have routed experts, keep them on the host."""
    if not (asked := options.cpu_moe_layers):
        return []
    if not most or not isinstance(kernels, Offloading):
        notice(
            "--cpu-moe-layers is ignored: %s", "the whole model is on the CPU" if most else "the model has no experts"
        )
        return []
    if asked > most:
        notice("--cpu-moe-layers lowered to %d, which is every layer that has experts", most)
    return host_layers(most, asked)


def _capturable(options: EngineOptions, gpus: GpuPlatform, shard: ParallelState) -> EngineOptions:
    """Keeps out of graphs the exchanges that these cards cannot record. No bit changes."""
    notice, library = log.warning if shard.rank == 0 else log.debug, gpus.collectives.upper()
    if not options.enforce_eager and not gpus.captures_all_gather:
        notice("torch %s cannot capture %s; using --enforce-eager", torch.__version__, library)
        return replace(options, enforce_eager=True)
    if not options.enforce_eager and not gpus.captures_all_to_all:
        if shard.dcp_size > 1 and shard.dcp_comm_backend == "a2a":
            notice("%s's all-to-all is not captured; using --dcp-comm-backend ag_rs", library)
        shard.all_to_all, shard.dcp_comm_backend = False, "ag_rs"
    return options


def _common(options: EngineOptions, kernels: Kernels, config: ModelConfig, drafter: Drafter | None) -> dict[str, str]:
    """What all ranks must share, since each samples for itself and must draw the same tokens."""
    names = ("quantization", "kv_cache_dtype", "load_format", "dcp_size", "dcp_comm_backend", "enforce_eager")
    return {flag(name): str(getattr(options, name)) for name in names} | {
        "device": f"{kernels.device.type} ({kernels.target})",
        "--dtype": str(kernels.dtype),
        "drafter": f"{drafter.algorithm} of {drafter.num_drafts} to {drafter.max_drafts}" if drafter else "none",
        "checksum of config.json": f"{zlib.crc32(json.dumps(config.values, sort_keys=True).encode()):08x}",
    }


def _agree(ranks: Ranks, weights: int, free: int, host: int, common: dict[str, str]) -> tuple[int, int, int]:
    """On rank 0, the most weights and the least free memory of any rank, on its device and on its host."""
    for rank, (other_weights, other_free, other_host, others) in enumerate(ranks.gather((weights, free, host, common))):
        weights, free, host = max(weights, other_weights), min(free, other_free), min(host, other_host)
        for name, value in common.items():
            if others.get(name, value) != value:  # a host may have its own copy in a folder
                raise LongstrideError(
                    f"rank {rank}'s {name} is {others[name]}, and rank 0's is {value}; make them equal"
                )
    return weights, free, host


@contextmanager
def _timed(phases: dict[str, float], phase: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    phases[phase] = time.perf_counter() - began


@contextmanager
def _torch_threads(ours: int) -> Iterator[None]:
    """Only loading computes with torch, so the caller's setting is put back.

    It gets half as many as our kernels. Its threads spin between small operations, so one without a core stalls all.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, max(1, ours // 2)))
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
