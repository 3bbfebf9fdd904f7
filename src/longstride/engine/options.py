"""The engine's options, defined once for every command and for `LLM`."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from longstride.engine.peer_spellings import algorithm_name, read_speculative_config
from longstride.errors import LongstrideError
from longstride.speculation import MAX_WIDTH


def _option(default: Any, help: str, *, aliases: tuple[str, ...] = (), choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "aliases": aliases, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Each field is a flag and a keyword. Its metadata holds its help, other spellings and choices."""

    device: str = _option(
        "auto", "Where the model runs; auto takes a GPU if there is one.", choices=("auto", "cpu", "cuda")
    )
    dtype: str = _option(
        "auto",
        "The type of the weights and the KV cache; auto is the checkpoint's.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    quantization: str | None = _option(
        None, "Quantise the weights that the checkpoint has not.", choices=("int8", "int4", "fp8")
    )
    kv_cache_dtype: str = _option(
        "auto", "auto is the checkpoint's KV scheme, and without one --dtype.", choices=("auto", "bf16", "fp8_e4m3")
    )
    load_format: str = _option("auto", "dummy makes random weights from config.json alone.", choices=("auto", "dummy"))
    threads: int | None = _option(None, "CPU threads. Default: the physical cores that this process may use.")
    context_length: int | None = _option(
        None,
        "The most tokens in a prompt and its answer. Default: the model's, lowered to what fits.",
        aliases=("max_model_len",),
    )
    max_total_tokens: int | None = _option(None, "The KV cache's capacity in tokens. Default: what fits.")
    mem_fraction_static: float | None = _option(
        None,
        "The share of free memory that weights and caches may take. Default: 0.85, or more if they need it.",
        aliases=("gpu_memory_utilization",),
    )
    max_running_requests: int | None = _option(
        None, "The most requests that run at once. Default: 64, lowered to what fits.", aliases=("max_num_seqs",)
    )
    max_queued_requests: int = _option(4096, "The most requests that a server lets wait.")
    disable_radix_cache: bool = _option(False, "Keep no prefix cache.", aliases=("no_enable_prefix_caching",))
    chunked_prefill_size: int | None = _option(
        None, "The most tokens in one step. Default: chosen for the device.", aliases=("max_num_batched_tokens",)
    )
    enforce_eager: bool = _option(False, "Do not capture steps.", aliases=("disable_cuda_graph",))
    cudagraph_capture_sizes: Sequence[int] | None = _option(
        None, "The token tiers to capture, on any device. The largest step is always one."
    )
    speculative_algorithm: str = _option(
        "auto",
        "What drafts tokens; auto is the given drafter, else the checkpoint's MTP layer, else NGRAM.",
        aliases=("speculative_algo", "spec_method"),
        choices=("auto", "NONE", "NGRAM", "DFLASH", "DSPARK", "NEXTN"),
    )
    speculative_draft_model_path: str | None = _option(
        None, "A DFlash or DSpark drafter: a hub name or a folder.", aliases=("speculative_draft_model", "spec_model")
    )
    speculative_num_draft_tokens: int | None = _option(
        None,
        "The widest verify row, its anchor included. Default: the drafter's.",
        aliases=("speculative_dflash_block_size",),
    )
    speculative_num_steps: int | None = _option(
        None,
        "The same without the anchor.",
        aliases=("speculative_dspark_block_size", "spec_tokens"),
    )
    speculative_eagle_topk: int | None = _option(None, "Only 1: drafts are chains, not trees.")
    speculative_verify: str = _option(
        "adaptive", "Verify the drafts that pay, or all of them.", choices=("adaptive", "fixed")
    )
    speculative_config: str | None = _option(None, "vLLM's JSON, with method, model and num_speculative_tokens.")
    reasoning_parser: str | None = _option(
        None, "How answers mark their reasoning. Default: as the chat template does."
    )
    tool_call_parser: str | None = _option(None, "How answers spell tool calls. Default: as the chat template does.")

    def __post_init__(self) -> None:
        for name, value in read_speculative_config(self.speculative_config).items():
            if str(getattr(self, name)).upper() not in (str(value).upper(), str(getattr(EngineOptions, name)).upper()):
                raise LongstrideError(f"--speculative-config contradicts {flag(name)}; give only one of them")
            object.__setattr__(self, name, value)
        object.__setattr__(self, "speculative_algorithm", algorithm_name(self.speculative_algorithm))
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata["choices"]
            if value is None and option.default is None:
                continue
            if choices:
                valid, wanted = value in choices, "one of " + ", ".join(choices)
            elif option.type is bool:
                valid, wanted = isinstance(value, bool), "true or false"
            elif option.type == float | None:
                valid, wanted = isinstance(value, int | float) and 0 < value <= 1, "above 0 and at most 1"
            elif option.type == str | None:
                valid, wanted = isinstance(value, str | os.PathLike) or option.name == "speculative_config", "a string"
            elif option.type in (int, int | None):
                valid, wanted = _positive(value), "a positive integer"
            else:
                valid, wanted = (
                    isinstance(value, Sequence) and all(map(_positive, value)),
                    "a list of positive integers",
                )
            if not valid:
                raise LongstrideError(f"{flag(option.name)} must be {wanted}, not {value!r}")
        if self.speculative_eagle_topk not in (None, 1):
            raise LongstrideError(
                f"--speculative-eagle-topk {self.speculative_eagle_topk} asks for a tree, and drafts are chains; use 1"
            )
        width = self.speculative_num_draft_tokens
        if width and width - 1 != self.drafts:
            raise LongstrideError(
                f"--speculative-num-draft-tokens {width} and --speculative-num-steps {self.drafts} describe no chain, "
                "whose width is its steps plus one; give only one of them"
            )
        if width and not 1 < width <= MAX_WIDTH:
            raise LongstrideError(f"--speculative-num-draft-tokens must be from 2 to {MAX_WIDTH}, not {width}")
        if self.drafts and self.drafts >= MAX_WIDTH:
            raise LongstrideError(f"--speculative-num-steps must be below {MAX_WIDTH}, not {self.drafts}")

    @property
    def drafts(self) -> int | None:
        """The most drafts in a row, if the user says."""
        width = self.speculative_num_draft_tokens
        return self.speculative_num_steps or (width - 1 if width else None)

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "EngineOptions":
        """Accepts every spelling."""
        names = {alias: option.name for option in fields(cls) for alias in (option.name, *option.metadata["aliases"])}
        for keyword in keywords.keys() - names:
            nearest = difflib.get_close_matches(keyword, names, n=1, cutoff=0)[0]
            raise LongstrideError(f"unknown option {keyword}; the nearest is {nearest}")
        return cls(**{names[keyword]: value for keyword, value in keywords.items()})


def _positive(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
