"""DeepSeek-V4: a layer that looks beyond its window compresses for itself, finely with an indexer or coarsely."""

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader
from longstride.models.decoder import Decoder
from longstride.models.deepseek.attention import LatentAttention
from longstride.models.deepseek.compression import Compressor, Indexer, Recall, index_size
from longstride.models.deepseek.hyper_connections import StreamDecoder
from longstride.models.deepseek.moe import new_experts
from longstride.models.deepseek.settings import SPARSE, WINDOW, new_builder, read_hashed, read_kinds, read_ropes
from longstride.models.layers import Layer


def build(config: ModelConfig, loader: Loader) -> Decoder:
    for key in ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"):
        config.expect(key, [])
    config.expect("candidate_source_layer_id", -1)
    config.expect("q_head_norm", True)
    config.expect("hc_pre_from_prev_sublayer", False)
    builder, kinds, hashed = new_builder(config, loader), read_kinds(config), read_hashed(config, 3)
    near, far = (rope.to(loader.kernels.device) for rope in read_ropes(config))

    def recall(name: str, kind: str, ratio: int) -> Recall:
        own = Compressor(builder, f"{name}.compressor", far, ratio, config.size("head_dim"), overlap=kind == SPARSE)
        if kind != SPARSE:
            return Recall(far, own.entries, False, (own,))
        keys = Compressor(builder, f"{name}.indexer.compressor", far, ratio, index_size(builder), overlap=True)
        return Recall(far, own.entries, True, (own, keys), Indexer(builder, f"{name}.indexer", keys.entries))

    def attention(index: int, layer: str) -> Layer:
        beyond = None if kinds[index][0] == WINDOW else recall(f"{layer}.attn", *kinds[index])
        return LatentAttention(builder, layer, beyond, head_norm=True)

    return StreamDecoder(builder, near, attention, lambda b, i, layer: new_experts(b, layer, hashed[i]), "hc_head")
