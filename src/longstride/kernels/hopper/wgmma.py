"""Writes C++ functions for wgmma instructions. Inline PTX must list every accumulator, so each width needs its own."""

from typing import NamedTuple

import torch

WARP_SIZE = 32
WARPGROUP_SIZE = 4 * WARP_SIZE
WGMMA_M = 64  # the rows of one wgmma

_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}


class Wgmma(NamedTuple):
    """acc (+)= A @ B for 64 rows of A and `width` columns of B, in float32. B is in shared memory."""

    width: int
    dtype: torch.dtype
    a_in_registers: bool = False
    transposes_b: bool = False  # whether B's rows in memory run along its width rather than along K

    def source(self) -> str:
        """A function named `wgmma`, or `wgmma_transposed`, of (acc, a, b, accumulate)."""
        num_accumulators = self.width // 2
        a_values = [f'"r"(a[{index}])' for index in range(4)] if self.a_in_registers else ['"l"(a)']
        outputs = [f'"+f"(acc[{index}])' for index in range(num_accumulators)]
        inputs = [*a_values, '"l"(b)', '"r"(int(accumulate))']

        *operands, b, accumulate = (f"%{index}" for index in range(len(outputs) + len(inputs)))
        acc = _vector(operands[:num_accumulators])
        a = _vector(operands[num_accumulators:]) if self.a_in_registers else operands[-1]
        instruction = f"{self._opcode()} {acc}, {a}, {b}, p, {self._immediates()};"
        ptx = f"{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; {instruction} }}"

        name = "wgmma_transposed" if self.transposes_b else "wgmma"
        a_parameter = "const u32 (&a)[4]" if self.a_in_registers else "u64 a"
        return (
            f"DEVICE void {name}(float (&acc)[{num_accumulators}], {a_parameter}, u64 b, bool accumulate) {{\n"
            f'  asm volatile("{ptx}" : {", ".join(outputs)} : {", ".join(inputs)});\n'
            "}\n"
        )

    def _opcode(self) -> str:
        ptx_type = _PTX_TYPES[self.dtype]
        depth = 32 // self.dtype.itemsize
        return f"wgmma.mma_async.sync.aligned.m64n{self.width}k{depth}.f32.{ptx_type}.{ptx_type}"

    def _immediates(self) -> str:
        """The signs of A and B, and then whether each 16-bit operand in shared memory is transposed."""
        values = [1, 1]
        if self.dtype.itemsize == 2:
            if not self.a_in_registers:
                values.append(0)
            values.append(int(self.transposes_b))
        return ", ".join(map(str, values))


def _vector(operands: list[str]) -> str:
    return "{" + ", ".join(operands) + "}"
