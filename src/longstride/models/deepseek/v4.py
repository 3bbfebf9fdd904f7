"""DeepSeek-V4. A layer that sees beyond its window has a compressed KV of its own.

In compressed sparse attention (CSA) the groups are small, and an indexer selects among them. In heavily compressed
attention (HCA) they are large, and a token attends to all of them.
"""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder
from longstride.models.deepseek.attention import SparseMla
from longstride.models.deepseek.compression import Compression
from longstride.models.deepseek.compressor import Compressor
from longstride.models.deepseek.config import (
    HEAVILY_COMPRESSED_ATTENTION,
    AttentionType,
    create_builder,
    read_attention_types,
    read_hash_routing,
    read_ropes,
)
from longstride.models.deepseek.hyper_connections import DeepseekDecoder
from longstride.models.deepseek.indexer import Indexer, read_index_head_dim
from longstride.models.deepseek.moe import build_deepseek_moe
from longstride.models.layers.attention import SLIDING_ATTENTION
from longstride.models.layers.base import Layer
from longstride.models.layers.builder import ModelBuilder
from longstride.models.layers.rope import Rope


def build(config: ModelConfig, loader: Loader) -> Decoder:
    _refuse_v41_settings(config)
    builder = create_builder(config, loader)
    attention_types = read_attention_types(config)
    hash_routing = read_hash_routing(config, default_num_hash_layers=3)
    main_rope, compress_rope = read_ropes(config)
    compress_rope = compress_rope.to(loader.kernels.device)

    def build_attention(layer_index: int, prefix: str) -> Layer:
        compression = _build_compression(builder, f"{prefix}.attn", attention_types[layer_index], compress_rope)
        return SparseMla(builder, prefix, compression, q_head_norm=True)

    def build_moe(layer_index: int, prefix: str) -> Layer:
        return build_deepseek_moe(builder, prefix, hash_routing=hash_routing[layer_index])

    return DeepseekDecoder(builder, main_rope, build_attention, build_moe, head_prefix="hc_head")


def _refuse_v41_settings(config: ModelConfig) -> None:
    config.expect("kv_source_layer_ids", [])
    config.expect("index_source_layer_ids", [])
    config.expect("engram_layer_ids", [])
    config.expect("candidate_source_layer_id", -1)
    config.expect("q_head_norm", True)
    config.expect("hc_pre_from_prev_sublayer", False)


def _build_compression(
    builder: ModelBuilder, prefix: str, attention_type: AttentionType, rope: Rope
) -> Compression | None:
    if attention_type.name == SLIDING_ATTENTION:
        return None

    ratio = attention_type.compress_ratio
    head_dim = builder.config.get_size("head_dim")
    if attention_type.name == HEAVILY_COMPRESSED_ATTENTION:
        compressor = Compressor(builder, f"{prefix}.compressor", rope, ratio, head_dim)
        return Compression(rope, kv_source=compressor, is_sparse=False, compressors=(compressor,))

    compressor = Compressor(builder, f"{prefix}.compressor", rope, ratio, head_dim, overlap=True)
    index_head_dim = read_index_head_dim(builder)
    k_compressor = Compressor(builder, f"{prefix}.indexer.compressor", rope, ratio, index_head_dim, overlap=True)
    indexer = Indexer(builder, f"{prefix}.indexer", k_compressor.compressed_kv_index)
    return Compression(
        rope, kv_source=compressor, is_sparse=True, compressors=(compressor, k_compressor), indexer=indexer
    )
