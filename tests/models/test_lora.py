"""Adapters that PEFT wrote give the log-probabilities of PEFT's own model."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from longstride.config.sampling_params import SamplingParams
from tests.adapters import AdaptedPrompt, load_adapter, write_adapter
from tests.checkpoint.formats.gguf.cases import GDN
from tests.checkpoint.formats.gguf.converter import write_pair
from tests.checkpoints import SMOLLM, write_checkpoint
from tests.engines import generate, logprob_errors, new_engine, random_prompt
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine

TOLERANCE = 2e-4
PARAMS = SamplingParams(max_tokens=5, seed=0, logprobs=3, prompt_logprobs=3)
UNEVEN = {
    "use_rslora": True,
    "rank_pattern": {"in_proj_a": 1, r"layers\.1\..*[qu]p?_proj": 20},
    "alpha_pattern": {"down_proj": 2.5, "in_proj_z": 11},
    "exclude_modules": ["k_proj"],
}
ROOMY = {"enable_lora": True, "max_lora_rank": 20}


def check_against_peft(engine, adapted, folder, prompt=None):
    prompt = AdaptedPrompt(prompt or random_prompt(37), load_adapter(engine, folder))
    [run] = generate(engine, [(prompt, PARAMS)])

    assert logprob_errors(adapted, *run).max() < TOLERANCE
    with adapted.disable_adapter():
        assert logprob_errors(adapted, *run).max() > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", UNEVEN),
        ("qwen3_5_multimodal", {"dtype": torch.bfloat16}),  # with other names, and untrained pairs in its tower
        ("glm4v", {"dtype": torch.float16}),  # with biases, reordered heads and a fused gate_up_proj
        ("granitemoe", {"target_modules": ["q_proj", "o_proj"]}),  # with an output scale
        ("gemma4", {}),  # with GELU, shared keys and per-layer inputs
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),  # with rows in another order
        ("nemotron_h", {"target_modules": r".*\.mixer\.(in|up|down|v)_proj"}),  # with Mamba-2 and a plain MLP
    ],
)
def test_every_kind_of_projection_takes_its_adapter(tmp_path, family, settings):
    model = write_checkpoint(tmp_path, family)
    adapted = write_adapter(model, tmp_path / "adapter", **settings)
    check_against_peft(new_engine(tmp_path, **ROOMY), adapted, tmp_path / "adapter")


def test_real_smollm2_matches_peft(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    adapted = write_adapter(model, tmp_path, r=16, lora_alpha=32, std=0.01)
    engine = new_engine(SMOLLM, dtype="float32", context_length=64, cudagraph_capture_sizes=[1], enable_lora=True)
    prompt = AutoTokenizer.from_pretrained(SMOLLM).encode("The lighthouse keeper counted the ships each morning, and")
    check_against_peft(engine, adapted, tmp_path, prompt)


@pytest.mark.parametrize(("family", "sizes"), [("llama", {}), ("qwen3_5", GDN)])
def test_an_adapter_fits_a_gguf_file_whose_rows_were_reordered(tmp_path, family, sizes):
    folder, file = write_pair(tmp_path, family, "Q8_0", sizes=sizes)
    adapted = write_adapter(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tmp_path / "adapter")
    check_against_peft(new_engine(file, "reference", dtype="float32", **ROOMY), adapted, tmp_path / "adapter")


def test_each_rank_takes_its_shard_of_an_adapter(tmp_path):
    model = write_checkpoint(tmp_path, "qwen3_5", **SHARDABLE_GDN)
    adapted = write_adapter(model, tmp_path / "adapter", **UNEVEN)
    with threaded_engine(tmp_path, "cpu", tp=4, dcp=2, cudagraph_capture_sizes=[1], **ROOMY) as engine:
        check_against_peft(engine, adapted, tmp_path / "adapter")
