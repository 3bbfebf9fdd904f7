"""The DSpark drafter inside DeepSeek-V4 and V4.1 checkpoints, whose layers are of the target's own kind."""

from copy import copy
from itertools import count

from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.errors import LongstrideError
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.drafting import ElementwiseOp
from longstride.models.decoder import Decoder
from longstride.models.deepseek.attention import LatentAttention, LatentContext
from longstride.models.deepseek.hyper_connections import StreamDecoder, Streams
from longstride.models.deepseek.moe import new_experts
from longstride.models.layers import ForwardContext
from longstride.speculation.drafters.dspark import DSpark

KEY, MARK = "dspark_block_size", "mtp.0.main_proj.weight"  # a checkpoint with both has the drafter
TAPS = "dspark_target_layer_ids"
USUAL_DEPTH = 3

_OWN_SIZES = ("n_routed_experts", "num_experts_per_tok")
_RENAMED = {"markov_head.embed.": "markov_head.markov_w1.", "markov_head.head.": "markov_head.markov_w2."}


class DeepSeekDSpark(DSpark):
    """Its block sees a window of keys made from the target's states, so its cost does not grow with the context."""

    confidence_bias = False

    def __init__(self, target: Decoder, loader: Loader, drafts: int | None) -> None:
        if not isinstance(target, StreamDecoder):
            raise LongstrideError(f"config.json has {KEY}, but only DeepSeek-V4 holds a DSpark drafter; remove it")
        self._merges = target.streams.merge is not None  # as V4 does, and V4.1 does not
        loader.checkpoint.rename(_own_name)
        super().__init__(target, self._as_dspark(target), loader, drafts)

    def load_layers(self, target: Decoder) -> None:
        build, checkpoint = self.build, self.build.loader.checkpoint
        stored = next(index for index in count() if not checkpoint.has(f"mtp.{index}.attn_norm.weight"))
        names = [f"mtp.{index}" for index in range(stored or USUAL_DEPTH)]
        if any(build.config.integers("compress_ratios", 2**31)[target.num_layers :]):
            raise build.config.refuse("compress_ratios", "0 for the draft layers")
        checkpoint.skip(".bias_vl", *(f"{name}.{copied}." for name in names for copied in ("embed", "emb", "head")))

        self.fuse = build.loader.linear({"mtp.0.main_proj": build.hidden_size}, len(self.taps) * build.hidden_size)
        self.context_norm, self.norm = build.norm("mtp.0.main_norm"), build.norm(f"{names[-1]}.norm")
        self.rope, self.heads = target.rope, f"{names[-1]}."
        attention = [LatentAttention(build, name, None, head_norm=self._merges, block=True) for name in names]
        self.context = LatentContext(build, attention)
        pairs = {name: (mixer, new_experts(build, name)) for name, mixer in zip(names, attention, strict=True)}
        self.streams = Streams(build, pairs, f"{names[-1]}.hc_head" if self._merges else None)

    def run(self, stream: Tensor, step: ForwardContext) -> Tensor:
        return self.streams(stream, step)

    def describe(self, kernels: Kernels, states: Tensor, live: Tensor, out: Tensor) -> None:
        kernels.elementwise(ElementwiseOp.COPY, (states,), live, out)

    def _as_dspark(self, target: Decoder) -> ModelConfig:
        """The target's config, with the keys of a DSpark drafter."""
        config = copy(target.build.config)
        taps = config.integers(TAPS, target.num_layers)
        if not taps:
            raise config.refuse(TAPS, "a list of layer numbers")
        if config.size(KEY) >= MAX_VERIFY_WIDTH:
            raise config.refuse(KEY, f"at most {MAX_VERIFY_WIDTH - 1}")
        for key in ("markov_head_type", "dspark_markov_head_type"):
            config.expect(key, "vanilla")
        config.values = config.values | {
            "block_size": config.size(KEY),
            "mask_token_id": config.token("dspark_noise_token_id"),
            "target_layer_ids": taps if self._merges else [tap - 1 for tap in taps],  # V4.1's are layers' inputs
            "markov_rank": config.size("dspark_markov_rank"),
            **{key: config.size(f"dspark_{key}") for key in _OWN_SIZES if config.values.get(f"dspark_{key}")},
            **dict.fromkeys(("sample_from_anchor", "enable_confidence_head", "confidence_head_with_markov"), True),
        }
        return config


def _own_name(name: str) -> str | None:
    if not name.startswith("mtp."):
        return None
    for newer, older in _RENAMED.items():
        name = name.replace(newer, older)
    return name
