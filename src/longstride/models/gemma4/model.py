"""Gemma 4: five sliding-window layers to each full one, with norms on both sides of every sublayer.

The full layers have wider heads, another RoPE and, in the larger models, one projection for both keys and values. In
the small models the last layers read earlier layers' KV caches.
"""

from dataclasses import replace

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.weights import Weight
from longstride.models.decoder import Decoder, DecoderLayer, HiddenStateHook
from longstride.models.gemma4.config import DEFAULT_ROPES, plan_layers, read_count
from longstride.models.gemma4.feed_forward import build_feed_forward
from longstride.models.gemma4.per_layer_embeddings import PerLayerEmbeddings, PerLayerGate, embedding_scale
from longstride.models.layers.attention import FULL_ATTENTION, Attention, read_mask
from longstride.models.layers.base import ForwardContext
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import read_layer_type_rope
from longstride.models.layers.sandwich_norm import SandwichNorm

_TOWERS = ("vision_tower.", "audio_tower.", "vision_embedder.", "embed_vision.", "embed_audio.")


class Gemma4(Decoder):
    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        config.expect("hidden_activation", "gelu_pytorch_tanh")
        config.expect("use_bidirectional_attention", "vision")  # which concerns only the tokens of images
        config.values.setdefault("tie_word_embeddings", True)
        loader.checkpoint.skip(*_TOWERS)
        builder = ModelBuilder(config, loader)

        self._plans = plan_layers(config)
        self._ropes = {
            plan.layer_type: read_layer_type_rope(
                config, plan.layer_type, plan.heads.head_dim, DEFAULT_ROPES[plan.layer_type]
            )
            for plan in self._plans
        }
        self._attentions: list[Attention] = []
        is_unified = "unified" in str(config.get("model_type"))  # the 12B's class, which has no per-layer embeddings
        self._per_layer_width = read_count(config, "hidden_size_per_layer_input", 0 if is_unified else 256)
        super().__init__(builder, self._ropes[FULL_ATTENTION], self._build_layer)

        # This is a copy that shares its data, since a tied LM head has no scale.
        self.embedding = replace(self.embedding, output_scale=embedding_scale(builder, builder.hidden_size))
        if "final_logit_softcapping" in config.values:
            self.logit_soft_cap = config.get_float("final_logit_softcapping")
        self._per_layer_embeddings = None
        if self._per_layer_width:
            self._per_layer_embeddings = PerLayerEmbeddings(builder, self._per_layer_width)

    def forward_layers(self, embeddings: Tensor, ctx: ForwardContext, hook: HiddenStateHook) -> Tensor:
        if self._per_layer_embeddings:
            ctx = replace(ctx, per_layer_inputs=self._per_layer_embeddings(embeddings, ctx))
        return super().forward_layers(embeddings, ctx, hook)

    def embedding_tables(self) -> list[Weight]:
        per_layer = self._per_layer_embeddings
        return [self.embedding, per_layer.table] if per_layer else [self.embedding]

    def _build_layer(self, index: int, prefix: str) -> DecoderLayer:
        builder = self.builder
        plan = self._plans[index]
        intermediate_size = builder.config.get_size("intermediate_size")
        if builder.config.get_bool("use_double_wide_mlp") and plan.kv_source is not None:
            intermediate_size *= 2

        by_post_norm = {
            "post_attention_layernorm": self._build_attention(index, prefix),
            "post_feedforward_layernorm": build_feed_forward(builder, prefix, intermediate_size),
        }
        if self._per_layer_width:
            by_post_norm["post_per_layer_input_norm"] = PerLayerGate(builder, prefix, index, self._per_layer_width)

        sublayers = [SandwichNorm(layer, builder.load_norm(f"{prefix}.{name}")) for name, layer in by_post_norm.items()]
        sublayers[-1].residual_scale = builder.loader.float_tensor(f"{prefix}.layer_scalar", 1)
        own_rope = None if plan.layer_type == FULL_ATTENTION else self._ropes[plan.layer_type]
        return DecoderLayer(sublayers, own_rope)

    def _build_attention(self, index: int, prefix: str) -> Attention:
        config = self.builder.config
        plan = self._plans[index]
        kv_source = None
        if plan.kv_source is not None:
            kv_source = self._attentions[plan.kv_source]
            unused_names = [f"{prefix}.self_attn.{name}" for name in ("k_", "v_")]  # published files hold them
            self.builder.loader.checkpoint.skip(*unused_names)

        attention = Attention(
            self.builder,
            prefix,
            plan.heads.head_dim,
            qk_norm=True,
            mask=read_mask(config, plan.layer_type, self._ropes[plan.layer_type]),
            scale=1,
            num_kv_heads=plan.heads.num_kv_heads,
            v_norm=True,
            k_eq_v=config.get_bool("attention_k_eq_v") and plan.layer_type == FULL_ATTENTION,
            kv_source=kv_source,
        )
        self._attentions.append(attention)
        return attention
