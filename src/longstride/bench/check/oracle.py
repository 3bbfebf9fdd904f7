"""transformers' token ids, and its log-probabilities in float32 on the CPU, with one layer in memory at a time."""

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

# With these left out, nothing in a config can name code to fetch or a quantisation library.
_UNWANTED = ("auto_map", "quantization_config", "compression_config", "_implementation", "dtype")


def token_ids(files: ModelSource, texts: Sequence[str]) -> list[list[int]]:
    """Encodes each text with the tokenizer that transformers builds from a copy of the model's files."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tokenizer.json").write_bytes(files.read("tokenizer.json"))
        for file in ("config.json", "tokenizer_config.json", "special_tokens_map.json"):
            (folder / file).write_text(json.dumps(_plain(files.json(file))))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


@torch.inference_mode()
def log_probabilities(config: dict[str, Any], weights: FloatWeights, texts: Sequence[list[int]]) -> list[Tensor]:
    """For each run of token ids, [its length, vocabulary]: the distribution after each token."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]  # it would advertise GPU kernels
    model = _outline(config)
    for name, block in _blocks(model):
        _stream(block, name, weights)
    # Padding on the right is invisible to a causal model, and one pass reads each weight once.
    batch = nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    rows = torch.cat([n * batch.shape[1] + torch.arange(len(text)) for n, text in enumerate(texts)])
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[rows])
    return list(model(batch, use_cache=False).logits.log_softmax(-1).split([len(text) for text in texts]))


def _outline(values: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**_plain(values)).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    for module in list(model.modules()):
        if hasattr(module, "rotary_emb"):  # its frequencies are computed, not stored
            module.rotary_emb = type(module.rotary_emb)(config)
    return model.eval()


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if not any(part in key for part in _UNWANTED)}
    return {key: _plain(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _blocks(model: Any) -> list[tuple[str, nn.Module]]:
    names = [f"model.layers.{n}" for n in range(len(model.model.layers))]
    names += [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    return [(name, model.get_submodule(name)) for name in (*names, "lm_head")]


def _stream(block: nn.Module, prefix: str, weights: FloatWeights) -> None:
    empty = block.state_dict()

    def load(*_: object) -> None:
        stored = {name: weights.read(f"{prefix}.{name}", tensor) for name, tensor in empty.items()}
        block.load_state_dict(stored, assign=True)

    def drop(*_: object) -> None:
        block.load_state_dict(empty, assign=True)

    block.register_forward_pre_hook(load)
    block.register_forward_hook(drop)
