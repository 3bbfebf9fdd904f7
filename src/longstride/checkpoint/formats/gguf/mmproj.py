"""Presents an mmproj file, in which llama.cpp keeps a model's vision tower, as the tower of a transformers model."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longstride.checkpoint.formats.gguf.architectures import Architecture, architecture_name
from longstride.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from longstride.checkpoint.formats.gguf.header import Header, StringArray
from longstride.checkpoint.formats.gguf.tensors import GgufIndex
from longstride.checkpoint.settings import Settings
from longstride.checkpoint.tensors import FLOAT_DTYPES, Shape, TensorEntry
from longstride.errors import LongstrideError

Json = dict[str, Any]

_QWEN = "qwen3vl_merger"
_IDEFICS3 = "idefics3"

# For each architecture of a language model that may have a tower: the tower's projector type and the model's class.
_TOWERS = {
    "qwen35": (_QWEN, "Qwen3_5ForConditionalGeneration"),
    "qwen35moe": (_QWEN, "Qwen3_5MoeForConditionalGeneration"),
    "qwen4exp": (_QWEN, "Qwen4ExpForConditionalGeneration"),
    "llama": (_IDEFICS3, "Idefics3ForConditionalGeneration"),
}
# The image token, and another that only this family's vocabulary has.
_TOKENS = {_QWEN: ("<|image_pad|>", "<|vision_start|>"), _IDEFICS3: ("<image>", "<fake_token_around_image>")}

_MODULES = {
    _QWEN: {
        "v.patch_embd": "model.visual.patch_embed.proj",
        "v.position_embd": "model.visual.pos_embed",
        "v.blk.{}.ln1": "model.visual.blocks.{}.norm1",
        "v.blk.{}.attn_qkv": "model.visual.blocks.{}.attn.qkv",
        "v.blk.{}.attn_out": "model.visual.blocks.{}.attn.proj",
        "v.blk.{}.ln2": "model.visual.blocks.{}.norm2",
        "v.blk.{}.ffn_up": "model.visual.blocks.{}.mlp.linear_fc1",
        "v.blk.{}.ffn_down": "model.visual.blocks.{}.mlp.linear_fc2",
        "v.post_ln": "model.visual.merger.norm",
        "mm.0": "model.visual.merger.linear_fc1",
        "mm.2": "model.visual.merger.linear_fc2",
    },
    _IDEFICS3: {
        "v.patch_embd": "model.vision_model.embeddings.patch_embedding",
        "v.position_embd": "model.vision_model.embeddings.position_embedding",
        "v.blk.{}.ln1": "model.vision_model.encoder.layers.{}.layer_norm1",
        "v.blk.{}.attn_q": "model.vision_model.encoder.layers.{}.self_attn.q_proj",
        "v.blk.{}.attn_k": "model.vision_model.encoder.layers.{}.self_attn.k_proj",
        "v.blk.{}.attn_v": "model.vision_model.encoder.layers.{}.self_attn.v_proj",
        "v.blk.{}.attn_out": "model.vision_model.encoder.layers.{}.self_attn.out_proj",
        "v.blk.{}.ln2": "model.vision_model.encoder.layers.{}.layer_norm2",
        "v.blk.{}.ffn_up": "model.vision_model.encoder.layers.{}.mlp.fc1",
        "v.blk.{}.ffn_down": "model.vision_model.encoder.layers.{}.mlp.fc2",
        "v.post_ln": "model.vision_model.post_layernorm",
        "mm.model.fc": "model.connector.modality_projection.proj",
    },
}
_SWAPPED_MLP = {"v.blk.{}.ffn_up": "v.blk.{}.ffn_down", "v.blk.{}.ffn_down": "v.blk.{}.ffn_up"}
_TENSOR_NAME = re.compile(r"(?P<module>.*)(?P<suffix>\.weight|\.bias|\.weight\.1)")
_BLOCK = re.compile(r"(?<=^v\.blk\.)\d+")
_SECOND_FRAME = ".1"  # the converter cuts a patch embedding over two frames in two, and adds this to the second's name
_UNMOVED = Architecture("", "", {})  # the converter reorders none of a tower's rows


class Projector(NamedTuple):
    """The kind of tower that a GGUF language model takes."""

    type_name: str
    model_class: str
    image_token_id: int


def find_projector(model_header: Header) -> Projector | None:
    """Returns None for a model whose architecture or vocabulary shows that it reads only text."""
    tower = _TOWERS.get(architecture_name(model_header))
    tokens = model_header.metadata.get("tokenizer.ggml.tokens")
    if tower is None or not isinstance(tokens, StringArray):
        return None

    type_name, model_class = tower
    wanted = _TOKENS[type_name]
    token_ids = {token: token_id for token_id, token in enumerate(tokens) if token in wanted}
    if len(token_ids) < len(wanted):
        return None
    return Projector(type_name, model_class, token_ids[wanted[0]])


class Mmproj:
    """An mmproj file that fits a language model. The constructor checks that."""

    def __init__(self, file: Path, header: Header, projector: Projector, text_hidden_size: int) -> None:
        self.file = file
        self._projector = projector
        self._header = header
        if architecture_name(self._header) != "clip":
            raise LongstrideError(f"{file} is no mmproj file; give --mmproj the one that was published with the model")

        values = {}
        for key, value in self._header.metadata.items():
            values[key] = value.tolist() if isinstance(value, np.ndarray) else value
        self._metadata = Settings(values, str(file))

        type_name = values.get("clip.vision.projector_type") or values.get("clip.projector_type")
        width = values.get("clip.vision.projection_dim")
        if (type_name, width) != (projector.type_name, text_hidden_size):
            raise LongstrideError(
                f"{file} belongs to another model: its projector is {type_name} of width {width}, and this one needs "
                f"{projector.type_name} of width {text_hidden_size}; give --mmproj the model's own"
            )

    def build_config(self) -> Json:
        """Returns what the tower adds to the language model's config.json."""
        metadata = self._metadata
        metadata.expect("clip.use_gelu", True)
        patch_size = metadata.get_size("clip.vision.patch_size")
        image_size = metadata.get_size("clip.vision.image_size")
        num_layers = metadata.get_size("clip.vision.block_count")
        num_heads = metadata.get_size("clip.vision.attention.head_count")

        vision: Json = {
            "hidden_size": metadata.get_size("clip.vision.embedding_length"),
            "intermediate_size": metadata.get_size("clip.vision.feed_forward_length"),
            "patch_size": patch_size,
        }
        config: Json = {
            "architectures": [self._projector.model_class],
            "image_token_id": self._projector.image_token_id,
            "vision_config": vision,
        }
        if self._projector.type_name == _IDEFICS3:
            config["scale_factor"] = metadata.get_size("clip.vision.projector.scale_factor")
            vision["image_size"] = image_size
            vision["num_hidden_layers"] = num_layers
            vision["num_attention_heads"] = num_heads
            vision["layer_norm_eps"] = metadata.get_float("clip.vision.attention.layer_norm_epsilon")
        else:
            if any(entry.name.startswith("v.deepstack.") for entry in self._header.tensors):
                raise LongstrideError(f"{self.file} has Qwen3-VL's deepstack layers; give --mmproj the model's own")
            vision["depth"] = num_layers
            vision["num_heads"] = num_heads
            vision["num_position_embeddings"] = (image_size // patch_size) ** 2
            vision["spatial_merge_size"] = metadata.get_size("clip.vision.spatial_merge_size", 2)
            vision["temporal_patch_size"] = 2
        return config

    def build_preprocessor_config(self) -> Json:
        """Returns the keys of preprocessor_config.json that the file states."""
        metadata = self._metadata
        return {
            "image_mean": metadata.get("clip.vision.image_mean"),
            "image_std": metadata.get("clip.vision.image_std"),
            "min_pixels": metadata.get("clip.vision.image_min_pixels"),
            "max_pixels": metadata.get("clip.vision.image_max_pixels"),
            "size": {"longest_edge": metadata.get("clip.vision.preproc_image_size")},
        }

    def open_checkpoint(self) -> GgufCheckpoint:
        has_swapped_mlp = self._has_swapped_mlp()
        entries = {self._rename(entry.name, has_swapped_mlp=has_swapped_mlp): entry for entry in self._header.tensors}
        return _MmprojCheckpoint(_MmprojIndex(self.file, entries))

    def _has_swapped_mlp(self) -> bool:
        """Early converters gave each of an MLP's two layers the other's name, which only the shapes tell."""
        hidden_size = self._metadata.get_size("clip.vision.embedding_length")
        shapes = {entry.name: entry.shape for entry in self._header.tensors}
        return shapes.get("v.blk.0.ffn_up.weight", [hidden_size])[-1] != hidden_size

    def _rename(self, gguf_name: str, *, has_swapped_mlp: bool) -> str:
        """An unknown tensor keeps its name."""
        match = _TENSOR_NAME.fullmatch(gguf_name)
        if match is None:
            return gguf_name

        module = _BLOCK.sub("{}", match["module"])
        if has_swapped_mlp:
            module = _SWAPPED_MLP.get(module, module)
        template = _MODULES[self._projector.type_name].get(module)
        if template is None:
            return gguf_name
        return template.format(*_BLOCK.findall(gguf_name)) + match["suffix"]


class _MmprojIndex(GgufIndex):
    def __init__(self, file: Path, entries: dict[str, TensorEntry]) -> None:
        super().__init__([file], [], _UNMOVED, {}, f"in {file}, ")
        for name, entry in entries.items():
            self._add(name, entry)


class _MmprojCheckpoint(GgufCheckpoint):
    def read_tensor(self, name: str, shape: Shape, dtypes: Collection[str] = FLOAT_DTYPES) -> Tensor:
        if not self.has(name + _SECOND_FRAME):
            return super().read_tensor(name, shape, dtypes)

        frame_shape = (*shape[:2], *shape[-2:])
        first = super().read_tensor(name, frame_shape, dtypes)
        second = super().read_tensor(name + _SECOND_FRAME, frame_shape, dtypes)
        return torch.stack([first.float(), second.float()], dim=2)
