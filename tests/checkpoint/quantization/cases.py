"""Small quantized models that cover every quantization method."""

from typing import NamedTuple

from tests.checkpoint.quantization.writers import (
    Writer,
    awq,
    compressed_tensors,
    fp8_blocks,
    gptq,
    modelopt_fp8,
    modelopt_nvfp4,
)

LANGUAGE_MODEL = r"^model\.(?!visual).*"
# This leaves out the routers and the two small gates of a Gated DeltaNet.
PROJECTIONS = LANGUAGE_MODEL + r"(_proj|_qkv|_z|_linear)(\.weight)?$"
ROUTED_EXPERTS = LANGUAGE_MODEL + r"\.experts\."
QWEN3_NEXT_SIZES = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "moe_intermediate_size": 64}


class QuantizedModel(NamedTuple):
    family: str
    overrides: dict
    writer: Writer
    pattern: str = PROJECTIONS  # matches the names of the weights that are quantized


QUANTIZED_MODELS = {
    "gptq-with-its-head": QuantizedModel(
        "llama", {"vocab_size": 224, "attention_bias": True}, gptq(desc_act=True), "_proj|lm_head"
    ),
    "gptq-experts-reordered": QuantizedModel("qwen3_moe", {}, gptq(desc_act=True, seed=1)),
    "awq": QuantizedModel("qwen3_5_moe", {}, awq()),
    "packed-everywhere": QuantizedModel(
        "qwen3_5_moe_multimodal",
        {},
        compressed_tensors("pack-quantized", "W4A16_ASYM", group_size=32),
        LANGUAGE_MODEL + "|lm_head",
    ),
    "fp8-per-tensor": QuantizedModel("qwen3", {}, compressed_tensors("float-quantized", "FP8")),
    "fp8-per-channel-fused": QuantizedModel("granitemoe", {}, compressed_tensors("float-quantized", "FP8_DYNAMIC")),
    "fp8-blocks-fused": QuantizedModel("qwen3_5_moe", {"fused": True}, fp8_blocks(32)),
    "qwen3-next-fp8-blocks": QuantizedModel("qwen3_next", QWEN3_NEXT_SIZES, fp8_blocks(32), r"_proj\.|_proj$|qkvz"),
    "granite-4-fp8": QuantizedModel("granitemoehybrid", {}, compressed_tensors("float-quantized", "FP8_DYNAMIC")),
    "nemotron-fp8": QuantizedModel("nemotron_h", {}, modelopt_fp8(), "_proj"),
    "nemotron-nvfp4": QuantizedModel("nemotron_h", {"moe_latent_size": 32}, modelopt_nvfp4(), "_proj"),
    "flash-next-fp8-blocks": QuantizedModel("qwen4_exp", {}, fp8_blocks(32), ROUTED_EXPERTS),
    "flash-next-gptq": QuantizedModel("qwen4_exp", {"indexer_n_heads": 23}, gptq(), PROJECTIONS + "|input_mix"),
    "gemma4-nvfp4": QuantizedModel("gemma4_moe", {}, modelopt_nvfp4()),
    "qwen2-awq": QuantizedModel("qwen2", {}, awq()),
    "mxfp4": QuantizedModel("qwen3_moe", {}, compressed_tensors("mxfp4-pack-quantized", "MXFP4A16")),
}
