"""Small random checkpoints, written by transformers in the published layouts."""

import json

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

COMMON = {
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GRANITE = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32, "tie_word_embeddings": True}
GRANITE |= {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 2.0}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "num_position_embeddings": 4}

# The prefix of each one's classes in transformers, and its settings. Qwen3.5's also come as "..._multimodal".
FAMILIES = {
    "llama": ("Llama", {}),
    "qwen3": ("Qwen3", {}),
    "qwen3_moe": ("Qwen3Moe", EXPERTS),
    "qwen3_5": ("Qwen3_5", HYBRID),
    "qwen3_5_moe": ("Qwen3_5Moe", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "granitemoe": ("GraniteMoe", GRANITE),
    "glm4v": ("Glm4v", {}),
}


def write_checkpoint(folder, family="qwen3_5", *, dtype=torch.float32, shard_size="1GB", fused=False, **settings):
    """Saves one of FAMILIES without a tokenizer, and returns it. With `fused`, a tensor holds all experts."""
    torch.manual_seed(1)
    model = _new_model(family, settings)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if name.endswith("A_log"):
                tensor.uniform_(-4, 1)
            elif tensor.dim() > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            else:  # norms and biases start at values that would hide a mistake
                tensor.add_(0.3 * torch.randn_like(tensor))
            tensor.data = tensor.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    return model.float().eval()


def _new_model(family, settings):
    prefix, defaults = FAMILIES[family.removesuffix("_multimodal")]
    settings = COMMON | defaults | settings

    def new(kind, *args, **keywords):
        return getattr(transformers, prefix + kind)(*args, **keywords)

    if family == "glm4v":
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        text = settings | {"rope_parameters": rope, "pad_token_id": None}
        del text["head_dim"]
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 16}
        return new("ForConditionalGeneration", new("Config", text_config=text, vision_config=vision))
    if not family.startswith("qwen3_5"):
        return new("ForCausalLM", new("Config", **settings))
    pairs = settings["head_dim"] // 8
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": sections, "mrope_interleaved": True}
    settings |= {"num_hidden_layers": len(settings["layer_types"]), "rope_parameters": rope}
    if family in FAMILIES:
        return new("ForCausalLM", new("TextConfig", **settings))
    config = new(
        "Config",
        text_config=settings,
        vision_config=VISION | {"out_hidden_size": settings["hidden_size"]},
        tie_word_embeddings=settings["tie_word_embeddings"],
    )
    return new("ForConditionalGeneration", config)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
