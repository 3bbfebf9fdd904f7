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
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "num_position_embeddings": 4}


def write_checkpoint(folder, family="qwen3_5", *, dtype=torch.float32, shard_size="1GB", **settings):
    """Saves a "llama", "qwen3", "qwen3_5" or "qwen3_5_multimodal" model without a tokenizer, and returns it."""
    torch.manual_seed(1)
    model = _new_model(family, COMMON | (HYBRID if family.startswith("qwen3_5") else {}) | settings)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if name.endswith("A_log"):
                tensor.uniform_(-4, 1)
            elif tensor.dim() > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            else:  # norms and biases start at values that would hide a mistake
                tensor.add_(0.3 * torch.randn_like(tensor))
            tensor.data = tensor.data.to(dtype)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.float().eval()


def _new_model(family, settings):
    if family == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    if family == "qwen3":
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings))
    pairs = settings["head_dim"] // 8
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": sections, "mrope_interleaved": True}
    settings |= {"num_hidden_layers": len(settings["layer_types"]), "rope_parameters": rope}
    if family == "qwen3_5":
        return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**settings))
    config = transformers.Qwen3_5Config(
        text_config=settings,
        vision_config=VISION | {"out_hidden_size": settings["hidden_size"]},
        tie_word_embeddings=settings["tie_word_embeddings"],
    )
    return transformers.Qwen3_5ForConditionalGeneration(config)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
