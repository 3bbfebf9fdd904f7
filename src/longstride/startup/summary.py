"""The lines that are logged once an engine has started."""

import logging
from dataclasses import replace

from longstride.config.options import EngineOptions
from longstride.errors import format_bytes
from longstride.startup.rank_setup import StartedRank

log = logging.getLogger("longstride")


def log_summary(model_name: str, options: EngineOptions, started: StartedRank) -> None:
    _log_model(model_name, options, started)
    _log_memory(started)
    _log_offload(options, started)
    _log_speculation(options, started)
    phases = [f"{phase} {seconds:.2f} s" for phase, seconds in started.phase_seconds.items()]
    log.info("start-up: %s", ", ".join(phases))


def _log_model(model_name: str, options: EngineOptions, started: StartedRank) -> None:
    capacity = started.runner.capacity
    device = started.backend_description
    if options.tp_size > 1:
        device += f", each of {options.tp_size} ranks (DCP {options.dcp_size})"
    formats = [weight_format.value for weight_format, _ in started.model.builder.loader.bytes_by_format.most_common()]
    has_fp8_cache = any(layer.scales for layer in started.model.cache_spec.kv)

    log.info(
        "%s on %s: %s of %s weights, context %d, %s of %d tokens, %d requests at once",
        model_name,
        device,
        format_bytes(started.total_weight_bytes),
        " + ".join(formats),
        capacity.max_model_len,
        "FP8 KV cache" if has_fp8_cache else "KV cache",
        capacity.kv_cache_tokens,
        capacity.max_running_requests,
    )


def _log_memory(started: StartedRank) -> None:
    capacity = started.runner.capacity
    kernels = started.runner.kernels
    spec = started.model.cache_spec
    page_bytes = kernels.page_size * spec.token_bytes(kernels.dtype)
    window_pool_bytes = capacity.num_windows * spec.window_bytes() + spec.step_bytes(capacity.max_batch_tokens)
    parts = {
        "weights": started.total_weight_bytes - started.host_expert_bytes,
        f"KV cache of {capacity.kv_cache_tokens} tokens": capacity.num_pages * page_bytes,
        f"states of {capacity.num_slots} requests": capacity.num_slots * spec.slot_bytes(),
        f"{capacity.num_windows} sliding windows": window_pool_bytes,
        f"{capacity.num_snapshots} states in the prefix cache": capacity.num_snapshots * spec.snapshot_bytes(),
        "the draft model's int4 LM head": started.draft_head_bytes,
        "the vision tower": started.vision_bytes,
        "LoRA adapters": started.lora_bytes,
        "experts on the host": started.host_expert_bytes,
    }
    sizes = [f"{format_bytes(num_bytes)} for {part}" for part, num_bytes in parts.items() if num_bytes]
    log.info("memory: %s", ", ".join(sizes))


def _log_offload(options: EngineOptions, started: StartedRank) -> None:
    transfers = started.transfers
    if transfers is None:
        return
    places = []
    layout = transfers.plan.host
    if layout:
        for_each = " for each rank" if options.tp_size > 1 else ""
        places.append(f"up to {format_bytes(layout.num_blocks * layout.block_bytes)} of host memory{for_each}")
    disk = transfers.worker.disk
    if disk:
        sizes = f"{format_bytes(disk.files.num_bytes)} of {format_bytes(disk.files.max_bytes)}"
        places.append(f"{options.prefix_cache_dir}, which holds {sizes}")
    log.info("prefix cache: also in %s", ", and in ".join(places))


def _log_speculation(options: EngineOptions, started: StartedRank) -> None:
    drafter = started.drafter
    if drafter is None:
        return
    spec = started.model.cache_spec
    draft_state_bytes = spec.slot_bytes() - replace(spec, max_drafts=0).slot_bytes()
    log.info(
        "speculation: %s with up to %d drafts, %s verify%s",
        drafter.algorithm,
        drafter.max_drafts,
        options.speculative_verify,
        f", {format_bytes(draft_state_bytes)} more state a request" if draft_state_bytes else "",
    )
