"""The extension built from csrc/. An `Address` is a data pointer, or 0 for none. csrc/ops.h has the arguments."""

from enum import Enum
from typing import TypeAlias

Address: TypeAlias = int

PAGE: int
SCAN_CHUNK: int
MAX_HEAD: int
MAX_LATENT: int
MAX_STREAMS: int

class Format(Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT6 = 4
    INT4 = 5
    INT8_ZEROS = 6
    INT4_ZEROS = 7
    FP8 = 8
    FP8_W8A8 = 9
    MXFP4 = 10
    INT4_K = 11
    INT5_K = 12
    INT6_K = 13

class Formula(Enum):
    COPY = 0
    TANH = 1
    PRODUCT = 2
    GATE = 3
    BLEND = 4

class Indices:
    def __init__(self, data: Address, rows: int, size: int, stride: int, /) -> None: ...

class Live:
    def __init__(self, count: Address, capacity: int, /) -> None: ...

class Mask:
    def __init__(self, causal: bool, window: int, /) -> None: ...

class Tensor:
    def __init__(self, data: Address, heads: int, size: int, token_stride: int, head_stride: int, /) -> None: ...

class Norm:
    def __init__(self, weight: Address, eps: float, /) -> None: ...

class Weight:
    def __init__(
        self,
        data: Address,
        outputs: int,
        inputs: int,
        group: int,
        experts: int,
        format: Format,
        gated: bool,
        bias: Address,
        order: Address,
        gain: float,
        limit: float,
        /,
    ) -> None: ...

class Mixture:
    def __init__(
        self,
        up: Weight,
        down: Weight,
        shared_up: Weight,
        shared_down: Weight,
        top: int,
        renormalize: bool,
        softplus: bool,
        favour: Address,
        table: Indices,
        /,
    ) -> None: ...

class Steering:
    def __init__(
        self,
        output_mask: Address,
        output_biases: Address,
        masks: Address,
        ids: Address,
        biases: Address,
        mask_rows: int,
        bias_rows: int,
        width: int,
        /,
    ) -> None: ...

class Cache:
    def __init__(
        self,
        keys: Address,
        values: Address,
        pages: int,
        heads: int,
        format: Format,
        key_scale: float,
        value_scale: float,
        /,
    ) -> None: ...

class Entries:
    def __init__(self, data: Address, pages: int, ratio: int, size: int, format: Format, /) -> None: ...

class Window:
    def __init__(self, ring: Tensor, span: int, block: bool, /) -> None: ...

class Blocks:
    def __init__(self, listed: Indices, size: int, wanted: bool, /) -> None: ...

class StreamMixer:
    def __init__(
        self, weight: Address, scales: Address, biases: Address, norm_eps: float, eps: float, rounds: int, /
    ) -> None: ...

class NgramHash:
    def __init__(
        self,
        codes: Address,
        primes: Address,
        offsets: Address,
        multipliers: Address,
        vocabulary: int,
        padding: int,
        longest: int,
        /,
    ) -> None: ...

class HostTable:
    def __init__(self, values: Address, scales: Address, rows: int, width: int, format: Format, /) -> None: ...

class Sequences:
    def __init__(
        self,
        tokens: Address,
        anchors: Address,
        pages: Address,
        slots: int,
        context: int,
        pages_per_slot: int,
        shard: int,
        shards: int,
        /,
    ) -> None: ...

class Mailbox:
    def __init__(self, data: Address, nbytes: int, rank: int, ranks: int, /) -> None: ...

class Parcel:
    def __init__(self, sent: Tensor, received: Tensor, /) -> None: ...

class Layout:
    def __init__(self, sequences: Sequences, tokens: int, rows: int, outputs: int, /, *buffers: Address) -> None: ...

class InstructionSet:
    def __init__(self, name: str, ops: int, /) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def panel(self) -> int: ...
    def weight_bytes(self, weight: Weight, /) -> int: ...

def instruction_sets() -> list[InstructionSet]: ...

class Program:
    def __init__(self, isa: InstructionSet, /) -> None: ...
    def quantize(
        self,
        values: Address,
        source: Format,
        rows: int,
        inputs: int,
        target: Format,
        codes: Address,
        scales: Address,
        /,
    ) -> None: ...
    def pack(
        self, weight: Weight, start: int, rows: int, values: Address, scales: Address, zeros: Address, /
    ) -> None: ...
    def unpack(self, weight: Weight, out: Tensor, /) -> None: ...
    def locate(self, layout: Layout, /) -> None: ...
    def embed(self, table: Weight, ids: Address, share: bool, first: int, live: Live, out: Tensor, /) -> None: ...
    def select(self, stream: Tensor, rows: int, index: Address, live: Live, out: Tensor, /) -> None: ...
    def linear(self, x: Tensor, norm: Norm, weight: Weight, live: Live, add: bool, out: Tensor, /) -> None: ...
    def fused_moe(
        self,
        x: Tensor,
        norm: Norm,
        scores: Tensor,
        ids: Address,
        mixture: Mixture,
        live: Live,
        flag: Address,
        guesses: Tensor,
        add: bool,
        out: Tensor,
        /,
    ) -> None: ...
    def rotary(self, frequencies: Address, scale: float, layout: Layout, out: Tensor, /) -> None: ...
    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_norm: Norm,
        k_norm: Norm,
        rotary: Tensor,
        cache: Cache,
        layout: Layout,
        out: Tensor,
        /,
    ) -> None: ...
    def attend(
        self,
        q: Tensor,
        gate: Tensor,
        cache: Cache,
        scale: float,
        mask: Mask,
        layout: Layout,
        out: Tensor,
        lse: Tensor,
        /,
    ) -> None: ...
    def convolve(self, x: Tensor, taps: Address, state: Tensor, layout: Layout, out: Tensor, /) -> None: ...
    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        decay_rate: Address,
        decay_bias: Address,
        norm: Norm,
        state: Tensor,
        held: Tensor,
        layout: Layout,
        out: Tensor,
        /,
    ) -> None: ...
    def steer(self, logits: Tensor, steering: Steering, live: Live, /) -> None: ...
    def sample(self, logits: Tensor, ids: Address, settings: Address, layout: Layout, samples: Address, /) -> None: ...
    def exchange(self, a: Parcel, b: Parcel, c: Parcel, mailbox: Mailbox, live: Live, /) -> None: ...
    def sum_ranks(self, parts: Tensor, live: Live, add: bool, out: Tensor, /) -> None: ...
    def merge_attention_states(self, parts: Tensor, lse: Tensor, gate: Tensor, live: Live, out: Tensor, /) -> None: ...
    def accept(self, samples: Address, layout: Layout, /) -> None: ...
    def follow(
        self,
        slots: Address,
        prompt_lengths: Address,
        rows: int,
        layout: Layout,
        shift: int,
        length: int,
        outputs: int,
        fill: int,
        /,
    ) -> None: ...
    def normalize(self, x: Tensor, norm: Norm, live: Live, out: Tensor, /) -> None: ...
    def pointwise(self, formula: Formula, a: Tensor, b: Tensor, c: Tensor, live: Live, out: Tensor, /) -> None: ...
    def dynamic_conv1d(
        self, x: Tensor, base: Address, dynamic: Tensor, layout: Layout, add: bool, out: Tensor, /
    ) -> None: ...
    def scatter(self, scores: Tensor, ids: Indices, live: Live, out: Tensor, /) -> None: ...
    def turn(self, x: Tensor, norm: Norm, rotary: Tensor, live: Live, out: Tensor, /) -> None: ...
    def remember(self, x: Tensor, ring: Tensor, layout: Layout, /) -> None: ...
    def compress_kv(
        self, x: Tensor, ring: Tensor, bias: Tensor, ratio: int, layout: Layout, out: Tensor, /
    ) -> None: ...
    def store_compressed_kv(
        self, x: Tensor, norm: Norm, frequencies: Address, count: int, entries: Entries, layout: Layout, /
    ) -> None: ...
    def indexer_top_k(
        self, q: Tensor, weights: Tensor, rotary: Tensor, keys: Entries, blocks: Blocks, layout: Layout, out: Indices, /
    ) -> None: ...
    def sparse_mla(
        self,
        q: Tensor,
        normalize: bool,
        eps: float,
        rotary: Tensor,
        keys: Tensor,
        window: Window,
        sinks: Address,
        entries: Entries,
        picks: Indices,
        layout: Layout,
        out: Tensor,
        /,
    ) -> None: ...
    def mhc_reduce(self, streams: Tensor, reads: Tensor, live: Live, out: Tensor, /) -> None: ...
    def mhc_pre(
        self, streams: Tensor, mixer: StreamMixer, reads: Tensor, live: Live, gates: Tensor, out: Tensor, /
    ) -> None: ...
    def mhc_post(self, streams: Tensor, y: Tensor, gates: Tensor, live: Live, out: Tensor, /) -> None: ...
    def engram_gate(
        self, streams: Tensor, offer: Tensor, weight: Address, eps: float, live: Live, out: Tensor, /
    ) -> None: ...
    def hash_ngrams(self, hash: NgramHash, layout: Layout, out: Indices, /) -> None: ...
    def look_up_rows(self, table: HostTable, rows: Address, live: Live, out: Tensor, /) -> None: ...

class Team:
    def __init__(self, threads: int, crowded: bool, /) -> None: ...
    def run(self, program: Program, /) -> None: ...
