"""Gives a GGUF file's tensors their names in transformers, and splits those that the converter fused or stacked."""

import re
from typing import Any, NamedTuple

from longstride.checkpoint.formats.gguf.architectures import Architecture
from longstride.checkpoint.formats.gguf.qwen4 import NGRAM_TABLE, ngram_table_name

_TOP_LEVEL_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    # Gemma 4
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_DRAFTER_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "enc.output_norm": "hidden_norm",
    # DSpark
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "conf_proj": "confidence_head.proj",
    # DFlash2
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
}
_MTP_MODULES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    # Attention
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    # MLP and shared expert
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    # Gated DeltaNet
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    # DFlash2
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
}
# The projections of each expert that a stacked tensor holds.
_EXPERT_MODULES = {
    "ffn_gate_exps": ("gate_proj",),
    "ffn_up_exps": ("up_proj",),
    "ffn_down_exps": ("down_proj",),
    "ffn_gate_up_exps": ("gate_proj", "up_proj"),
}
_MOE_PREFIXES = ("ffn_", "exp_")
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_GGUF_NAME = re.compile(
    r"(?:blk\.(?P<block>\d{1,9})\.)?(?P<module>.*?)(?P<suffix>\.weight|\.bias|\.[kv]_scale|)", re.DOTALL
)


class TensorPart(NamedTuple):
    """Some consecutive rows of a GGUF tensor, which were one tensor before conversion."""

    name: str
    num_rows: int | None = None  # None for the whole tensor


class NameMapper:
    def __init__(self, architecture: Architecture, config: dict[str, Any]) -> None:
        self._architecture = architecture
        self._config = config

    def find_parts(self, gguf_name: str, shape: tuple[int, ...]) -> list[TensorPart]:
        """Returns the tensors that a GGUF tensor holds, in order. An unknown module keeps its name, and goes unused."""
        match = _GGUF_NAME.fullmatch(gguf_name)
        assert match
        module = match["module"]
        suffix = match["suffix"]

        if match["block"] is not None:
            return self._find_layer_parts(int(match["block"]), module, suffix, shape)
        if module == "rope_freqs":  # config.json holds its contents
            return []
        if module == NGRAM_TABLE and "ple_layer_ids" in self._config:
            return [TensorPart(ngram_table_name(self._config) + suffix)]
        modules = _DRAFTER_MODULES if self._architecture.is_drafter else _TOP_LEVEL_MODULES
        modules = modules | self._architecture.top_level_names
        return [TensorPart(modules.get(module, module) + suffix)]

    def _find_layer_parts(self, block: int, module: str, suffix: str, shape: tuple[int, ...]) -> list[TensorPart]:
        layer = self._layer_name(block)
        if layer.startswith("mtp."):
            mtp_names = _MTP_MODULES | self._architecture.mtp_names
            if module in mtp_names and block == self._config["num_hidden_layers"]:
                return [TensorPart(mtp_names[module] + suffix)]
            if module.startswith(_MOE_PREFIXES):
                layer = self._architecture.mtp_moe_layer or layer
        moe = f"{layer}.{self._architecture.moe_module}".removesuffix(".")

        own_names = self._architecture.layer_names
        if module + suffix in own_names:
            return [TensorPart(f"{layer}.{own_names[module + suffix]}")]
        if module in own_names:
            return [TensorPart(f"{layer}.{own_names[module]}{suffix}")]
        if module == "ssm_dt":
            return [TensorPart(f"{layer}.linear_attn.dt_bias")]
        if module == "ffn_gate_inp":
            return [TensorPart(f"{moe}.{self._architecture.router_module}{suffix}")]
        if module in _EXPERT_MODULES and len(shape) == 3:
            return self._find_expert_parts(moe, _EXPERT_MODULES[module], suffix, rows_per_expert=shape[1])

        fused_rows = self._fused_rows(block, module)
        if fused_rows:
            names = _LAYER_MODULES | own_names
            return [TensorPart(f"{layer}.{names[part]}{suffix}", rows) for part, rows in fused_rows.items()]
        return [TensorPart(f"{layer}.{_LAYER_MODULES.get(module, module)}{suffix}")]

    def _layer_name(self, block: int) -> str:
        """The MTP layers follow the model's own."""
        if self._architecture.is_drafter:
            return f"layers.{block}"
        mtp_index = block - self._config["num_hidden_layers"]
        num_mtp_layers = self._config.get("mtp_num_hidden_layers") or self._config.get("num_nextn_predict_layers", 0)
        if 0 <= mtp_index < num_mtp_layers:
            return f"mtp.layers.{mtp_index}"
        return f"model.layers.{block}"

    def _is_gdn(self, block: int) -> bool:
        layer_types = self._config.get("layer_types", [])
        return block < len(layer_types) and layer_types[block] == "linear_attention"

    def _find_expert_parts(
        self, moe: str, projections: tuple[str, ...], suffix: str, rows_per_expert: int
    ) -> list[TensorPart]:
        num_experts = max(self._config.get(key, 1) for key in _EXPERT_COUNT_KEYS)
        num_rows = rows_per_expert // len(projections)
        return [
            TensorPart(f"{moe}.experts.{expert}.{projection}{suffix}", num_rows)
            for expert in range(num_experts)
            for projection in projections
        ]

    def _fused_rows(self, block: int, module: str) -> dict[str, int]:
        """Returns the rows of each GGUF module that was fused into this one, if any were."""
        if module in ("hc_attn_down_inject", "hc_ffn_down_inject") and "hc_count" in self._config:
            connection = module.removesuffix("_down_inject")
            return {f"{connection}_down": self._config["hc_lowrank"], f"{connection}_inject": self._config["hc_count"]}
        return self._fused_gdn_rows(module) if self._is_gdn(block) else self._fused_attention_rows(module)

    def _fused_attention_rows(self, module: str) -> dict[str, int]:
        if module != "attn_qkv":
            return {}
        head_dim = self._config["head_dim"]
        q_size = self._config["num_attention_heads"] * head_dim
        kv_size = self._config["num_key_value_heads"] * head_dim
        if self._architecture.is_hybrid:  # q_proj also gives the output gate
            q_size *= 2
        return {"attn_q": q_size, "attn_k": kv_size, "attn_v": kv_size}

    def _fused_gdn_rows(self, module: str) -> dict[str, int]:
        num_v_heads = self._config["linear_num_value_heads"]
        k_size = self._config["linear_num_key_heads"] * self._config["linear_key_head_dim"]
        v_size = num_v_heads * self._config["linear_value_head_dim"]
        if module == "attn_qkv_gate":
            return {"attn_qkv": 2 * k_size + v_size, "attn_gate": v_size}
        if module == "ssm_beta_alpha":
            return {"ssm_beta": num_v_heads, "ssm_alpha": num_v_heads}
        return {}
