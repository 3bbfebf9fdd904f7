"""Rebuilds config.json's `rope_parameters` from a GGUF file."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoint.formats.gguf.architectures import Architecture
from longstride.checkpoint.settings import Settings, without_nulls
from longstride.checkpoint.tensors import TensorEntry
from longstride.errors import LongstrideError

_YARN_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_LLAMA3_ORIGINAL_CONTEXT = 8192
_LLAMA3_LOW_FREQ_FACTOR = 1.0
_LLAMA3_HIGH_FREQ_FACTOR = 4.0

ReadTensor = Callable[[TensorEntry], bytes]


def read_rope_parameters(
    metadata: Settings, head_dim: int, architecture: Architecture, rope_freqs: TensorEntry | None, read: ReadTensor
) -> dict[str, Any]:
    """`rope_freqs` is the tensor of divisors that the converter writes for Llama 3's scaling."""
    theta = metadata.get_float("rope.freq_base", 1e4)
    rotary_dim = metadata.get_size("rope.dimension_count", head_dim)

    scaling_types = ["none"] if rope_freqs else ["none", "linear", "yarn"]
    metadata.expect("rope.scaling.type", *scaling_types)
    metadata.expect("rope.scale_linear", 0, 1)
    metadata.expect("rope.scaling.attn_factor", 1)

    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if metadata.get("attention.temperature_scale"):
        parameters["llama_4_scaling_beta"] = metadata.get_float("attention.temperature_scale")
    if architecture.is_hybrid:
        sections = metadata.get_indices("rope.dimension_sections", below=head_dim)
        parameters["partial_rotary_factor"] = rotary_dim / head_dim
        parameters["mrope_section"] = sections[:3] or [rotary_dim // 2, 0, 0]
    else:
        metadata.expect("rope.dimension_count", head_dim)

    if rope_freqs:
        return parameters | _recover_llama3_scaling(rope_freqs, theta, rotary_dim, read)
    return parameters | _read_scaling(metadata)


def _read_scaling(metadata: Settings) -> dict[str, Any]:
    rope_type = metadata.get("rope.scaling.type", "linear")
    factor = metadata.get("rope.scaling.factor")
    if rope_type == "none" or not factor:
        return {}

    scaling = {"rope_type": rope_type, "factor": factor}
    if rope_type == "yarn":
        scaling |= {key: metadata.get(gguf_key) for key, gguf_key in _YARN_KEYS.items()}
        if metadata.get("rope.scaling.yarn_log_multiplier"):  # files hold no mscale, which llama.cpp takes to be 1
            scaling |= {"mscale": 1, "mscale_all_dim": metadata.get_float("rope.scaling.yarn_log_multiplier")}
    return without_nulls(scaling)


def _recover_llama3_scaling(rope_freqs: TensorEntry, theta: float, rotary_dim: int, read: ReadTensor) -> dict[str, Any]:
    """Finds the parameters of Llama 3's scaling again. The file holds only the divisor of each frequency."""
    divisors = _read_divisors(rope_freqs, rotary_dim // 2, read)
    factor = float(divisors.max())
    if factor == 1:
        return {}

    # Llama 3 blends each scaled frequency with the unscaled one. The unscaled fraction rises linearly with the
    # rotations in the original context, from 0 at low_freq_factor to 1 at high_freq_factor.
    exponents = np.arange(0, rotary_dim, 2) / rotary_dim
    rotations = _LLAMA3_ORIGINAL_CONTEXT / math.tau / theta**exponents
    unscaled_fraction = (factor / divisors - 1) / (factor - 1)

    low = _LLAMA3_LOW_FREQ_FACTOR
    high = _LLAMA3_HIGH_FREQ_FACTOR
    is_blended = (unscaled_fraction > 0) & (unscaled_fraction < 1)
    if is_blended.sum() > 1:
        slope, intercept = np.polyfit(unscaled_fraction[is_blended], rotations[is_blended], 1)
        low = _round_to_5_digits(intercept)
        high = _round_to_5_digits(intercept + slope)

    if not low < high:
        raise _unknown_scaling_error(rope_freqs)
    expected_fraction = ((rotations - low) / (high - low)).clip(0, 1)
    if not np.allclose(expected_fraction, unscaled_fraction, atol=1e-4):
        raise _unknown_scaling_error(rope_freqs)

    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": _LLAMA3_ORIGINAL_CONTEXT,
    }


def _read_divisors(entry: TensorEntry, num_frequencies: int, read: ReadTensor) -> NDArray[np.float64]:
    if entry.dtype != "F32" or entry.shape != (num_frequencies,):
        raise _unknown_scaling_error(entry)
    divisors = np.frombuffer(read(entry), np.float32).astype(np.float64)
    is_valid = np.isfinite(divisors) & (divisors >= 1)
    if not is_valid.all():
        raise _unknown_scaling_error(entry)
    return divisors


def _round_to_5_digits(value: float) -> float:
    return float(f"{value:.5g}")


def _unknown_scaling_error(entry: TensorEntry) -> LongstrideError:
    return LongstrideError(
        f"tensor {entry.name} of {entry.file} holds a scaling of RoPE other than Llama 3's; use another model"
    )
