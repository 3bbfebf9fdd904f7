"""Makes LoRA adapters: files that PEFT writes, and random ones in memory."""

import os

import torch

from longstride.checkpoint.peft import PeftConfig
from longstride.checkpoint.source import ModelSource
from longstride.engine.protocol import LoraAdapter, LoraMatrix, LoraModule
from longstride.frontend.lora.reader import read_adapter


class AdaptedPrompt(list):
    """Token ids for `engines.submit`, with the adapter that their request uses."""

    def __init__(self, token_ids, lora):
        super().__init__(token_ids)
        self.lora = lora


def write_adapter(model, folder, *, seed=0, std=0.1, dtype=torch.float32, **settings):
    """Has PEFT save a random adapter, by default for every linear layer. Returns the model that uses it."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name and ".visual." not in name:  # as training on text leaves them
            parameter.data.normal_(std=std)
        if "lora_" in name:
            parameter.data = parameter.data.to(dtype)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.float().eval()


def load_adapter(engine, folder):
    return read_adapter(PeftConfig(ModelSource(folder)), engine.info.lora)


def random_adapter(engine, rank, suffixes=("",)):
    """Returns an adapter for the engine's linear layers whose names end in one of `suffixes`."""

    def random_matrix(num_elements):
        values = torch.randn(num_elements) / 8
        return LoraMatrix("F32", bytearray(values.numpy()))

    modules = {}
    for name, shape in engine.info.lora.modules.items():
        if name.endswith(suffixes):
            a = random_matrix(rank * shape.in_features)
            b = random_matrix(rank * shape.out_features)
            modules[name] = LoraModule(rank=rank, scale=0.5, a=a, b=b)
    return LoraAdapter(digest=os.urandom(32), modules=modules)
