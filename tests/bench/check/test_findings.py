"""`longstride check` passes a sound engine, and names each fault that is put into one."""

import json
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from longstride.bench.check.against_transformers import check_tokenization, logprob_tolerance
from longstride.bench.check.result import Finding
from longstride.checkpoint.source import ModelSource
from longstride.cli import main
from longstride.engine.engine import Engine
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.models import qwen3_5
from longstride.models.layers.rope import read_rope
from tests.backends import ISAS
from tests.checkpoint.quantization.writers import fp8_blocks, gptq, modelopt_nvfp4, quantize_folder
from tests.checkpoints import edit_json, write_checkpoint
from tests.deepseek import write_deepseek
from tests.engines import new_engine
from tests.frontend.vocabularies import save, with_qwen2s_pattern, write_model
from tests.speculation.drafters import add_tensors, write_target_and_drafter

SMALL_ENGINE = ["--threads", "1", "--max-running-requests", "4", "--context-length", "256"]
NO_SPECULATION = "--speculative-algorithm none"

# The names of the findings.
SPECULATION = "speculation on, off"
ACCEPT_LENGTH = "accept length"
BATCHING = "batched, alone"
CACHING = "cached, cold"
STORED_FORMAT = "stored format"
TOKENIZATION = "tokenization"
TRANSFORMERS = "transformers"


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def check(capsys):
    """Runs the command, and returns the findings that it prints, by name."""

    def run(folder, flags=NO_SPECULATION):
        status = main(["check", str(folder), *SMALL_ENGINE, *flags.split()])
        findings = {}
        for line in capsys.readouterr().out.splitlines():
            finding = Finding(status=line[:9].strip(), name=line[9:30].strip(), detail=line[30:])
            findings[finding.name] = finding

        assert status == (1 if failed(findings) else 0)
        return findings

    return run


def failed(findings):
    return {name for name, finding in findings.items() if finding.status == "FAILED"}


def passed(findings):
    return {name for name, finding in findings.items() if finding.status == "ok"}


def test_a_sound_engine_passes_and_a_random_drafter_earns_nothing(check, tmp_path):
    target, *_ = write_target_and_drafter(tmp_path, "dflash-early")
    add_tensors(tmp_path, {"lm_head.weight": 10 * target.lm_head.weight})  # or the sampler's noise would decide

    findings = check(tmp_path, f"--speculative-draft-model-path {tmp_path}/drafter")
    assert passed(findings) == {SPECULATION, BATCHING, CACHING, TRANSFORMERS}
    assert findings[ACCEPT_LENGTH].status == "warning"
    assert "earns nothing" in findings[ACCEPT_LENGTH].detail


def test_a_model_that_repeats_itself_is_easy_to_draft(check, tmp_path):
    model = write_checkpoint(tmp_path, "llama")
    add_tensors(tmp_path, {"lm_head.weight": torch.zeros_like(model.lm_head.weight)})

    finding = check(tmp_path, "--disable-radix-cache")[ACCEPT_LENGTH]
    accept_length = float(finding.detail.split()[0])
    assert finding.status == "ok"
    assert 1.5 < accept_length < 2  # half of its outputs are greedy


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("qwen3_5_moe_multimodal", {}, "--hf-overrides.rope_theta 50"),
        ("qwen3_moe", {"fused": True}, "--quantization int8"),
        ("granitemoe", {"dtype": torch.bfloat16}, ""),
        ("gpt_oss", {}, "--quantization int8"),
        ("gemma4", {}, ""),
        ("nemotron_h", {}, ""),
        ("qwen4_exp", {}, "--quantization int8"),
        ("llama", {"tie_word_embeddings": True}, "--quantization int4 --kv-cache-dtype fp8"),
    ],
)
def test_each_family_and_format_agrees_with_transformers(check, tmp_path, family, settings, flags):
    write_checkpoint(tmp_path, family, **settings)
    findings = check(tmp_path, f"{NO_SPECULATION} {flags}")
    assert passed(findings) == {BATCHING, CACHING, TRANSFORMERS}


@pytest.mark.parametrize(
    ("version", "quantized", "status"),
    [("v4", False, "ok"), ("v4", True, "ok"), ("v41", False, "warning")],
)
def test_deepseek_is_compared_where_transformers_has_it(check, tmp_path, version, quantized, status):
    write_deepseek(tmp_path, version, quantized=quantized)
    findings = check(tmp_path, flags="")
    assert passed(findings) >= {SPECULATION, BATCHING, CACHING}
    assert findings[TRANSFORMERS].status == status


@pytest.mark.parametrize("writer", [gptq(), fp8_blocks(32), modelopt_nvfp4()], ids=["gptq", "fp8", "nvfp4"])
def test_a_quantized_checkpoint_is_compared_with_transformers(check, tmp_path, writer):
    folder = tmp_path / "model"
    write_checkpoint(folder, "qwen3_5_moe", dtype=torch.bfloat16)
    quantize_folder(folder, writer.config, lambda name: writer if ".experts." in name else None)

    findings = check(folder)
    assert TRANSFORMERS in passed(findings)
    assert findings[STORED_FORMAT].status == "ok", findings[STORED_FORMAT].detail


@pytest.mark.parametrize("flags", ["", "--dtype bfloat16", "--quantization int4"])
def test_wrong_arithmetic_is_caught(check, model_folder, monkeypatch, flags):
    def read_wrong_rope(*args, **kwargs):
        return replace(read_rope(*args, **kwargs), scale=2)

    monkeypatch.setattr(qwen3_5, "read_rope", read_wrong_rope)
    findings = check(model_folder, f"{NO_SPECULATION} {flags}")
    assert failed(findings) == {TRANSFORMERS}


def is_speculating(engine, request):
    return engine.speculator is not None


def is_batched(engine, request):
    return len(engine.scheduler.running) > 1


def has_cached_prefix(engine, request):
    return request.cached_tokens > 0


def change_last_bit(entry):
    return entry._replace(logprob=entry.logprob * (1 + 2**-23))


@pytest.mark.parametrize(
    ("is_inexact", "expected"),
    [
        (is_speculating, {SPECULATION}),
        (is_batched, {BATCHING, CACHING}),
        (has_cached_prefix, {CACHING}),
    ],
)
def test_a_change_in_the_last_bit_is_caught(check, model_folder, monkeypatch, is_inexact, expected):
    exact_step = Engine.step

    def inexact_step(engine):
        requests = dict(engine.scheduler.requests)
        outputs = exact_step(engine)
        for output in outputs:
            if is_inexact(engine, requests[output.request_id]):
                output.logprobs = [change_last_bit(entry) for entry in output.logprobs]
        return outputs

    monkeypatch.setattr(Engine, "step", inexact_step)
    assert failed(check(model_folder, flags="")) == expected


def test_without_transformers_the_rest_still_runs(check, model_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)

    findings = check(model_folder)
    assert passed(findings) == {BATCHING, CACHING}
    assert "pip install transformers" in findings[TRANSFORMERS].detail
    assert findings[TOKENIZATION] == Finding(TOKENIZATION, "skipped", "it needs transformers")


def test_other_token_ids_than_those_of_transformers_are_caught(tmp_path):
    source = ModelSource(save(with_qwen2s_pattern(), tmp_path))
    qwen2_tokenizer = Tokenizer(source)
    edit_json(tmp_path / "config.json", model_type="qwen3_5")
    qwen3_5_tokenizer = Tokenizer(source)

    assert check_tokenization(source, qwen3_5_tokenizer).status == "ok"
    finding = check_tokenization(source, qwen2_tokenizer)
    assert finding.status == "FAILED"
    assert "Hindi" in finding.detail


def test_no_code_from_the_checkpoint_is_run(check, tmp_path):
    marker_file = tmp_path / "ran"
    write_checkpoint(tmp_path, "llama")
    (tmp_path / "custom.py").write_text(f"open({json.dumps(str(marker_file))}, 'w')")
    edit_json(tmp_path / "config.json", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})

    findings = check(tmp_path, f"{NO_SPECULATION} --trust-remote-code")
    assert TRANSFORMERS in passed(findings)
    assert not marker_file.exists()


@pytest.mark.parametrize("isa", ISAS)
def test_the_limit_for_int8_weights_follows_the_instruction_sets_activations(model_folder, isa):
    has_16_bit_activations = isa in ("avx512", "avx2", "portable")
    with closing(new_engine(model_folder, isa, quantization="int8", context_length=64)) as engine:
        assert logprob_tolerance(engine) == (0.05 if has_16_bit_activations else 0.2)
