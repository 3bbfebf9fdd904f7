"""The small models that the tests convert to GGUF, and how they are compared with their checkpoints."""

from typing import NamedTuple

from longstride.config.sampling_params import SamplingParams
from tests.checkpoint.formats.gguf.converter import tokenizer_metadata
from tests.checkpoint.helpers import prompt_logprobs
from tests.engines import random_prompt
from tests.frontend.vocabularies import TEMPLATE, VOCAB_SIZE, byte_level
from tests.models.test_against_transformers import SHAPES

JOBS = [(random_prompt(40), SamplingParams(max_tokens=1, temperature=0, logprobs=0, prompt_logprobs=0))]
SMALL_LLM = {"threads": 1, "context_length": 128, "max_running_requests": 1, "speculative_algorithm": "none"}
TOKENIZER_METADATA = tokenizer_metadata(byte_level(), VOCAB_SIZE) | {"tokenizer.chat_template": TEMPLATE}

GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 32}
# The K types need rows that are multiples of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
WIDE_GDN = WIDE | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 128}
WIDE_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}

_LLAMA3_2_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_Q4_K_M = {r"^output|_v\.|down": "Q6_K", "ssm_out|attn_qkv": "Q5_K", "alpha|beta": "F32", "": "Q4_K"}
# The types of Unsloth's UD-Q4_K_M files, in which a layer's gate and up projections may differ.
UD_Q4_K_M = {
    r"0\.ffn_gate": "IQ3_S",
    r"1\.ffn_up": "Q3_K",
    r"2\.ffn_up|attn_gate": "Q4_K",
    "ffn_(gate|up)|ssm_out": "IQ4_XS",
    "down|attn_k": "IQ4_NL",
} | _Q4_K_M
_LOW_BITS = {
    "gate_exps": "IQ2_XXS",
    "up_exps": "IQ2_XS",
    "down_exps": "IQ3_XXS",
    "gate_shexp": "IQ3_S",
    "up_shexp": "Q3_K",
    "embd|ssm_out": "IQ2_S",
    "": "Q2_K",
}


class FloatModel(NamedTuple):
    family: str
    sizes: dict


class QuantizedModel(NamedTuple):
    family: str
    sizes: dict
    types: dict
    formats: set[str]  # in which its weights must be held, apart from the routers' floats


_LLAMA3 = FloatModel(*SHAPES["llama3-rope"])
FLOAT_MODELS = {
    "llama-bias": FloatModel("llama", {"attention_bias": True}),
    "llama-linear-rope": FloatModel(*SHAPES["llama-linear-rope"]),
    "llama3-rope": FloatModel("llama", {"head_dim": 64, "rope_parameters": _LLAMA3.sizes["rope_parameters"]}),
    "llama3.2-rope": FloatModel("llama", {"rope_parameters": _LLAMA3_2_ROPE}),
    "qwen3-yarn": FloatModel(*SHAPES["qwen3-yarn"]),
    "qwen3-moe": FloatModel("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3.5-tied": FloatModel("qwen3_5", GDN | {"tie_word_embeddings": True}),
    "qwen3.5-moe": FloatModel("qwen3_5_moe", GDN),
    "granite": FloatModel("granitemoe", {}),
    "granite-4": FloatModel("granitemoehybrid", {"mamba_n_groups": 2}),
    "nemotron": FloatModel("nemotron_h", {"moe_latent_size": 32}),
    "qwen3-next": FloatModel("qwen3_next", GDN),
    "flash-next": FloatModel("qwen4_exp", GDN),
    "qwen2": FloatModel("qwen2", {}),
    "mistral": FloatModel("mistral", {"sliding_window": None}),
    "ministral-3": FloatModel("ministral3", {}),
    "gemma4": FloatModel("gemma4", {}),
    "gemma4-moe": FloatModel("gemma4_moe", {}),
}
QUANTIZED_MODELS = {
    "gpt-oss": QuantizedModel(
        "gpt_oss", {"intermediate_size": 64, "swiglu_limit": 7.0}, {"exps": "MXFP4", "": "Q8_0"}, {"mxfp4", "int8"}
    ),
    "llama": QuantizedModel("llama", WIDE, _Q4_K_M, {"int4-k", "int6-k"}),
    "qwen3.5-moe": QuantizedModel("qwen3_5_moe", WIDE_GDN | WIDE_EXPERTS, _Q4_K_M, {"int4-k", "int5-k", "int6-k"}),
    "qwen3.5-ud": QuantizedModel(
        "qwen3_5", WIDE_GDN, UD_Q4_K_M, {"iq4", "iq4-nl", "iq3-s", "int3-k", "int4-k", "int5-k", "int6-k"}
    ),
    "qwen3.5-moe-low-bits": QuantizedModel(
        "qwen3_5_moe",
        WIDE_GDN | WIDE_EXPERTS,
        _LOW_BITS,
        {"iq2-xxs", "iq2-xs", "iq2-s", "iq3-xxs", "iq3-s", "int2-k", "int3-k"},
    ),
    "qwen3.5-moe-nvfp4": QuantizedModel(
        "qwen3_5_moe",
        GDN | {"moe_intermediate_size": 64},
        {"exps|ssm_out|attn": "NVFP4", "": "Q8_0"},
        {"nvfp4", "int8"},
    ),
    "gemma4-nvfp4": QuantizedModel(
        "gemma4_moe", {"moe_intermediate_size": 64}, {"exps": "NVFP4", "": "Q8_0"}, {"nvfp4", "int8"}
    ),
    "qwen3-gate-unlike-up": QuantizedModel("qwen3", WIDE, {"gate": "Q4_K", "": "Q5_K"}, {"int5-k"}),
    "qwen3.5-small-blocks": QuantizedModel(
        "qwen3_5",
        GDN,
        {"down": "Q4_1", "ssm_out": "Q5_1", "embd": "Q8_0", "attn": "Q5_0", "": "Q4_0"},
        {"int4", "int5", "int8", "int4-mins", "int5-mins"},
    ),
    "granite": QuantizedModel(
        "granitemoe", {"intermediate_size": 64}, {"exps": "MXFP4", "": "Q8_0"}, {"mxfp4", "int8"}
    ),
}


def logprob_differences(engine, other_engine):
    return abs(prompt_logprobs(engine, JOBS) - prompt_logprobs(other_engine, JOBS))
