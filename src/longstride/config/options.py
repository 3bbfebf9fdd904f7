"""The engine's options, defined once for every command and for `LLM`."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.config.peer_flags import SPELLINGS, find_peer_flag, opposite
from longstride.config.peer_spellings import json_object, own_value, speculation_options
from longstride.config.refusals import Refusals
from longstride.errors import LongstrideError

JsonOption = Mapping[str, Any] | None  # also given as text


def _option(
    default: Any, help: str, *, aliases: tuple[str, ...] = (), choices: tuple[str, ...] = (), allows_zero: bool = False
) -> Any:
    return field(
        default=default, metadata={"help": help, "aliases": aliases, "choices": choices, "allows_zero": allows_zero}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Each field is a flag and a keyword. Its metadata holds its help, other spellings and choices."""

    device: str = _option(
        "auto", "Where the model runs; auto takes a GPU if there is one.", choices=("auto", "cpu", "cuda", "xpu")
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
    revision: str | None = _option(None, "A hub model's branch, tag or commit. Default: main.")
    download_dir: str | None = _option(None, "Where hub models are kept. Default: the Hugging Face cache.")
    tokenizer_path: str | None = _option(
        None, "Another model whose tokenizer and chat template to use.", aliases=("tokenizer",)
    )
    json_model_override_args: Mapping[str, Any] | None = _option(
        None, "Changes to config.json.", aliases=("hf_overrides",)
    )
    sampling_defaults: str = _option(
        "model",
        "Whether sampling defaults to generation_config.json or to OpenAI's values.",
        aliases=("generation_config",),
        choices=("model", "openai"),
    )
    override_generation_config: Mapping[str, Any] | None = _option(
        None, "Changes to those defaults.", aliases=("preferred_sampling_params",)
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = _option(
        None, "Template variables that a request does not set."
    )
    random_seed: int | None = _option(
        None, "Makes the seeds of the requests that bring none, in their order. Default: fresh ones.", allows_zero=True
    )
    threads: int | None = _option(
        None, "CPU threads of a rank. Default: its share of the physical cores that it may use."
    )
    cpu_isa: str | None = _option(None, "The CPU kernels' instruction set, such as avx2. Default: the machine's best.")
    cpu_moe_layers: int = _option(
        0,
        "How many layers keep their routed experts in host memory and run them there.",
        aliases=("n_cpu_moe",),
        allows_zero=True,
    )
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
        "What drafts tokens; auto is the given drafter, else the checkpoint's own DSpark or MTP layers, else NGRAM.",
        aliases=("speculative_algo", "spec_method"),
        choices=("auto", "NONE", "NGRAM", "DFLASH", "DSPARK", "NEXTN"),
    )
    speculative_draft_model_path: str | None = _option(
        None, "A DFlash or DSpark drafter: a hub name or a folder.", aliases=("speculative_draft_model", "spec_model")
    )
    speculative_num_draft_tokens: int | None = _option(
        None,
        "The widest verify row, its anchor included. Default: the drafter's, and at least 16 with matches mixed in.",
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
    speculative_mix: str = _option(
        "ngram", "What replaces a learned drafter's guesses where it is surer.", choices=("ngram", "none")
    )
    speculative_config: Mapping[str, Any] | None = _option(
        None, "vLLM's JSON, with method, model, num_speculative_tokens and enable_adaptive_verification."
    )
    tp_size: int = _option(
        1, "The ranks that split heads and channels.", aliases=("tensor_parallel_size", "tensor_parallel", "tp")
    )
    dcp_size: int = _option(
        1, "How many of those also split the KV cache by position.", aliases=("decode_context_parallel_size",)
    )
    dcp_comm_backend: str = _option("a2a", "How they merge their attention.", choices=("a2a", "ag_rs"))
    watchdog_timeout: int = _option(120, "The seconds after which a silent or stuck rank stops them all.")
    reasoning_parser: str | None = _option(
        None, "How answers mark their reasoning. Default: as the chat template does."
    )
    tool_call_parser: str | None = _option(None, "How answers spell tool calls. Default: as the chat template does.")

    def __post_init__(self) -> None:
        """Refuses every wrong option at once. A refused one takes its default, so that the rest can be checked."""
        refusals = Refusals()
        for option in fields(self):
            given = getattr(self, option.name)
            self._set(option.name, option.default)
            with refusals.collect():
                self._set(option.name, _respelt(option, given))
        with refusals.collect():
            self._apply_speculative_config()
        with refusals.collect():
            self._resolve_eagle()
        for option in fields(self):
            wanted = _wanted(option, getattr(self, option.name))
            if wanted:
                refusals.add(f"{flag(option.name)} must be {wanted}, not {getattr(self, option.name)!r}")
                self._set(option.name, option.default)
        for check in (self._check_chain, self._check_draft_width, self._check_ranks):
            with refusals.collect():
                check()
        refusals.raise_if_any()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _apply_speculative_config(self) -> None:
        for name, value in speculation_options(self.speculative_config or {}).items():
            if getattr(self, name) not in (value, getattr(EngineOptions, name)):
                raise LongstrideError(f"--speculative-config contradicts {flag(name)}; give only one of them")
            self._set(name, value)
        self._set("speculative_config", None)

    def _resolve_eagle(self) -> None:
        algorithm = self.speculative_algorithm
        if algorithm == "EAGLE" and self.speculative_draft_model_path is None:
            self._set("speculative_algorithm", "NEXTN")  # SGLang drafts with an MTP layer by this name
        elif algorithm in ("EAGLE", "EAGLE3", "STANDALONE", "DRAFT_MODEL"):
            self._set("speculative_algorithm", "auto")
            raise LongstrideError(
                "only DFlash and DSpark drafters and a model's own MTP layer are implemented; "
                f"use DFLASH, DSPARK or NEXTN, not {algorithm!r}"
            )

    def _check_ranks(self) -> None:
        if self.tp_size % self.dcp_size:
            sizes = " or ".join(str(size) for size in range(1, min(self.tp_size, 1024) + 1) if self.tp_size % size == 0)
            raise LongstrideError(
                f"--dcp-size {self.dcp_size} does not divide --tp-size {self.tp_size}; use --dcp-size {sizes}, "
                f"or a --tp-size that is a multiple of {self.dcp_size}"
            )

    def _check_chain(self) -> None:
        if self.speculative_eagle_topk not in (None, 1):
            raise LongstrideError(
                f"--speculative-eagle-topk {self.speculative_eagle_topk} asks for a tree, and drafts are chains; use 1"
            )

    def _check_draft_width(self) -> None:
        width = self.speculative_num_draft_tokens
        if width and width - 1 != self.drafts:
            raise LongstrideError(
                f"--speculative-num-draft-tokens {width} and --speculative-num-steps {self.drafts} describe no chain, "
                "whose width is its steps plus one; give only one of them"
            )
        if width and not 1 < width <= MAX_VERIFY_WIDTH:
            raise LongstrideError(f"--speculative-num-draft-tokens must be from 2 to {MAX_VERIFY_WIDTH}, not {width}")
        if self.drafts and self.drafts >= MAX_VERIFY_WIDTH:
            raise LongstrideError(f"--speculative-num-steps must be below {MAX_VERIFY_WIDTH}, not {self.drafts}")

    @property
    def drafts(self) -> int | None:
        """The most drafts in a row, if the user says."""
        width = self.speculative_num_draft_tokens
        return self.speculative_num_steps or (width - 1 if width else None)

    def without_speculation(self) -> "EngineOptions":
        names = [option.name for option in fields(self) if option.name.startswith("speculative_")]
        unset = {name: getattr(EngineOptions, name) for name in names}
        unset["speculative_algorithm"] = "NONE"
        return replace(self, **unset)

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "EngineOptions":
        """Accepts every spelling, and treats the other servers' keywords as their flags are treated."""
        names = {
            flag(alias): option.name for option in fields(cls) for alias in (option.name, *option.metadata["aliases"])
        }
        values = {}
        refusals = Refusals()
        for keyword, value in keywords.items():
            name = flag(keyword)
            peer = find_peer_flag(name)
            if name in names:
                values[names[name]] = value
            elif SPELLINGS.get(name) in names:
                values[names[SPELLINGS[name]]] = value
            elif opposite(name) in names and isinstance(value, bool):
                values[names[opposite(name)]] = not value
            elif peer:
                with refusals.collect():
                    peer.settle(value if peer.name == name else value is False)
            else:
                nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0][2:].replace("-", "_")
                refusals.add(f"unknown option {keyword}; the nearest is {nearest}")
        with refusals.collect():
            options = cls(**values)
        refusals.raise_if_any()
        return options


def _respelt(option: Field[Any], given: object) -> Any:
    value = own_value(option.name, given)
    if option.type == JsonOption and value is not None:
        return json_object(flag(option.name), value)
    return value


def _wanted(option: Field[Any], value: object) -> str | None:
    """What an option's value should have been, or None if it is right."""
    choices = option.metadata["choices"]
    if option.type == JsonOption or (value is None and option.default is None):
        return None
    if choices:
        return None if value in choices else "one of " + ", ".join(choices)
    if option.type is bool:
        return None if isinstance(value, bool) else "true or false"
    if option.type == float | None:
        return None if isinstance(value, int | float) and 0 < value <= 1 else "above 0 and at most 1"
    if option.type == str | None:
        return None if isinstance(value, str | os.PathLike) else "a string"
    if option.metadata["allows_zero"]:
        return None if type(value) is int and value >= 0 else "0 or a positive integer"
    if option.type in (int, int | None):
        return None if _positive(value) else "a positive integer"
    return None if isinstance(value, Sequence) and all(map(_positive, value)) else "a list of positive integers"


def _positive(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
