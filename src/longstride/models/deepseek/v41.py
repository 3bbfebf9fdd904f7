"""DeepSeek-V4.1. A few source layers compress the KV or run an indexer, and the layers after them share the results.

Engram feeds some layers.
"""

import torch
from torch import Tensor

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.kernels.ops.deepseek_v4 import CandidateBlocks, SparseMlaOps
from longstride.models.decoder import Decoder
from longstride.models.deepseek.attention import SparseMla
from longstride.models.deepseek.compression import Compression
from longstride.models.deepseek.compressor import Compressor, add_compressed_kv
from longstride.models.deepseek.config import create_builder, read_compress_ratios, read_hash_routing, read_ropes
from longstride.models.deepseek.engram import load_engrams
from longstride.models.deepseek.hyper_connections import DeepseekDecoder
from longstride.models.deepseek.indexer import Indexer, read_index_head_dim
from longstride.models.deepseek.moe import build_deepseek_moe
from longstride.models.layers.base import ForwardContext, Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import Rope

_KV_SOURCES = "kv_source_layer_ids"
_INDEX_SOURCES = "index_source_layer_ids"
_CANDIDATE_SOURCE = "candidate_source_layer_id"


class SharedCompressor(Compressor):
    """A compressor that also projects each of its entries to a key for the indexers."""

    def __init__(self, builder: ModelBuilder, prefix: str, rope: Rope, ratio: int, interleave: int) -> None:
        head_dim = builder.config.get_size("head_dim")
        super().__init__(
            builder, f"{prefix}.compressor", rope, ratio, head_dim, has_position_bias=False, interleave=interleave
        )

        index_head_dim = read_index_head_dim(builder)
        self.k_proj = builder.loader.linear({f"{prefix}.indexer.wk": index_head_dim}, head_dim)
        self.k_norm = builder.load_norm(f"{prefix}.indexer.k_norm", index_head_dim)
        self.compressed_k_index = add_compressed_kv(builder, ratio, self.k_norm, interleave)

    def store(self, pooled: Tensor, ctx: ForwardContext) -> None:
        super().store(pooled, ctx)

        ops = ctx.kernels.require(SparseMlaOps)
        k = ops.linear(pooled, self.k_proj, ctx.num_tokens, norm=self.norm, out_dtype=torch.float32)
        compressed_k = ctx.cache.compressed_kv[self.compressed_k_index]
        ops.store_compressed_kv(k, self.k_norm, self.inv_freq, compressed_k, ctx.layout)


class _SharingPlan:
    """Says which layers compress, which run an indexer, and whose compressed KV each of the others reads."""

    def __init__(self, config: ModelConfig) -> None:
        self.ratios = read_compress_ratios(config, supported=(0, 1, 2))
        self.kv_sources = config.get_indices(_KV_SOURCES, len(self.ratios))
        self.index_sources = config.get_indices(_INDEX_SOURCES, len(self.ratios))

        all_are_compressed = all(self.ratios[index] for index in self.index_sources)
        if not all_are_compressed or not set(self.kv_sources) <= set(self.index_sources):
            raise config.error_for(_INDEX_SOURCES, f"layers with a compress ratio, all of {_KV_SOURCES} among them")

        self.candidates_by_layer = self._read_candidates(config)
        self.kv_source_by_layer = {
            index: self._find_kv_source(config, index) for index, ratio in enumerate(self.ratios) if ratio
        }

    def _read_candidates(self, config: ModelConfig) -> dict[int, CandidateBlocks]:
        """Returns the candidate blocks to choose, by the layer that chooses them. There is one such layer at most."""
        source = config.values.get(_CANDIDATE_SOURCE, -1)
        if source == -1 or not config.values.get("candidate_topk_blocks"):
            return {}

        error = config.error_for(
            _CANDIDATE_SOURCE, f"one of {_INDEX_SOURCES}, with the compress ratio of those after it"
        )
        if source not in self.index_sources:
            raise error
        later_ratios = {self.ratios[index] for index in self.index_sources if index > source}
        if later_ratios - {self.ratios[source]}:
            raise error

        block_size = config.get_size("candidate_block_size")
        num_blocks = config.get_size("candidate_topk_blocks")
        return {source: CandidateBlocks(block_size, num_blocks)}

    def _find_kv_source(self, config: ModelConfig, layer_index: int) -> int:
        source = max((index for index in self.kv_sources if index <= layer_index), default=None)
        if source is None or self.ratios[source] != self.ratios[layer_index]:
            wanted = f"the last of them up to layer {layer_index} to have that layer's compress ratio"
            raise config.error_for(_KV_SOURCES, wanted)
        return source


def _choose_interleave(builder: ModelBuilder, plan: _SharingPlan, ratio: int) -> int:
    """Returns how many consecutive entries of this ratio a rank holds. With DCP, no candidate block may be split."""
    block_sizes = [
        blocks.block_size for index, blocks in plan.candidates_by_layer.items() if plan.ratios[index] == ratio
    ]
    if builder.parallel.dcp_size == 1 or not block_sizes:
        return 1

    [block_size] = block_sizes
    entries_per_page = builder.loader.kernels.page_size // ratio
    if entries_per_page % block_size:
        raise builder.config.error_for("candidate_block_size", f"a divisor of {entries_per_page} with --dcp-size")
    return block_size


def build(config: ModelConfig, loader: Loader) -> Decoder:
    config.expect("q_head_norm", False)
    config.expect("hc_pre_from_prev_sublayer", True)
    if config.get_size("num_experts_per_tok") < 2:  # V4.1 does not renormalize a lone expert's weight, but the op does
        raise config.error_for("num_experts_per_tok", "at least 2")

    builder = create_builder(config, loader)
    plan = _SharingPlan(config)
    hash_routing = read_hash_routing(config, default_num_hash_layers=0)
    main_rope, compress_rope = read_ropes(config)
    compress_rope = compress_rope.to(loader.kernels.device)

    compressors = {}
    for index in sorted(set(plan.kv_sources)):
        ratio = plan.ratios[index]
        interleave = _choose_interleave(builder, plan, ratio)
        compressors[index] = SharedCompressor(builder, f"layers.{index}.attn", compress_rope, ratio, interleave)

    def build_compression(layer_index: int, prefix: str) -> Compression:
        kv_source = compressors[plan.kv_source_by_layer[layer_index]]
        own_compressors = (kv_source,) if layer_index in plan.kv_sources else ()
        indexer = None
        if layer_index in plan.index_sources:
            candidates = plan.candidates_by_layer.get(layer_index)
            indexer = Indexer(builder, f"{prefix}.attn.indexer", kv_source.compressed_k_index, candidates)
        return Compression(compress_rope, kv_source, is_sparse=True, compressors=own_compressors, indexer=indexer)

    def build_attention(layer_index: int, prefix: str) -> Layer:
        compression = build_compression(layer_index, prefix) if plan.ratios[layer_index] else None
        return SparseMla(builder, prefix, compression, q_head_norm=False)

    def build_moe(layer_index: int, prefix: str) -> Layer:
        return build_deepseek_moe(builder, prefix, hash_routing=hash_routing[layer_index])

    engrams = load_engrams(builder)
    return DeepseekDecoder(builder, main_rope, build_attention, build_moe, head_prefix=None, engrams=engrams)
