"""How the grid formats, which are GGUF's IQ2 and IQ3 types, expand to 4-bit codebook indices.

A *point* of a format's grid gives the magnitudes of 8 weights, or in a 3-bit format of 4. Signs are stored apart. An
expanded index is a magnitude's rank, plus 8 if the weight is positive.

Each 32 inputs are four *octets*, and have an int32 word for each of the format's bits. Byte p of a word is octet p's.

- The last word holds the signs. Weight 2c + e of an octet has bit 4e + c, which is 1 if it is positive.
- Each word before it holds the low 8 bits of the index of one of the octet's points.

A sub-scale is 2s + 1, where s has four bits. The number of sub-scale bytes says where s and any higher index bits are:

0. An octet has an even number of positive weights. So its byte's last sign is flipped where needed, to make the byte's
   parity bit p of s.
1. The same parity is bit 8 of the octet's index. The sub-scale byte has an s for each 16 inputs, low nibble first.
2. No sign is flipped. The first byte is as above; in a 3-bit format its nibbles are equal. In the second, bits 2p and
   2p + 1 are the high bits of octet p's index, or one for each of its two.
"""

from functools import cache

import torch
from torch import Tensor

POSITIVE = 8  # the bit of an expanded index that is its sign


@cache
def load_grid(type_name: str, device: torch.device) -> Tensor:
    """Returns a GGUF type's points as uint8 [points, 2]. The ranks of weights 2c and 2c + 1 lie a nibble apart.

    With 4 weights to a point, they are byte c. With 8, they are two bits each of byte c // 2, from bit 2 * (c % 2) on.
    """
    from gguf import quants  # which takes a while to import

    ggml_type = getattr(quants, type_name)
    ggml_type.init_grid()
    magnitudes = torch.tensor(ggml_type.grid_map, dtype=torch.float32, device="cpu")
    ranks = torch.searchsorted(magnitudes, torch.from_numpy(ggml_type.grid[0, 0]))

    pairs = ranks[:, 0::2] | ranks[:, 1::2] << 4
    if pairs.shape[1] == 4:
        pairs = pairs[:, 0::2] | pairs[:, 1::2] << 2
    return pairs.to(device, torch.uint8)


def point_ranks(points: Tensor, bits: int) -> Tensor:
    """Spreads points of `load_grid` out, so that byte c of the last axis has the ranks of weights 2c and 2c + 1."""
    return points if bits == 3 else torch.stack([points, points >> 2], -1).flatten(-2) & 0x33


def expand_grid(words: Tensor, sub_scale_bytes: Tensor | None, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Takes words of [rows, blocks, bits]. Returns indices of [rows, inputs], and sub-scales of [rows, blocks, 2]."""
    octet = torch.arange(4, device=words.device)
    octet_bytes = words[:, :, None] >> 8 * octet[:, None] & 0xFF  # [rows, blocks, p, bits]
    points = octet_bytes[..., :-1]
    signs = octet_bytes[..., -1]

    extra_bytes = () if sub_scale_bytes is None else torch.split(sub_scale_bytes.view(torch.uint8).long(), 1, dim=2)
    if len(extra_bytes) == 2:
        high_bits = extra_bytes[1] >> 2 * octet & 3
        if points.shape[3] == 1:
            points = points | high_bits[..., None] << 8
        else:
            points = points | _split_fields(high_bits, 2, bits=1) << 8
        scale_byte = extra_bytes[0]
    else:
        parity = _split_fields(signs, 8, bits=1).sum(3) & 1
        signs = signs ^ parity << 7
        if extra_bytes:
            points = points | parity[..., None] << 8
            scale_byte = extra_bytes[0]
        else:
            scale_byte = (parity << octet).sum(2, keepdim=True) * 0x11

    pairs = point_ranks(grid[points], bits=words.shape[2]).flatten(3)
    ranks = _split_fields(pairs, 2, bits=4)  # [rows, blocks, p, c, e]
    is_positive = torch.unflatten(_split_fields(signs, 8, bits=1), 3, (2, 4)).mT

    indices = (ranks + POSITIVE * is_positive).flatten(1)
    sub_scales = 2 * _split_fields(scale_byte.squeeze(2), 2, bits=4) + 1
    return indices.to(torch.int8), sub_scales.to(torch.int8)


def _split_fields(numbers: Tensor, num_fields: int, bits: int) -> Tensor:
    shifts = bits * torch.arange(num_fields, device=numbers.device)
    fields: Tensor = numbers[..., None] >> shifts & (2**bits - 1)
    return fields
