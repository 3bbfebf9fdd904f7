"""Writes a folder with no weights, which Longstride and vLLM can both serve with `--load-format dummy`."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.shapes import SHAPES, Config, write_config

QWEN_SHAPES = [name for name, config in SHAPES.items() if config.get("model_type", "").startswith("qwen3_5")]
RACE_SHAPES = [*QWEN_SHAPES, "gpt-oss-20b", "granite-4.0-h-tiny"]

# The special tokens lie near the end of the vocabulary. With Qwen's 248,320 ids, they get the ids that Qwen gives them.
_SPECIAL_TOKEN_OFFSETS = {
    "<|endoftext|>": -276,
    "<|im_start|>": -275,
    "<|im_end|>": -274,
    "<|end|>": -273,  # vLLM looks this one up for gpt-oss
    "<|vision_start|>": -267,
    "<|vision_end|>": -266,
    "<|image_pad|>": -264,
    "<|video_pad|>": -263,
}
_BYTE_LEVEL_SPACE = "\u0120"
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# vLLM reads these sizes even with --language-model-only, which builds no vision tower.
_VISION_CONFIG: Config = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "num_heads": 16,
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [],
}


def write_model_folder(config: Config, folder: Path) -> None:
    """Writes a shape's config.json, with a tokenizer and a chat template."""
    if config["model_type"].startswith("qwen3_5"):
        write_config(multimodal_config(config), folder)
    else:
        write_config(config | {"eos_token_id": _special_token_ids(config["vocab_size"])["<|endoftext|>"]}, folder)
    new_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"), pretty=False)

    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)


def multimodal_config(config: Config) -> Config:
    """Nests a text-only config as the published ones are, since vLLM serves only the multimodal architectures."""
    special_ids = _special_token_ids(config["vocab_size"])
    text_config = config | _stated_defaults(config)
    text_config["eos_token_id"] = special_ids["<|endoftext|>"]

    [architecture] = text_config.pop("architectures")
    model_type = config["model_type"].removesuffix("_text")
    outer_config = {
        "architectures": [architecture.replace("ForCausalLM", "ForConditionalGeneration")],
        "model_type": model_type,
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": text_config,
        "vision_config": _VISION_CONFIG | {"model_type": model_type, "out_hidden_size": config["hidden_size"]},
        "vision_start_token_id": special_ids["<|vision_start|>"],
        "vision_end_token_id": special_ids["<|vision_end|>"],
        "image_token_id": special_ids["<|image_pad|>"],
        "video_token_id": special_ids["<|video_pad|>"],
    }
    if "quantization_config" in text_config:
        outer_config["quantization_config"] = text_config.pop("quantization_config")
    return outer_config


def new_tokenizer(vocab_size: int) -> Tokenizer:
    """Makes a byte-level BPE with no merges. It encodes text as bytes, and decodes each later id as a short word."""
    special_ids = _special_token_ids(vocab_size)
    byte_tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    if min(special_ids.values()) < len(byte_tokens):
        raise ValueError(f"a vocabulary of {vocab_size} has no room for the bytes and the special tokens")

    tokens = [f"{_BYTE_LEVEL_SPACE}t{token_id}" for token_id in range(vocab_size)]
    tokens[: len(byte_tokens)] = byte_tokens
    for token, token_id in special_ids.items():
        tokens[token_id] = token

    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_ids))
    return tokenizer


def _special_token_ids(vocab_size: int) -> dict[str, int]:
    return {token: vocab_size + offset for token, offset in _SPECIAL_TOKEN_OFFSETS.items()}


def _stated_defaults(config: Config) -> Config:
    """Returns the settings that published configs state and shapes leave out. Other engines may default otherwise."""
    layer_types = []
    for layer in range(config["num_hidden_layers"]):
        is_full_attention = (layer + 1) % config["full_attention_interval"] == 0
        layer_types.append("full_attention" if is_full_attention else "linear_attention")

    return {
        "layer_types": layer_types,
        "hidden_act": "silu",
        "attention_bias": False,
        "attn_output_gate": True,
        "mlp_only_layers": [],
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": config["rope_parameters"] | {"mrope_interleaved": True},
    }
