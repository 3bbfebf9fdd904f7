"""`longstride check` passes a sound engine, and names each fault that is put into one."""

import json
import sys

import pytest
import torch

from longstride.bench.check.findings import tokenization_finding
from longstride.checkpoint.source import ModelSource
from longstride.cli import main
from longstride.engine.engine import Engine
from longstride.frontend.tokenizer import Tokenizer
from longstride.models import qwen3_5
from longstride.models.layers.rope import read_rope
from tests.checkpoint.writers import fp8_blocks, gptq, quantize_folder
from tests.checkpoints import edit_json, write_checkpoint
from tests.deepseek import write_deepseek
from tests.frontend.vocabularies import save, with_qwen2s_pattern, write_model
from tests.speculation.drafters import add_tensors, write_pair

SMALL = ["--threads", "1", "--max-running-requests", "4", "--context-length", "256"]
SPECULATION, BATCH, CACHE, ORACLE = "speculation on, off", "batched, alone", "cached, cold", "transformers"
TOKENS = "tokenization"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def check(capsys):
    """Gives each line's status and detail by its name."""

    def run(folder, flags="--speculative-algorithm none"):
        status = main(["check", str(folder), *SMALL, *flags.split()])
        lines = {line[9:30].strip(): (line[:9].strip(), line[30:]) for line in capsys.readouterr().out.splitlines()}
        assert status == bool(failed(lines))
        return lines

    return run


def failed(lines):
    return {name for name, (status, _) in lines.items() if status == "FAILED"}


def passed(lines):
    return {name for name, (status, _) in lines.items() if status == "ok"}


def test_a_sound_engine_passes_and_a_random_drafter_earns_nothing(check, tmp_path):
    target, *_ = write_pair(tmp_path, "dflash-early")
    add_tensors(tmp_path, {"lm_head.weight": 10 * target.lm_head.weight})  # or the sampler's noise would decide
    lines = check(tmp_path, f"--speculative-draft-model-path {tmp_path}/drafter")
    assert passed(lines) == {SPECULATION, BATCH, CACHE, ORACLE}
    assert lines["accept length"][0] == "warning" and "earns nothing" in lines["accept length"][1]


def test_a_model_that_repeats_itself_is_easy_to_draft(check, tmp_path):
    add_tensors(tmp_path, {"lm_head.weight": 0 * write_checkpoint(tmp_path, "llama").lm_head.weight})
    status, detail = check(tmp_path, "--disable-radix-cache")["accept length"]
    assert status == "ok" and 1.5 < float(detail.split()[0]) < 2  # half of its answers are greedy


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("qwen3_5_moe_multimodal", {}, "--hf-overrides.rope_theta 50"),
        ("qwen3_moe", {"fused": True}, "--quantization int8"),
        ("granitemoe", {"dtype": torch.bfloat16}, ""),
        ("llama", {"tie_word_embeddings": True}, "--quantization int4 --kv-cache-dtype fp8"),
    ],
)
def test_each_family_and_format_agrees_with_transformers(check, tmp_path, family, settings, flags):
    write_checkpoint(tmp_path, family, **settings)
    assert passed(check(tmp_path, f"--speculative-algorithm none {flags}")) == {BATCH, CACHE, ORACLE}


@pytest.mark.parametrize(("version", "quantized"), [("v4", False), ("v4", True), ("v41", False)])
def test_deepseek_is_compared_where_transformers_has_it(check, tmp_path, version, quantized):
    write_deepseek(tmp_path, version, quantized=quantized)
    lines = check(tmp_path, "")
    assert passed(lines) >= {SPECULATION, BATCH, CACHE} and lines[ORACLE][0] == ("ok" if version == "v4" else "warning")


@pytest.mark.parametrize("writer", [gptq(), fp8_blocks(32)], ids=["gptq", "fp8"])
def test_a_quantised_checkpoint_needs_no_quantisation_library(check, tmp_path, writer):
    write_checkpoint(tmp_path / "model", "qwen3_5_moe", dtype=torch.bfloat16)
    quantize_folder(tmp_path / "model", writer.config, lambda name: ".experts." in name and writer)
    assert ORACLE in passed(check(tmp_path / "model"))


@pytest.mark.parametrize("flags", ["", "--dtype bfloat16", "--quantization int4"])
def test_wrong_arithmetic_is_caught(check, folder, monkeypatch, flags):
    monkeypatch.setattr(qwen3_5, "read_rope", lambda *args, **more: read_rope(*args, **more)._replace(scale=2))
    assert failed(check(folder, f"--speculative-algorithm none {flags}")) == {ORACLE}


@pytest.mark.parametrize(
    ("spoilt", "expected"),
    [
        (lambda engine, request: engine.speculator is not None, {SPECULATION}),
        (lambda engine, request: len(engine.scheduler.running) > 1, {BATCH, CACHE}),
        (lambda engine, request: request.cached_tokens > 0, {CACHE}),
    ],
)
def test_the_last_bit_is_caught(check, folder, monkeypatch, spoilt, expected):
    step = Engine.step

    def inexact(engine):
        requests = dict(engine.scheduler.requests)
        outputs = step(engine)
        for output in outputs:
            if spoilt(engine, requests[output.request_id]):
                output.logprobs = [entry._replace(logprob=entry.logprob * (1 + 2**-23)) for entry in output.logprobs]
        return outputs

    monkeypatch.setattr(Engine, "step", inexact)
    assert failed(check(folder, "")) == expected


def test_without_transformers_the_rest_still_runs(check, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    lines = check(folder)
    assert passed(lines) == {BATCH, CACHE} and "pip install transformers" in lines[ORACLE][1]
    assert lines[TOKENS] == ("skipped", "it needs transformers")


def test_other_token_ids_than_transformers_are_caught(tmp_path):
    files = ModelSource(save(with_qwen2s_pattern(), tmp_path))
    as_stored = Tokenizer(files)
    edit_json(tmp_path / "config.json", model_type="qwen3_5")
    assert tokenization_finding(files, Tokenizer(files)).status == "ok"
    finding = tokenization_finding(files, as_stored)
    assert finding.status == "FAILED" and "Hindi" in finding.detail


def test_no_code_from_the_checkpoint_is_run(check, tmp_path):
    write_checkpoint(tmp_path, "llama")
    (tmp_path / "custom.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    edit_json(tmp_path / "config.json", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    assert ORACLE in passed(check(tmp_path, "--speculative-algorithm none --trust-remote-code"))
    assert not (tmp_path / "ran").exists()
