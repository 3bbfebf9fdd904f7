"""DeepSeek-V4.1: a few layers compress and pick, and those after them share the result. Engram feeds some."""

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks
from longstride.models.decoder import Decoder
from longstride.models.deepseek.attention import LatentAttention
from longstride.models.deepseek.compression import Compressor, Indexer, Recall, index_size
from longstride.models.deepseek.engram import load_engrams
from longstride.models.deepseek.hyper_connections import StreamDecoder
from longstride.models.deepseek.moe import new_experts
from longstride.models.deepseek.settings import new_builder, read_hashed, read_ratios, read_ropes
from longstride.models.layers import ForwardContext, Layer, ModelBuilder
from longstride.models.rope import Rope

STORING, PICKING, LISTING = "kv_source_layer_ids", "index_source_layer_ids", "candidate_source_layer_id"


class _Source(Compressor):
    """Its entries also give the indexers their keys."""

    def __init__(self, build: ModelBuilder, name: str, rope: Rope, ratio: int) -> None:
        super().__init__(build, f"{name}.compressor", rope, ratio, build.config.size("head_dim"), placed=False)
        size = index_size(build)
        self.to_key = build.loader.linear({f"{name}.indexer.wk": size}, self.size)
        self.key_norm = build.norm(f"{name}.indexer.k_norm", size)
        self.keys = build.cache_spec.add_compressed_kv(ratio, size, build.loader.kernels.page_size)

    def store(self, pooled: Tensor, step: ForwardContext) -> None:
        super().store(pooled, step)
        keys = step.kernels.linear(pooled, self.to_key, step.layout.num_tokens, norm=self.norm, out_dtype=torch.float32)
        step.kernels.store_compressed_kv(
            keys, self.key_norm, self.frequencies, step.cache.compressed_kv[self.keys], step.layout
        )


def build(config: ModelConfig, loader: Loader) -> Decoder:
    config.expect("q_head_norm", False)
    config.expect("hc_pre_from_prev_sublayer", True)
    if config.size("num_experts_per_tok") < 2:  # a lone expert's weight is not normalised
        raise config.refuse("num_experts_per_tok", "at least 2")
    builder, ratios, hashed = new_builder(config, loader), read_ratios(config, 0, 1, 2), read_hashed(config, 0)
    near, far = (rope.to(loader.kernels.device) for rope in read_ropes(config))
    storing, picking = (config.integers(key, len(ratios)) for key in (STORING, PICKING))
    if not all(ratios[index] for index in picking) or not set(storing) <= set(picking):
        raise config.refuse(PICKING, f"layers with a compress ratio, all of {STORING} among them")
    shortlists = _read_shortlists(config, ratios, picking)
    sources: list[_Source] = []

    def recall(index: int, name: str) -> Recall:
        own = (_Source(builder, name, far, ratios[index]),) if index in storing else ()
        sources.extend(own)
        if not sources or sources[-1].ratio != ratios[index]:
            raise config.refuse(STORING, f"the last of them up to layer {index} to have that layer's compress ratio")
        indexer = (
            Indexer(builder, f"{name}.indexer", sources[-1].keys, shortlists.get(index)) if index in picking else None
        )
        return Recall(far, sources[-1].entries, True, own, indexer)

    def attention(index: int, layer: str) -> Layer:
        return LatentAttention(
            builder, layer, recall(index, f"{layer}.attn") if ratios[index] else None, head_norm=False
        )

    return StreamDecoder(
        builder, near, attention, lambda b, i, layer: new_experts(b, layer, hashed[i]), None, load_engrams(builder)
    )


def _read_shortlists(config: ModelConfig, ratios: list[int], picking: list[int]) -> dict[int, CandidateBlocks]:
    """By the layer that makes one."""
    layer = config.values.get(LISTING, -1)
    if layer == -1 or not config.values.get("candidate_topk_blocks"):
        return {}
    if layer not in picking or any(ratios[index] != ratios[layer] for index in picking if index > layer):
        raise config.refuse(LISTING, f"one of {PICKING}, with the compress ratio of those after it")
    return {layer: CandidateBlocks(config.size("candidate_block_size"), config.size("candidate_topk_blocks"))}
