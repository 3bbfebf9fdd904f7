"""The DSpark drafter inside DeepSeek-V4 and V4.1 checkpoints, whose layers are of the target's own kind."""

from copy import copy

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.errors import LongstrideError
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.models.decoder import Decoder
from longstride.models.deepseek.attention import ContextWindowKV, SparseMla
from longstride.models.deepseek.hyper_connections import DeepseekDecoder, HyperConnectedLayers
from longstride.models.deepseek.moe import build_deepseek_moe
from longstride.models.layers.base import ForwardContext
from longstride.speculation.drafters.dspark import DSparkDrafter

BLOCK_SIZE_KEY = "dspark_block_size"
TARGET_LAYER_IDS_KEY = "dspark_target_layer_ids"
DEFAULT_NUM_DRAFT_LAYERS = 3  # the number of draft layers, where no tensors tell it

_MOE_SIZE_KEYS = ("n_routed_experts", "num_experts_per_tok")  # the drafter may have its own, prefixed with "dspark_"
_TENSOR_RENAMES = {"markov_head.embed.": "markov_head.markov_w1.", "markov_head.head.": "markov_head.markov_w2."}


class DeepSeekDSparkDrafter(DSparkDrafter):
    """Its block attends to a sliding window of the context, so its cost does not grow with the context's length."""

    marker_tensor = "mtp.0.main_proj.weight"  # a checkpoint with this tensor and BLOCK_SIZE_KEY has the drafter
    confidence_has_bias = False

    def __init__(self, target: Decoder, loader: Loader, num_drafts: int | None) -> None:
        if not isinstance(target, DeepseekDecoder):
            raise LongstrideError(
                f"config.json has {BLOCK_SIZE_KEY}, but only DeepSeek-V4 holds a DSpark drafter; remove it"
            )
        self._is_v4 = target.stack.head_connection is not None  # V4.1 has no head that merges the hyper-connections
        loader.checkpoint.rename(_draft_tensor_name)
        super().__init__(target, self._dspark_config(target), loader, num_drafts)

    def load_layers(self, target: Decoder) -> None:
        builder = self.builder
        checkpoint = builder.loader.checkpoint
        names = self._layer_names()
        last_name = names[-1]

        compress_ratios = builder.config.get_indices("compress_ratios", 2**31)
        if any(compress_ratios[target.num_layers :]):
            raise builder.config.error_for("compress_ratios", "0 for the draft layers")
        checkpoint.skip(".bias_vl")
        for name in names:  # copies of the target's embedding and LM head
            checkpoint.skip(f"{name}.embed.", f"{name}.emb.", f"{name}.head.")

        in_features = len(self.target_layer_ids) * builder.hidden_size
        self.fc = builder.loader.linear({"mtp.0.main_proj": builder.hidden_size}, in_features)
        self.context_norm = builder.load_norm("mtp.0.main_norm")
        self.norm = builder.load_norm(f"{last_name}.norm")
        self.rope = target.rope
        self.heads_prefix = f"{last_name}."

        attentions = [SparseMla(builder, name, None, q_head_norm=self._is_v4, bidirectional=True) for name in names]
        self.context_kv = ContextWindowKV(builder, attentions)
        layers = {}
        for name, attention in zip(names, attentions, strict=True):
            layers[name] = (attention, build_deepseek_moe(builder, name))
        self.layer_stack = HyperConnectedLayers(builder, layers, f"{last_name}.hc_head" if self._is_v4 else None)

    def run_layers(self, residual: Tensor, ctx: ForwardContext) -> Tensor:
        return self.layer_stack(residual, ctx)

    def write_head_input(self, hidden_states: Tensor, num_rows: Tensor, out: Tensor) -> None:
        """These heads read the hidden states before the final norm."""
        self.ops.elementwise(ElementwiseOp.COPY, (hidden_states,), num_rows, out)

    def _layer_names(self) -> list[str]:
        num_stored = 0
        while self.builder.loader.checkpoint.has(f"mtp.{num_stored}.attn_norm.weight"):
            num_stored += 1
        return [f"mtp.{index}" for index in range(num_stored or DEFAULT_NUM_DRAFT_LAYERS)]

    def _dspark_config(self, target: Decoder) -> ModelConfig:
        """Returns a copy of the target's config with the keys of a DSpark drafter."""
        config = copy(target.builder.config)
        layer_ids = config.get_indices(TARGET_LAYER_IDS_KEY, target.num_layers)
        if not layer_ids:
            raise config.error_for(TARGET_LAYER_IDS_KEY, "a list of layer numbers")
        if not self._is_v4:  # V4.1 names the layers whose inputs are read
            layer_ids = [layer_id - 1 for layer_id in layer_ids]
        if config.get_size(BLOCK_SIZE_KEY) >= MAX_VERIFY_WIDTH:
            raise config.error_for(BLOCK_SIZE_KEY, f"at most {MAX_VERIFY_WIDTH - 1}")
        config.expect("markov_head_type", "vanilla")
        config.expect("dspark_markov_head_type", "vanilla")

        config.values = config.values | {
            "block_size": config.get_size(BLOCK_SIZE_KEY),
            "mask_token_id": config.get_token_id("dspark_noise_token_id"),
            "target_layer_ids": layer_ids,
            "markov_rank": config.get_size("dspark_markov_rank"),
            "sample_from_anchor": True,
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        for key in _MOE_SIZE_KEYS:
            if config.values.get(f"dspark_{key}"):
                config.values[key] = config.get_size(f"dspark_{key}")
        return config


def _draft_tensor_name(stored_name: str) -> str | None:
    """Returns the name under which the drafter reads a stored tensor, or None if the tensor is the target's."""
    if not stored_name.startswith("mtp."):
        return None
    name = stored_name
    for newer, older in _TENSOR_RENAMES.items():
        name = name.replace(newer, older)
    return name
