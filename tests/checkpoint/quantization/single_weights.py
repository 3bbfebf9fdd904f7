"""Writes checkpoints that hold only a few matrices, and loads those without a model."""

import torch
from safetensors.torch import save_file

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.source import ModelSource
from tests.backends import shared_kernels
from tests.checkpoint.quantization.writers import compressed_tensors, write_weight

OUT_FEATURES = 160
IN_FEATURES = 384

FP8_PER_TENSOR = compressed_tensors("float-quantized", "FP8")
MXFP4 = compressed_tensors("mxfp4-pack-quantized", "MXFP4A16")
INT4_SYM = compressed_tensors("pack-quantized", "W4A16")
INT4_ASYM = compressed_tensors("pack-quantized", "W4A16_ASYM")
INT4_IN_BYTES = compressed_tensors("int-quantized", "W4A8")


def store_weights(folder, writers, *, shape=(OUT_FEATURES, IN_FEATURES), config=None, edit=None):
    """Saves a random weight for each {module: writer}, where a writer of None leaves it in bfloat16.

    The quantization_config is the first writer's, unless it is given. `edit` may change the tensors before they are
    saved. Returns the opened checkpoint, and each weight's floats.
    """
    tensors = {}
    all_floats = []
    for module, writer in writers.items():
        name = f"{module}.weight"
        weight = (torch.randn(shape) / 20).bfloat16()
        if writer is None:
            tensors[name] = weight
            all_floats.append(weight.float())
        else:
            quantized, floats = write_weight(name, weight, writer)
            tensors |= quantized
            all_floats.append(floats)

    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors")

    if config is None:
        config = next(writer.config for writer in writers.values() if writer)
    model_config = ModelConfig({"quantization_config": config})
    return open_checkpoint(ModelSource(folder), model_config, "auto"), all_floats


def new_loader(checkpoint, backend="reference", dtype=torch.bfloat16, **options):
    return Loader(shared_kernels(backend, dtype), checkpoint, **options)


def load_linear(loader, module="a"):
    return loader.linear({module: OUT_FEATURES}, IN_FEATURES)


def load_three_experts(loader):
    return loader.experts(["a.weight", "b.weight", "c.weight"], 3, OUT_FEATURES, IN_FEATURES)


def unpack(loader, weight):
    """Returns a weight's floats as [num_experts * out_features, in_features], with its columns in the inputs' order."""
    matrices = loader.kernels.unpack(weight).cpu().view(weight.num_experts, weight.out_features, -1)
    if weight.input_permutation is not None:
        inputs = weight.input_permutation.cpu().long() % weight.in_features  # padding goes to a last column
        matrices = torch.empty_like(matrices).scatter_(2, inputs[:, None].expand_as(matrices), matrices)
        matrices = matrices[..., : weight.num_inputs]
    return matrices.flatten(0, 1)


def to_mxfp4_blocks(tensors):
    """Names and shapes them as gpt-oss does."""
    return {"weight_blocks": tensors["weight_packed"].unflatten(1, (-1, 16)), "weight_scales": tensors["weight_scale"]}


MXFP4_BLOCKS = MXFP4.with_tensors(to_mxfp4_blocks).with_config({"quant_method": "mxfp4"})
