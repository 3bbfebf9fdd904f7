"""The random checkpoints that `same_bits` runs. A case is the keywords of an `LLM`, with paths inside one folder."""

import shutil

import torch

from tests.checkpoint.formats.gguf.cases import QUANTIZED_MODELS as GGUF_MODELS
from tests.checkpoint.formats.gguf.converter import write_pair
from tests.checkpoint.quantization.cases import QUANTIZED_MODELS
from tests.checkpoint.quantization.writers import matching, quantize_folder
from tests.checkpoints import FAMILIES, write_checkpoint
from tests.deepseek import VERSIONS, write_deepseek
from tests.speculation.drafters import write_target_and_drafter

DRAFTERS = ("ngram", "nextn", "dflash-sliding", "dflash2", "speculators-dspark", "dspark-gated", "dspark-rnn")
BFLOAT16 = {"dtype": "bfloat16"}
VERIFY_ALL = {"speculative_verify": "fixed"}


def write_cases(folder):
    return families(folder) | deepseek(folder) | stored_formats(folder) | gguf_formats(folder) | drafters(folder)


def families(folder):
    cases = {}
    for family in FAMILIES:
        write_checkpoint(folder / family, family)
        cases[family] = {"model": family} | BFLOAT16
    variants = {
        "float32": {"dtype": "float32"},
        "float16": {"dtype": "float16"},
        "int8": {"quantization": "int8"},
        "int4": {"quantization": "int4"},
        "fp8": {"quantization": "fp8"},
        "fp8-kv-cache": {"kv_cache_dtype": "fp8_e4m3"},
        "host-experts": {"cpu_moe_layers": 1, "quantization": "int4"},
        "tp2-dcp2": {"tp_size": 2, "dcp_size": 2},
    }
    for name, options in variants.items():
        cases[f"qwen3_5_moe-{name}"] = cases["qwen3_5_moe"] | options
    return cases


def deepseek(folder):
    cases = {}
    for version in VERSIONS:
        name = f"deepseek-{version}"
        (folder / name).mkdir()
        write_deepseek(folder / name, version, quantized=True, dtype=torch.bfloat16)
        cases[name] = {"model": name}
        cases[f"{name}-dspark"] = {"model": name, "speculative_algorithm": "DSPARK"} | VERIFY_ALL
    return cases


def stored_formats(folder):
    cases = {}
    for name, (family, settings, writer, pattern) in QUANTIZED_MODELS.items():
        write_checkpoint(folder / name, family, **settings)
        shutil.rmtree(quantize_folder(folder / name, writer.config, matching(pattern, writer)))
        cases[name] = {"model": name} | BFLOAT16
    return cases


def gguf_formats(folder):
    cases = {}
    for name, (family, sizes, types, _) in GGUF_MODELS.items():
        checkpoint, file = write_pair(folder / f"gguf-{name}", family, types, sizes=sizes)
        shutil.rmtree(checkpoint)
        cases[f"gguf-{name}"] = {"model": str(file.relative_to(folder))}
    return cases


def drafters(folder):
    cases = {}
    for name in DRAFTERS:
        _, _, options = write_target_and_drafter(folder / name, name)
        if "speculative_draft_model_path" in options:
            options["speculative_draft_model_path"] = f"{name}/drafter"
        cases[f"drafter-{name}"] = {"model": name} | options | BFLOAT16 | VERIFY_ALL
    return cases
