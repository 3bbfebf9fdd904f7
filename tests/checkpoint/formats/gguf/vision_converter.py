"""Writes a random vision-language model as a GGUF file and an mmproj file, as llama.cpp's converter does."""

import json

import gguf
from gguf import GGMLQuantizationType as GgmlType
from safetensors.torch import save_file

from tests.checkpoint.formats.gguf.converter import GgufTensor, convert, write_gguf
from tests.checkpoint.helpers import read_tensors
from tests.frontend.images.pictures import IMAGE_TOKENS
from tests.images import IMAGE_TOKEN_ID, MEAN, MERGE_SIZE, PATCH_SIZE, STD, TILE_TOKENS, TOKEN_SIZE

_QWEN_MERGER = {
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    "visual.merger.norm": "v.post_ln",
}


def _is_tower(name):
    return name.startswith(("model.visual.", "model.vision_model.", "model.connector."))


def convert_text_model(folder, file, family):
    """Converts the language model of `write_vision_model`. Its vocabulary only has the image's tokens in place."""
    text_folder = folder / "text"
    text_folder.mkdir(exist_ok=True)
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (text_folder / "config.json").write_text(json.dumps(config))

    tensors = {}
    for name, tensor in read_tensors(folder).items():
        if not _is_tower(name):
            tensors[name.replace("language_model.", "").replace("text_model.", "")] = tensor.clone()
    save_file(tensors, text_folder / "model.safetensors")

    tokens = [f"t{token_id}" for token_id in range(config["vocab_size"])]
    tokens[IMAGE_TOKEN_ID], tokens[IMAGE_TOKEN_ID - 1] = IMAGE_TOKENS[family if family == "idefics3" else "qwen3_5"][:2]
    metadata = {"tokenizer.ggml.tokens": tokens}
    return convert(text_folder, file, "llama" if family == "idefics3" else family, metadata=metadata)


def convert_tower(folder, file, family, matrix_type=GgmlType.F32, *, swap_mlp=False, **metadata):
    """Only the matrices whose rows are whole blocks of `matrix_type` get that type."""
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]

    arrays = {}
    for name, tensor in read_tensors(folder).items():
        if not _is_tower(name):
            continue
        module, suffix = name.replace("model.visual.", "visual.").rsplit(".", 1)
        gguf_module = _QWEN_MERGER.get(module) or name_map.get_name(module)
        if swap_mlp and "ffn" in gguf_module:
            gguf_module = (
                gguf_module.replace("up", "down") if "up" in gguf_module else gguf_module.replace("down", "up")
            )
        if tensor.dim() == 5:
            arrays[f"{gguf_module}.weight.1"] = tensor[:, :, 1].contiguous().numpy()
            tensor = tensor[:, :, 0]
        arrays[f"{gguf_module}.{suffix}"] = tensor.contiguous().numpy()

    tensors = []
    for name, array in arrays.items():
        is_blocks = array.ndim == 2 and array.shape[1] % block_size == 0
        ggml_type = matrix_type if is_blocks else GgmlType.F32
        tensors.append(GgufTensor(name, gguf.quantize(array, ggml_type), ggml_type))

    is_idefics3 = family == "idefics3"
    vision = {
        "projection_dim": 64,
        "image_size": TILE_TOKENS * TOKEN_SIZE if is_idefics3 else 5 * PATCH_SIZE,
        "patch_size": PATCH_SIZE,
        "embedding_length": 48,
        "feed_forward_length": 40,
        "block_count": 2,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projector.scale_factor" if is_idefics3 else "spatial_merge_size": MERGE_SIZE,
        "image_mean": list(MEAN),
        "image_std": list(STD),
    }
    values = {f"clip.vision.{key}": value for key, value in (vision | metadata).items()}
    values |= {"clip.projector_type": "idefics3" if is_idefics3 else "qwen3vl_merger", "clip.use_gelu": True}
    return write_gguf(file, "clip", values, tensors)
