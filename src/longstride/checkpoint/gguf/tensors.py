"""A GGUF file's tensors under the names that they had before the converter, and how to undo its changes."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from longstride.checkpoint.gguf.blocks import PACKINGS
from longstride.checkpoint.gguf.config import Architecture
from longstride.checkpoint.gguf.header import stored_bytes
from longstride.checkpoint.mapped import WeightFile
from longstride.checkpoint.tensors import Entry, Tensors
from longstride.errors import LongstrideError

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_DRAFTING = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
}
_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)
_EXPERTS = re.compile(r"ffn_(gate|up|down|gate_up)_exps")


class GgufTensors(Tensors):
    """Each expert and each part of a fused matrix is a tensor. A quantised one is viewed as its rows of bytes."""

    def __init__(self, stored: list[Entry], architecture: Architecture, config: dict[str, Any], owner: str) -> None:
        super().__init__([], owner)
        self.files = {file: WeightFile(file) for file in {entry.file for entry in stored}}
        self._architecture, self._config = architecture, config
        self.stored: dict[str, Entry] = {}  # with the shapes of their weights, and GGUF's types
        for whole in stored:
            for name, entry in self._parts(whole):
                if self.stored.setdefault(name, entry) is not entry:
                    raise self.refuse(name, f"is also stored as {entry.name}")
                if entry.dtype in PACKINGS:
                    rows = math.prod(entry.shape[:-1])
                    entry = entry._replace(shape=(rows, stored_bytes(entry) // rows), dtype="U8")
                self.entries[name] = entry

    def refuse(self, name: str, problem: str, advice: str = "") -> LongstrideError:
        return super().refuse(name, problem, "download the GGUF file again, or use another")

    def row_order(self, name: str) -> Tensor | None:
        """Where in the file each row lies, if the converter moved them."""
        config, rows = self._config, self.stored[name].shape[0]
        if self._architecture.paired_rotary and re.search(r"\.[qk]_proj\.", name):
            return torch.arange(rows).view(-1, config["head_dim"] // 2, 2).mT.flatten()
        if re.search(r"\.(in_proj_(qkv|z)|conv1d)\.", name):
            values = self._value_order(config["linear_value_head_dim"])
            return torch.cat([torch.arange(rows - len(values)), rows - len(values) + values])
        return self._value_order(1) if re.search(r"\.(in_proj_[ab]\.|A_log|dt_bias)", name) else None

    def column_order(self, name: str) -> Tensor | None:
        return self._value_order(self._config["linear_value_head_dim"]) if ".linear_attn.out_proj." in name else None

    def restore(self, name: str, small: Tensor) -> Tensor:
        """The numbers of a tensor that is no matrix, as they were."""
        if (order := self.row_order(name)) is not None:
            small = small[order]
        if name.endswith(".A_log"):
            return small.float().neg().log()
        offset = self._architecture.hybrid and "norm" in name and ".linear_attn." not in name
        return small.float() - 1 if offset else small

    def _value_order(self, width: int) -> Tensor:
        """The file has every key head's first value head, then every one's second, and so on."""
        heads, keys = self._config["linear_num_value_heads"], self._config["linear_num_key_heads"]
        return torch.arange(heads * width).view(-1, keys, width).transpose(0, 1).flatten()

    def _parts(self, entry: Entry) -> Iterator[tuple[str, Entry]]:
        """What is not known keeps its name, and is reported as unused."""
        match = _NAME.fullmatch(entry.name)
        assert match
        number, module, suffix = match.groups()
        if number is None:
            if module != "rope_freqs":  # which the config holds
                yield _OUTER.get(module, module) + suffix, entry
            return
        past, mlp = int(number) - self._config["num_hidden_layers"], self._architecture.mlp
        drafting = 0 <= past < self._config.get("mtp_num_hidden_layers", 0)
        layer = f"mtp.layers.{past}" if drafting else f"model.layers.{number}"
        if module in _DRAFTING and past == 0:
            yield _DRAFTING[module] + suffix, entry
        elif module == "ssm_dt":
            yield f"{layer}.linear_attn.dt_bias", entry
        elif module == "ffn_gate_inp" and mlp != "mlp":
            yield f"{layer}.{mlp}.router{suffix}", entry
        elif (experts := _EXPERTS.fullmatch(module)) and len(entry.shape) == 3:
            count, halves = (
                self._config.get("num_experts", self._config.get("num_local_experts", 1)),
                experts[1].split("_"),
            )
            names = [f"{layer}.{mlp}.experts.{n}.{half}_proj{suffix}" for n in range(count) for half in halves]
            rows = entry._replace(shape=(entry.shape[0] * entry.shape[1], entry.shape[2]))
            yield from self._cut(rows, dict.fromkeys(names, entry.shape[1] // len(halves)))
        elif fused := self._fused(module, layer):
            yield from self._cut(entry, {f"{layer}.{_IN_LAYER[part]}{suffix}": rows for part, rows in fused.items()})
        else:
            yield f"{layer}.{_IN_LAYER.get(module, module)}{suffix}", entry

    def _fused(self, module: str, layer: str) -> dict[str, int]:
        """The rows of each part, if the converter joined several."""
        config, hybrid = self._config, self._architecture.hybrid
        kinds = {f"model.layers.{index}": kind for index, kind in enumerate(config.get("layer_types", ()))}
        if kinds.get(layer) != "linear_attention":
            q, kv = (config[f"num_{heads}_heads"] * config["head_dim"] for heads in ("attention", "key_value"))
            return {"attn_q": q * (1 + hybrid), "attn_k": kv, "attn_v": kv} if module == "attn_qkv" else {}
        heads, keys = config["linear_num_value_heads"], config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = heads * config["linear_value_head_dim"]
        return {
            "attn_qkv_gate": {"attn_qkv": 2 * keys + values, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }.get(module, {})

    def _cut(self, entry: Entry, parts: dict[str, int]) -> Iterator[tuple[str, Entry]]:
        if entry.shape[0] != sum(parts.values()):
            raise self.refuse(entry.name, f"has {entry.shape[0]} rows, not {sum(parts.values())}")
        offset, row_bytes = entry.offset, stored_bytes(entry) // entry.shape[0]
        for name, rows in parts.items():
            yield name, entry._replace(offset=offset, shape=(rows, *entry.shape[1:]))
            offset += rows * row_bytes
