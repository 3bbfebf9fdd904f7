"""The extension built from csrc/. An `Address` is a data pointer, or 0 for none. csrc/ops.h has the arguments."""

from enum import Enum
from typing import TypeAlias

Address: TypeAlias = int

PAGE: int
SCAN_CHUNK: int
MAX_HEAD: int

class Format(Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT6 = 4
    INT4 = 5

class Tensor:
    def __init__(self, data: Address, heads: int, size: int, token_stride: int, head_stride: int, /) -> None: ...

class Norm:
    def __init__(self, weight: Address, eps: float, /) -> None: ...

class Weight:
    def __init__(self, data: Address, outputs: int, inputs: int, format: Format, gated: bool, /) -> None: ...

class Cache:
    def __init__(self, keys: Address, values: Address, pages: int, heads: int, format: Format, /) -> None: ...

class Sequences:
    def __init__(self, tokens: Address, pages: Address, slots: int, context: int, pages_per_slot: int, /) -> None: ...

class Layout:
    def __init__(self, sequences: Sequences, tokens: int, rows: int, outputs: int, /, *buffers: Address) -> None: ...

class InstructionSet:
    @property
    def name(self) -> str: ...
    @property
    def panel(self) -> int: ...
    def weight_bytes(self, weight: Weight, /) -> int: ...

def instruction_sets() -> list[InstructionSet]: ...

class Program:
    def __init__(self, isa: InstructionSet, /) -> None: ...
    def quantize(
        self, values: Address, source: Format, groups: int, target: Format, codes: Address, scales: Address, /
    ) -> None: ...
    def pack(self, weight: Weight, start: int, rows: int, values: Address, scales: Address, /) -> None: ...
    def unpack(self, weight: Weight, out: Tensor, /) -> None: ...
    def locate(self, layout: Layout, /) -> None: ...
    def embed(self, table: Weight, layout: Layout, out: Tensor, /) -> None: ...
    def select(self, stream: Tensor, layout: Layout, out: Tensor, /) -> None: ...
    def linear(
        self, x: Tensor, norm: Norm, weight: Weight, bias: Address, live: Address, rows: int, add: bool, out: Tensor, /
    ) -> None: ...
    def rotary(self, frequencies: Address, scale: float, layout: Layout, out: Tensor, /) -> None: ...
    def rotate_and_store(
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
    def attend(self, q: Tensor, gate: Tensor, cache: Cache, scale: float, layout: Layout, out: Tensor, /) -> None: ...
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
        layout: Layout,
        out: Tensor,
        /,
    ) -> None: ...
    def sample(self, logits: Tensor, settings: Address, layout: Layout, samples: Address, /) -> None: ...

class Team:
    def __init__(self, threads: int, crowded: bool, /) -> None: ...
    def run(self, program: Program, /) -> None: ...
