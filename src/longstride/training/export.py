"""Writes a drafter in the public format."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.kernels.weights import GROUP, WeightFormat, dequantize, quantize
from longstride.speculation.drafters.additions import Additions
from longstride.training.batches import Batch
from longstride.training.folder import Tensors
from longstride.training.model import EPS, THETA, DraftModel
from longstride.training.recipe import ExportFormat
from longstride.training.rounding import input_products, round_to_int4
from longstride.training.target import Target

LEAST_WINDOW = 256


class Export:
    """Making one rounds the model's own weights to what is stored, so that its scores are those of the files."""

    def __init__(
        self, model: DraftModel, target: Target, weight_format: ExportFormat, samples: Iterable[Batch]
    ) -> None:
        """`samples` are read only for int4."""
        self._model, self._format = model, weight_format
        self._products = input_products(model, samples, target.embedding) if weight_format == "int4" else {}
        self.tensors: Tensors = {}
        self._modules: dict[WeightFormat, list[str]] = {}  # those that are quantised
        with torch.no_grad():
            # A norm follows `fc`, so only the ratios of these matter. Small ones would leave float16's range.
            scales = model.tap_scales / model.tap_scales.min().clamp_max(1)
            model.fc.weight.mul_(scales.repeat_interleave(model.hidden))
            model.tap_scales.fill_(1)
            for name, parameter in model.named_parameters():
                parameter.copy_(self._store(name, parameter))
        ids = model.target_ids.cpu()
        self._reduced = len(ids) < model.vocabulary
        if self._reduced:
            self.tensors |= {
                "d2t": ids - torch.arange(len(ids)),
                "t2d": torch.isin(torch.arange(model.vocabulary), ids),
            }
            if weight_format == "bfloat16":  # the format for other engines, which need the copy
                self.tensors["lm_head.weight"] = target.head[model.target_ids].bfloat16()

    def config(
        self, depth: int, context: int, lengths: list[int], calibration: tuple[tuple[float, float], ...]
    ) -> dict[str, Any]:
        """`depth` and `context` are the target's, and `lengths` those of the sequences that were trained on."""
        model, recipe = self._model, self._model.recipe
        block = {"block_size": recipe.block, "mask_token_id": int(model.mask_token), "target_layer_ids": recipe.taps}
        config: dict[str, Any] = {
            "architectures": ["Qwen3DSparkModel" if recipe.dspark else "DFlashDraftModel"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "vocab_size": model.vocabulary,
            "hidden_size": model.hidden,
            "intermediate_size": recipe.intermediate_size,
            "num_hidden_layers": recipe.layers,
            # Keys from further back than any in training would halve the accept length.
            "layer_types": ["sliding_attention"] * recipe.layers,
            "use_sliding_window": True,
            "sliding_window": max(LEAST_WINDOW, math.ceil(np.quantile(lengths, 0.99) / 64) * 64),
            "is_causal": False,
            "num_attention_heads": recipe.heads,
            "num_key_value_heads": recipe.kv_heads,
            "head_dim": recipe.head_size,
            "hidden_act": "silu",
            "attention_bias": False,
            "rms_norm_eps": EPS,
            "rope_theta": THETA,
            "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
            "max_position_embeddings": context,
            "tie_word_embeddings": False,
            "num_target_layers": depth,
        }
        if recipe.dspark:
            config |= block | {"markov_rank": recipe.markov_rank, "markov_head_type": "vanilla"}
            config |= {"enable_confidence_head": True, "confidence_head_with_markov": recipe.markov_rank > 0}
        else:
            config |= {"block_size": recipe.block, "dflash_config": block}
        if self._reduced:
            config["draft_vocab_size"] = recipe.draft_vocab_size
        if self._modules:
            config["quantization_config"] = self._quantization_config()
        return config | Additions(self._reduced and "lm_head.weight" not in self.tensors, calibration).as_config()

    def _store(self, name: str, weight: Tensor) -> Tensor:
        """Returns the values that a reader gets back."""
        if self._format == "bfloat16" or weight.dim() < 2 or len(weight) == 1 or weight.shape[1] % GROUP:
            self.tensors[name] = weight.bfloat16()
            return self.tensors[name]
        # A few of the target's channels are huge, and multiply the errors of `fc`.
        format = WeightFormat.INT8 if name == "fc.weight" else WeightFormat(self._format)
        codes, scales = (
            round_to_int4(weight, self._products[name]) if format is WeightFormat.INT4 else quantize(weight, format)
        )
        self._modules.setdefault(format, []).append(name.removesuffix(".weight"))
        self.tensors[f"{name}_packed"] = _pack(codes, format.bits)
        self.tensors |= {f"{name}_scale": scales, f"{name}_shape": torch.tensor(weight.shape)}
        return dequantize(codes, scales)

    def _quantization_config(self) -> dict[str, Any]:
        weights = {"type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
        groups = {
            f"group_{index}": {"targets": modules, "weights": weights | {"num_bits": format.bits}}
            for index, (format, modules) in enumerate(self._modules.items())
        }
        method = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
        return method | {"config_groups": groups}


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Unsigned fields in int32 words, the lowest first."""
    fields = (codes.int() + 2 ** (bits - 1)).to(torch.uint8)
    packed: Tensor = fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
    return packed.contiguous().view(torch.int32)
