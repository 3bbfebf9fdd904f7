"""Decides whether each attention layer's KV cache is FP8, and reads its scales."""

import math

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.errors import LongstrideError

# The names that a scale may have under its attention module, in which {kv} is "k" or "v".
_SCALE_NAMES = (
    "{kv}_scale",
    "attn.{kv}_scale",
    "{kv}_proj.{kv}_scale",
    "qkv_proj.{kv}_scale",
    "{kv}_proj.output_scale",
    "kv_scale",
)
_SCALE_SUFFIXES = tuple("." + name.format(kv=kv) for name in _SCALE_NAMES for kv in "kv")
_ZERO_POINT_SUFFIXES = (".k_zero_point", ".v_zero_point", ".k_proj.k_bias", ".v_proj.v_bias")
# The scales of attention's other operands, which Longstride does not round.
_UNUSED_SUFFIXES = (
    ".q_scale",
    ".attn.q_scale",
    ".q_proj.output_scale",
    ".prob_scale",
    ".attn.prob_scale",
    ".prob_output_scale",
)
_SUPPORTED_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
_UNIT_SCALES = (1.0, 1.0)
_ADVICE = "use --kv-cache-dtype bf16"


class KVScaleReader:
    """Applies `--kv-cache-dtype` to a checkpoint. With "auto", the cache is FP8 if the checkpoint is calibrated."""

    def __init__(self, checkpoint: Checkpoint, kv_cache_dtype: str) -> None:
        self._checkpoint = checkpoint
        self._kv_cache_dtype = kv_cache_dtype
        self._stored_names = [name for name in checkpoint.tensors.entries if name.endswith(_SCALE_SUFFIXES)]
        self._scheme = checkpoint.quantization.settings.get("kv_cache_scheme")
        if kv_cache_dtype != "bf16" and self._scheme not in (None, "static"):
            _check_scheme(self._scheme)

    def read(self, module: str) -> tuple[float, float] | None:
        """Returns the K and V scales of an attention module, or None if its cache is not FP8."""
        self._skip(module, _UNUSED_SUFFIXES)
        if self._kv_cache_dtype == "bf16":
            self._skip(module, _SCALE_SUFFIXES + _ZERO_POINT_SUFFIXES)
            return None

        if not self._is_calibrated(module):
            return None if self._kv_cache_dtype == "auto" else _UNIT_SCALES
        if self._checkpoint.is_dummy:
            return _UNIT_SCALES
        return self._read_scale(module, "k"), self._read_scale(module, "v")

    def _skip(self, module: str, suffixes: tuple[str, ...]) -> None:
        self._checkpoint.skip(*(module + suffix for suffix in suffixes))

    def _is_calibrated(self, module: str) -> bool:
        if module.startswith("mtp."):  # calibration seldom runs the MTP layer
            return any(name.startswith(module) for name in self._stored_names)
        return bool(self._stored_names or self._scheme)

    def _read_scale(self, module: str, kv: str) -> float:
        tensors = self._checkpoint.tensors
        candidates = [f"{module}.{name.format(kv=kv)}" for name in _SCALE_NAMES]
        stored = [name for name in candidates if name in tensors.entries]
        name = (stored or candidates)[0]

        mismatch = tensors.find_mismatch(name, shape=(1,))
        if mismatch:
            raise tensors.error_for(name, f"{mismatch}, and the checkpoint's FP8 KV cache needs that scale", _ADVICE)

        scale = float(self._checkpoint.read_tensor(name, shape=(1,)))
        if tensors.is_preview:
            return 1.0
        if not 0 < scale < math.inf:
            raise tensors.error_for(name, f"is {scale}, not a positive scale", _ADVICE)
        return scale


def _check_scheme(scheme: object) -> None:
    settings = scheme if isinstance(scheme, dict) else {"type": scheme}
    for key, supported in _SUPPORTED_SCHEME.items():
        value = settings.get(key)
        if value not in (None, supported):
            raise LongstrideError(
                f"the checkpoint's kv_cache_scheme has {key} = {value!r}, where Longstride needs {supported!r}; "
                f"{_ADVICE}"
            )
