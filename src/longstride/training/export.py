"""Converts a trained draft model to the published checkpoint format."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longstride.kernels.weights import GROUP_SIZE, WeightFormat, dequantize, quantize
from longstride.speculation.drafters.extensions import Calibration, ConfigExtensions
from longstride.training.batches import Batch
from longstride.training.gptq import collect_hessians, gptq_int4
from longstride.training.model import RMS_NORM_EPS, ROPE_THETA, DraftModel
from longstride.training.recipe import ExportFormat
from longstride.training.run_folder import Tensors
from longstride.training.target import FrozenTarget

# Keys from further back than any in training would halve the accept length, so the drafter gets a sliding window.
MIN_WINDOW = 256
WINDOW_QUANTILE = 0.99  # of the lengths that it was trained on
WINDOW_MULTIPLE = 64


class Exporter:
    """Makes a drafter's tensors and then its config."""

    def __init__(self, model: DraftModel, target: FrozenTarget, weight_format: ExportFormat) -> None:
        self._model = model
        self._target = target
        self._weight_format = weight_format
        self._has_reduced_vocab = model.recipe.draft_vocab_size < model.vocab_size
        self._stores_lm_head = self._has_reduced_vocab and weight_format == "bfloat16"  # other engines need the copy

    @torch.no_grad()
    def round_weights(self, calibration_batches: Iterable[Batch]) -> Tensors:
        """Returns the tensors to store, and rounds the model's own weights to them, so that it predicts as they do.

        The batches are read only for int4.
        """
        model = self._model
        hessians = {}
        if self._weight_format == "int4":
            hessians = collect_hessians(model, calibration_batches, self._target.embedding)
        self._fold_layer_scales()

        tensors = {}
        for name, weight in model.named_parameters():
            weight_format = self._quantized_format(name, weight)
            if weight_format is None:
                tensors[name] = weight.bfloat16()
                weight.copy_(tensors[name])
                continue

            if weight_format is WeightFormat.INT4:
                codes, scales = gptq_int4(weight, hessians[name])
            else:
                codes, scales = quantize(weight, weight_format)
            tensors[f"{name}_packed"] = _pack(codes, weight_format.bits)
            tensors[f"{name}_scale"] = scales
            tensors[f"{name}_shape"] = torch.tensor(weight.shape)
            weight.copy_(dequantize(codes, scales))
        return tensors | self._vocabulary_tensors()

    def config(self, seq_lens: list[int], calibration: Calibration) -> dict[str, Any]:
        """Returns config.json. `seq_lens` are the lengths of the sequences that the model was trained on."""
        config = self._backbone_config(seq_lens) | self._block_config()
        if self._has_reduced_vocab:
            config["draft_vocab_size"] = self._model.recipe.draft_vocab_size
        quantization_config = self._quantization_config()
        if quantization_config:
            config["quantization_config"] = quantization_config

        head_from_target = self._has_reduced_vocab and not self._stores_lm_head
        return config | ConfigExtensions(head_from_target, calibration).as_config()

    def _fold_layer_scales(self) -> None:
        """Folds `tap_scales` into `fc`. Only their ratios matter, since a norm follows; small ones would underflow."""
        model = self._model
        scales = model.tap_scales / model.tap_scales.min().clamp_max(1)
        model.fc.weight.mul_(scales.repeat_interleave(model.hidden_size))
        model.tap_scales.fill_(1)

    def _quantized_format(self, name: str, weight: Tensor) -> WeightFormat | None:
        """Returns how a weight is quantized, or None if it is stored in bfloat16."""
        is_quantizable = weight.dim() == 2 and len(weight) > 1 and weight.shape[1] % GROUP_SIZE == 0
        if self._weight_format == "bfloat16" or not is_quantizable:
            return None
        if name == "fc.weight":  # a few of the target's channels are huge, and multiply this matrix's errors
            return WeightFormat.INT8
        return WeightFormat(self._weight_format)

    def _vocabulary_tensors(self) -> Tensors:
        if not self._has_reduced_vocab:
            return {}
        target_ids = self._model.target_ids.cpu()
        tensors = {
            "d2t": target_ids - torch.arange(len(target_ids)),
            "t2d": torch.isin(torch.arange(self._model.vocab_size), target_ids),
        }
        if self._stores_lm_head:
            tensors["lm_head.weight"] = self._target.lm_head[self._model.target_ids].bfloat16()
        return tensors

    def _backbone_config(self, seq_lens: list[int]) -> dict[str, Any]:
        model = self._model
        recipe = model.recipe
        window = math.ceil(np.quantile(seq_lens, WINDOW_QUANTILE) / WINDOW_MULTIPLE) * WINDOW_MULTIPLE
        return {
            "architectures": ["Qwen3DSparkModel" if recipe.is_dspark else "DFlashDraftModel"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "intermediate_size": recipe.intermediate_size,
            "num_hidden_layers": recipe.layers,
            "layer_types": ["sliding_attention"] * recipe.layers,
            "use_sliding_window": True,
            "sliding_window": max(MIN_WINDOW, window),
            "is_causal": False,
            "num_attention_heads": recipe.heads,
            "num_key_value_heads": recipe.kv_heads,
            "head_dim": recipe.head_size,
            "hidden_act": "silu",
            "attention_bias": False,
            "rms_norm_eps": RMS_NORM_EPS,
            "rope_theta": ROPE_THETA,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            "max_position_embeddings": self._target.model.max_model_len,
            "tie_word_embeddings": False,
            "num_target_layers": self._target.model.num_layers,
        }

    def _block_config(self) -> dict[str, Any]:
        recipe = self._model.recipe
        block = {
            "block_size": recipe.block_size,
            "mask_token_id": int(self._model.mask_token),
            "target_layer_ids": recipe.taps,
        }
        if not recipe.is_dspark:
            return {"block_size": recipe.block_size, "dflash_config": block}
        return block | {
            "markov_rank": recipe.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": recipe.markov_rank > 0,
        }

    def _quantization_config(self) -> dict[str, Any] | None:
        """Returns the config of compressed-tensors, or None if nothing is quantized."""
        modules_by_format: dict[WeightFormat, list[str]] = {}
        for name, weight in self._model.named_parameters():
            weight_format = self._quantized_format(name, weight)
            if weight_format is not None:
                modules_by_format.setdefault(weight_format, []).append(name.removesuffix(".weight"))
        if not modules_by_format:
            return None

        scheme = {"type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
        groups = {}
        for index, (weight_format, modules) in enumerate(modules_by_format.items()):
            groups[f"group_{index}"] = {"targets": modules, "weights": scheme | {"num_bits": weight_format.bits}}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
        }


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Packs signed codes as unsigned fields of int32 words, the lowest first."""
    fields: Tensor = (codes.int() + 2 ** (bits - 1)).to(torch.uint8)
    if bits == 4:
        fields = fields[:, ::2] | fields[:, 1::2] << 4
    return fields.contiguous().view(torch.int32)
