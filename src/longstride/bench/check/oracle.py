"""Runs transformers, for its token ids and its logprobs. No other module of the package imports transformers.

The model runs in float32 on the CPU, with one layer in memory at a time.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from longstride.bench.check.weights import FloatWeights
from longstride.checkpoint.source import ModelSource

Json = dict[str, Any]

# Without the keys that hold one of these, nothing in a config can name code to fetch or a quantization library.
_UNWANTED_KEY_PARTS = ("auto_map", "quantization_config", "compression_config", "_implementation", "dtype")
_UNWANTED_KEYS = ("time_step_limit",)  # only its default is served, whose infinity JSON spells in several ways
_TOKENIZER_CONFIG_FILES = ("config.json", "tokenizer_config.json", "special_tokens_map.json")


def encode(source: ModelSource, texts: Sequence[str]) -> list[list[int]]:
    """Encodes each text with the tokenizer that transformers builds from a copy of the model's files."""
    _silence_warnings()
    with TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_bytes(source.read("tokenizer.json"))
        for file in _TOKENIZER_CONFIG_FILES:
            config = _without_unwanted_keys(source.read_json(file))
            Path(folder, file).write_text(json.dumps(config))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


@torch.inference_mode()
def compute_logprobs(config: Json, weights: FloatWeights, sequences: Sequence[list[int]]) -> list[Tensor]:
    """Returns, for each sequence of token ids, the [length, vocab_size] logprobs that follow each token."""
    _silence_warnings()
    model = _build_on_meta_device(config)
    for name, module in list(model.named_modules()):
        if hasattr(module, "ngram_embedding"):
            module.ngram_embedding = weights.open_table(f"{name}.ngram_embedding")
    for name in _top_module_names(model):
        _load_only_while_running(model.get_submodule(name), name, weights)

    # Padding on the right is invisible to a causal model, and one forward pass reads each weight once.
    input_ids = nn.utils.rnn.pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True)
    lengths = [len(sequence) for sequence in sequences]
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths).unsqueeze(1)

    def drop_padding(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        [hidden_states] = inputs
        return hidden_states[is_real]

    model.lm_head.register_forward_pre_hook(drop_padding)
    logits = model(input_ids, use_cache=False).logits
    return list(logits.log_softmax(dim=-1).split(lengths))


def _silence_warnings() -> None:
    """Keeps transformers from advertising GPU kernels, among other things."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]


def _build_on_meta_device(values: Json) -> Any:
    config = transformers.AutoConfig.for_model(**_without_unwanted_keys(values))
    text_config = config.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            text_config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )

    # RoPE's frequencies and Gemma's embedding scales are computed and not stored, so they are built again on the CPU.
    for module in list(model.modules()):
        if getattr(module, "rotary_emb", None) is not None:
            rope_class = type(module.rotary_emb)
            module.rotary_emb = rope_class(text_config)
        if hasattr(module, "time_step_limit"):  # transformers 5.17 gives Nemotron a lower limit that it does not have
            module.time_step_limit = (0.0, float("inf"))
        if hasattr(module, "scalar_embed_scale"):
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    return model.eval()


def _without_unwanted_keys(config: Json) -> Json:
    kept = {}
    for key, value in config.items():
        if key in _UNWANTED_KEYS or any(part in key for part in _UNWANTED_KEY_PARTS):
            continue
        kept[key] = _without_unwanted_keys(value) if isinstance(value, dict) else value
    return kept


def _top_module_names(model: Any) -> list[str]:
    """Lists the modules that between them hold all weights: each layer, the decoder's other parts and the LM head."""
    names = [f"model.layers.{index}" for index in range(len(model.model.layers))]
    for name, _ in model.model.named_children():
        if name != "layers":
            names.append(f"model.{name}")

    names.append("lm_head")
    return names


def _load_only_while_running(module: nn.Module, prefix: str, weights: FloatWeights) -> None:
    """Has a module read its weights before each forward pass, and free them after it."""
    meta_tensors = module.state_dict()

    def load(*_: object) -> None:
        tensors = {name: weights.read(f"{prefix}.{name}", like) for name, like in meta_tensors.items()}
        module.load_state_dict(tensors, assign=True)

    def unload(*_: object) -> None:
        module.load_state_dict(meta_tensors, assign=True)

    module.register_forward_pre_hook(load)
    module.register_forward_hook(unload)
