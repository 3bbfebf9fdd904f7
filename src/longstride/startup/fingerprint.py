"""The fingerprint of a rank's cached bits: a digest of all that they depend on, other than a request's own key.

Files on disk are used only under the same fingerprint. It errs towards too much, which costs only hits.
"""

import json
import os
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, fields
from hashlib import file_digest, sha256
from pathlib import Path

import numpy as np
import torch
import xxhash

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.config.generation import ChatOptions, SamplingOptions
from longstride.config.lora import LoraOptions
from longstride.config.options import EngineOptions
from longstride.config.prefix_cache import PrefixCacheOptions
from longstride.config.rollouts import RolloutOptions
from longstride.config.scheduler import SchedulerOptions
from longstride.kernels.ops.core import Kernels
from longstride.platform.cores import count_usable_cores
from longstride.platform.user_cache import cache_folder, read_checked, write_checked

# A file's times have the clock's coarse steps, so one that has just changed could change again and keep them.
SETTLED_SECONDS = 2

# Every other option counts, and so does any new one.
_IRRELEVANT_TOPICS = (RolloutOptions, SchedulerOptions, PrefixCacheOptions, SamplingOptions, ChatOptions, LoraOptions)
_IRRELEVANT_OPTIONS = {
    "cpu_isa",  # the back end says which device and instruction set these two have chosen
    "device",
    "cudagraph_capture_sizes",
    "disable_custom_all_reduce",
    "enforce_eager",
    "runner",
    "threads",
    "watchdog_timeout",
    "speculative_verify",
    "download_dir",  # the files' contents count, and not where they are
    "revision",
    "speculative_draft_model_path",
}
_NATIVE_MODULE = "longstride.kernels.cpu._native"


def describe_model(config: ModelConfig, checkpoints: Iterable[Checkpoint]) -> dict[str, object]:
    """Describes the settings and weights of the target and its drafter. It reads each weight file the first time."""
    stored = []
    for checkpoint in checkpoints:
        weight_digests = _digest_files(checkpoint.tensors.paths())
        checkpoint.tensors.check_unchanged()
        stored.append({"weights": weight_digests, "quantization": checkpoint.quantization.settings.values})

    tokenizer = config.source.find("tokenizer.json", download=False) if config.source else None
    return {
        "config": config.values,
        "checkpoints": stored,
        "tokenizer": _digest_files([tokenizer] if tokenizer else []),  # Engram's tables are derived from it
    }


def describe_options(options: EngineOptions) -> dict[str, object]:
    irrelevant = _IRRELEVANT_OPTIONS | {field.name for topic in _IRRELEVANT_TOPICS for field in fields(topic)}
    return {name: value for name, value in asdict(options).items() if name not in irrelevant}


def describe_backends(backends: Iterable[Kernels]) -> dict[str, object]:
    """Describes the code that computes, and the hardware that it runs on."""
    return {
        "back ends": [[type(kernels).__name__, kernels.target, kernels.dtype] for kernels in backends],
        "source": _digest_source(),
        "torch": [torch.__version__, torch.version.cuda, torch.backends.cpu.get_cpu_capability()],
        "numpy": np.__version__,
        "triton": getattr(sys.modules.get("triton"), "__version__", None),
    }


def digest(description: object) -> bytes:
    return sha256(json.dumps(description, sort_keys=True, default=str).encode()).digest()


def _digest_source() -> str:
    """Covers the whole package, since its version number says nothing of a checkout's changes."""
    package = Path(__file__).parents[1]
    files = [file for file in sorted(package.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
    native_file = getattr(sys.modules.get(_NATIVE_MODULE), "__file__", None)
    if native_file:
        files.append(Path(native_file))

    checksum = xxhash.xxh3_128()
    for file in files:
        checksum.update(file.name.encode() + b"\0" + xxhash.xxh3_128_digest(file.read_bytes()))
    return checksum.hexdigest()


def _digest_files(files: list[Path]) -> list[str]:
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        return list(pool.map(_digest_file, sorted(files)))


def _digest_file(file: Path) -> str:
    """Returns a digest of the contents. It is remembered for as long as the file is the same one, and unchanged."""
    with file.open("rb", buffering=0) as stream:
        status = os.fstat(stream.fileno())
        identity = [file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        memo_file = cache_folder("digests") / digest(identity).hex()
        remembered = read_checked(memo_file)
        if remembered:
            return remembered.hex()

        is_settled = time.time() - status.st_ctime > SETTLED_SECONDS
        contents_digest = file_digest(stream, xxhash.xxh3_128).digest()
    if is_settled:
        write_checked(memo_file, contents_digest)
    return contents_digest.hex()
