"""The boundary between the front end and the engine: plain messages, and the client that carries them.

Every message can be encoded with `msgspec.msgpack`, so an engine may run in this process or in another. Neither side
changes a message once it is sent. The front end validates each request against `EngineInfo`, and the engine trusts it.
"""

from array import array
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from longstride.errors import GenerationError, LongstrideError, RequestError

# Requests.


def pack_token_ids(token_ids: Sequence[int]) -> bytes:
    """Returns them as int32. Unlike a list, this is copied at memory speed, and no garbage collection walks it."""
    return array("i", token_ids).tobytes()


def unpack_token_ids(packed: bytes) -> Sequence[int]:
    """Returns a view, which copies nothing."""
    return memoryview(packed).cast("i")


class SamplingSpec(Struct, frozen=True, kw_only=True):
    """How a request samples. Every default is resolved, and every value is in the sampler's range."""

    seed: int  # from 0 to 2**64 - 1
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int = 0  # how many of the latest tokens the penalties count; 0 is no window
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each output token's logprob
    prompt_logprobs: int | None = None  # the same for each prompt token after the first
    processed_logprobs: bool = False  # whether an output's logprobs follow the penalties, temperature and filters


class ReasoningState(StrEnum):
    """Whether an output is inside its reasoning."""

    UNDECIDED = "undecided"  # the model reasons if its output begins with <think>
    OPEN = "open"
    CLOSED = "closed"


class GrammarSpec(Struct, frozen=True):
    """Describes the grammars and the reasoning budget of one output.

    Each grammar is text in llguidance's dialect of Lark, which the front end has already compiled once to check it.
    Where a grammar is None, that stretch of the output is free.
    """

    reasoning_state: ReasoningState  # before the output's first token
    start_grammar: str | None
    after_reasoning_grammar: str | None
    tool_call_grammar: str | None  # it starts after each of `tool_call_markers` in free text
    tool_call_markers: tuple[str, ...]
    reasoning_budget: int | None  # in tokens
    reasoning_end_tokens: tuple[int, ...]  # these are forced once the budget is spent
    reasoning_start_marker: str
    reasoning_end_marker: str


class TokenLimitSpec(Struct, frozen=True, kw_only=True):
    """A request's `allowed_token_ids`, `bad_words` and `min_tokens`."""

    packed_allowed_token_ids: bytes = b""
    bad_words: tuple[str, ...] = ()
    min_tokens: int = 0
    eos_token_ids: frozenset[int] = frozenset()  # `min_tokens` bans them even where they are not stop tokens


class ImageInput(Struct, frozen=True, kw_only=True):
    """One input of the vision tower, and the consecutive prompt tokens whose embeddings its output replaces.

    A model that splits a picture into tiles gets one of these for each tile.
    """

    digest: bytes  # a SHA-256 that stands for all the fields below `start`; the caches trust it
    start: int  # the position of its first token, which is never the prompt's first
    num_tokens: int  # (height / `VisionInfo.token_size`) * (width / `VisionInfo.token_size`)
    height: int  # in pixels, after resizing
    width: int
    pixels: bytes  # uint8 [height, width, RGB], as Pillow's `tobytes` gives them
    mean: tuple[float, float, float]  # the tower reads (pixel / 255 - mean) / std
    std: tuple[float, float, float]

    @property
    def end(self) -> int:
        return self.start + self.num_tokens


LoraType = Literal["F32", "F16", "BF16"]  # as safetensors names them


class LoraMatrix(Struct, frozen=True):
    """One of an adapter's matrices, row-major and as it was stored."""

    dtype: LoraType
    data: bytearray  # which nobody changes; torch takes no read-only buffer


class LoraModule(Struct, frozen=True, kw_only=True):
    """What an adapter adds to one linear layer: scale * B @ A."""

    rank: int
    scale: float
    a: LoraMatrix  # [rank, in_features]
    b: LoraMatrix  # [out_features, rank]


class LoraAdapter(Struct, frozen=True, kw_only=True, weakref=True):
    """An adapter that the front end has checked against `LoraInfo`. The engine knows it by its content alone."""

    digest: bytes  # a SHA-256 that stands for `modules`; the caches trust it
    modules: dict[str, LoraModule]  # by the names of `LoraInfo.modules`

    def __repr__(self) -> str:
        return f"LoraAdapter({self.digest.hex()})"


class EngineRequest(Struct, frozen=True, kw_only=True):
    """One completion to generate. A request with `n` choices is `n` of these."""

    request_id: int  # never used twice with one engine
    packed_prompt: bytes
    max_tokens: int  # at least 1; with the prompt, at most `EngineInfo.max_model_len`
    sampling: SamplingSpec
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    grammar: GrammarSpec | None = None
    token_limits: TokenLimitSpec | None = None
    priority: int | None = None  # as the client gave it; the engine's options say which sign is urgent
    group_id: int | None = None  # the id of its API call's first request; a group shares its turns and slots
    images: tuple[ImageInput, ...] = ()  # in the prompt's order, with no overlap; only if the engine has a tower
    lora: LoraAdapter | None = None
    packed_forced_output: bytes = b""  # if given, `max_tokens` tokens that are scored in place of sampled ones
    returns_routed_experts: bool = False  # only if `EngineInfo.routed_experts_shape` is set

    @property
    def prompt_token_ids(self) -> Sequence[int]:
        return unpack_token_ids(self.packed_prompt)


# Controls, which act between two steps.


class Pause(Struct, frozen=True, tag=True):
    """Takes no step until `Resume`. Requests are still queued and aborted."""


class Resume(Struct, frozen=True, tag=True):
    """Ends a pause."""


class UpdateWeights(Struct, frozen=True, tag=True):
    """Replaces every weight, or none. Open requests are then computed again, and keep the tokens that they have."""

    path: str | None = None  # of a model
    tensors: Any = None  # without a path, a state dict, which only an engine in this process takes


class Sleep(Struct, frozen=True, tag=True):
    """Frees the caches and the captured steps, and moves the weights off a GPU. No step runs until `WakeUp`."""


class WakeUp(Struct, frozen=True, tag=True):
    """Ends a sleep."""

    weights_only: bool = False  # the weights come back, so that they can be updated, and the engine sleeps on


Control = Pause | Resume | UpdateWeights | Sleep | WakeUp


# Outputs.

FinishReason = Literal["stop", "length", "error"]


class TokenLogprobs(NamedTuple):
    """A token's log-probability, with those of the likeliest tokens at its position."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # token ids and logprobs, best first


class ErrorCode(StrEnum):
    """Why the engine failed a request."""

    CONSTRAINT = "constraint"  # its grammar or token limits could not be enforced, or left no token
    NON_FINITE_LOGITS = "non_finite_logits"
    INTERRUPTED = "interrupted"  # an exception left the engine while the request was open
    INTERNAL = "internal"  # building its constraints raised an unexpected exception
    REPLICA_LOST = "replica_lost"  # its engine, one of several, has stopped


class EngineError(Struct, frozen=True):
    """The failure of one request. No other request is affected by it."""

    code: ErrorCode
    message: str

    def to_exception(self) -> LongstrideError:
        """Returns a `RequestError` if the request is at fault, and otherwise a `GenerationError`."""
        if self.code is ErrorCode.CONSTRAINT:
            return RequestError(self.message)
        return GenerationError(self.message)


class PrefillReport(Struct, frozen=True):
    """What is known about a request once its prompt is computed."""

    num_cached_tokens: int  # of the prompt, found in the prefix cache
    queue_seconds: float  # from `add` until it was first scheduled
    prompt_logprobs: list[TokenLogprobs]  # empty unless they were asked for


class EngineOutput(Struct, array_like=True):
    """What one step gave one request: at least one token, an error, tokens and then an error, or its embedding."""

    request_id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None  # one for each token, if they were asked for
    prefill: PrefillReport | None = None  # comes with the request's first token
    finish_reason: FinishReason | None = None  # set on its last output; after "stop" the last token is a stop token
    error: EngineError | None = None  # set if and only if the reason is "error"
    routed_experts: bytes = b""  # if asked for: int32 [tokens, layers, top_k], of those since the last but the newest
    embedding: bytes = b""  # float32; an embedding model's only output has this in place of a token


# The engine's state.


class VisionInfo(Struct, frozen=True, kw_only=True):
    """What an engine's vision tower takes."""

    family: Literal["qwen3_5", "glm4v", "idefics3"]  # it decides how a picture is resized and written into a prompt
    image_token_id: int
    token_size: int  # one token covers a square of this many pixels a side, and an input's sides are multiples of it
    max_image_tokens: int  # of one input; memory is set aside for that many
    tile_size: int | None = None  # if set, every input is a square of this many pixels a side
    preprocessor_config: dict[str, Any] = {}  # for a model that has no file of that name


class ModuleShape(NamedTuple):
    out_features: int
    in_features: int


class LoraInfo(Struct, frozen=True, kw_only=True):
    """Which adapters an engine takes."""

    max_loras: int  # in one step
    max_rank: int
    modules: dict[str, ModuleShape]  # the linear layers that it can adapt, by their names in the checkpoint


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What is fixed once an engine has started."""

    vocab_size: int
    max_model_len: int
    sampling_defaults: dict[str, int | float | None]  # the model's, by the names of `SamplingParams`' fields
    eos_token_ids: frozenset[int]  # those that config.json and generation_config.json name

    max_running_requests: int
    max_batch_tokens: int
    kv_cache_tokens: int
    page_size: int  # in tokens
    has_recurrent_state: bool

    device_type: str  # torch's name for it, such as "cpu" or "cuda"
    num_cpu_threads: int  # that a step keeps busy on this host, over all its ranks

    speculative_algorithm: str | None  # None without speculation
    max_drafts: int  # the most draft tokens that one request verifies in a step

    vision: VisionInfo | None = None  # None if the engine has no vision tower, and so takes no images
    lora: LoraInfo | None = None  # None if it takes no adapters
    routed_experts_shape: tuple[int, int] | None = None  # MoE layers and top_k; None if it does not report experts
    embedding_size: int | None = None  # if set, every request gets an embedding, and its `max_tokens` is 1
    dp_size: int = 1  # the replicas behind the client; the sizes above that can add up are their sums


class Stats(Struct, kw_only=True):
    """What the engine holds and has done, for metrics and logs."""

    # Now.
    num_running: int = 0
    num_waiting: int = 0
    num_waiting_tokens: int = 0  # in the prompts of the requests in the queue
    num_free_slots: int = 0
    num_used_tokens: int = 0  # in the pages of running requests
    num_evictable_tokens: int = 0  # in the pages that only the prefix cache holds
    window_usage: float = 0.0  # the fraction of the sliding-window layers' pool that running requests hold
    num_snapshots: int = 0  # recurrent states in the prefix cache
    host_cache_bytes: int = 0  # on rank 0
    disk_cache_bytes: int = 0  # in its folder, whichever rank or server wrote them
    control_error: str | None = None  # why the latest `Control` was refused

    # Since the start.
    num_prompt_tokens: int = 0
    num_prefix_hit_tokens: int = 0  # prompt tokens that came from the prefix cache
    num_host_hit_tokens: int = 0  # the part of those that was loaded from the host cache
    num_disk_hit_tokens: int = 0  # the part whose load read the disk
    num_failed_loads: int = 0  # that hung, or met a missing or damaged file
    num_generated_tokens: int = 0
    num_preemptions: int = 0
    num_non_finite_requests: int = 0  # that failed because their logits were NaN or infinite
    num_verifies: int = 0  # rows with draft tokens
    num_draft_tokens: int = 0
    num_accepted_by_position: list[int] = []  # `max_drafts` long
    num_spec_rounds: int = 0  # decode rows, with draft tokens or without, in an engine that speculates
    num_spec_tokens: int = 0  # the tokens that those rows gave

    by_replica: dict[int, "Stats"] = {}  # those of the live replicas by DP rank, if the above are totals

    def kv_cache_usage(self, kv_cache_tokens: int) -> float:
        """Returns the fraction that running requests hold of the pages, or of the windows if those are fuller."""
        return max(self.num_used_tokens / kv_cache_tokens, self.window_usage)

    def of_each_replica(self) -> dict[int, "Stats"]:
        return self.by_replica or {0: self}


class EngineClient(Protocol):
    """The front end's only way to an engine. One thread at a time drives it; any may use `info` and `stats`."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def busy(self) -> bool:
        """Whether `outputs` should be called again, because a request is open or a step is in flight."""

    def add(self, request: EngineRequest) -> None:
        """Queues a request. Unless it is aborted, its last output has a finish reason."""

    def abort(self, request_id: int) -> None:
        """Ends a request with no last output, and ignores an id that is not open. Outputs on their way may arrive."""

    def abort_all(self) -> None: ...

    def outputs(self) -> list[EngineOutput]:
        """Returns the next outputs, in order for each request. It waits about one step, and may return none."""

    def run_idle_step(self) -> bool:
        """Lends this thread to one short step of idle prefill. Returns False if the engine has no use for it."""

    def stats(self) -> Stats: ...

    def flush_cache(self) -> None:
        """Forgets every cached prefix. Running requests are not disturbed."""

    def control(self, command: Control) -> None:
        """Sends a command. Once the engine has run it, `Stats.control_error` says whether it was refused."""

    def check_health(self) -> None:
        """Raises a `LongstrideError` if the engine has stopped, as it does when it loses a rank."""

    def on_failure(self, callback: Callable[[], object]) -> None:
        """Has `callback` called, on any thread, if the engine stops between calls. `check_health` then raises."""

    def close(self) -> None:
        """Stops the engine and frees its weights and caches."""


# Constraints. They run on the engine's side and are never sent. The engine knows no text, so it is given a factory.

# One bit for each token id, in int32 words, with at least one bit set. None allows every token.
TokenBitmask = NDArray[np.int32] | None


class GrammarMatcher(Protocol):
    """Follows one request's output through its grammar. What it allows must depend on the output's tokens alone.

    A `RequestError` from either method fails that request and no other.
    """

    def allowed(self, drafts: Sequence[int]) -> list[TokenBitmask]:
        """Returns the tokens that may come next, and then those that may follow each draft token. It changes nothing.

        The list stops before the first draft token that is not allowed, or sooner, and has at least one entry.
        """

    def advance(self, token: int) -> None:
        """Takes the output's next token. It is not called for the token that ends the output."""


class TokenLimits(Protocol):
    """Bans tokens by the output's length and its latest tokens. It keeps no state, so requests may share it."""

    lookback: int  # how many of the latest output tokens it needs to see

    def applies(self, output_length: int) -> bool:
        """Returns whether it may ban a token once the output is this long, or longer."""

    def narrow(
        self, bitmasks: Sequence[TokenBitmask], output_length: int, latest: Sequence[int], drafts: Sequence[int]
    ) -> list[TokenBitmask]:
        """Narrows a grammar's bitmasks, and cuts them as a grammar does. Raises `RequestError` if no token is left."""


class Constraints(NamedTuple):
    """What limits the tokens that a request may sample."""

    grammar: GrammarMatcher | None = None
    token_limits: TokenLimits | None = None


# Builds a request's constraints, or raises `RequestError`. It may be slow, and is called on several threads at once.
ConstraintFactory = Callable[[EngineRequest], Constraints]
