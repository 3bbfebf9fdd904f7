import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from longstride import LongstrideError
from longstride.cli import commands, main
from longstride.config.options import EngineOptions, flag
from longstride.config.peer_flags import IMPLIED, PEER_FLAGS, SPELLINGS, VALUE_SPELLINGS, opposite
from longstride.server.settings import ServerSettings


@pytest.fixture
def parse(monkeypatch):
    """What a `generate` line would load."""

    def run(line):
        seen = []

        def record(*arguments):
            seen.extend(arguments)
            raise LongstrideError("far enough")

        monkeypatch.setattr(commands, "_loaded", record)
        main(["generate", *shlex.split(line)])
        return tuple(seen)

    return run


@pytest.mark.parametrize("line", ["m text", "--model-path m text", "text --model=m", "m -- --text", "m '- a list'"])
def test_spellings_of_the_model(parse, line):
    assert parse(line) == ("m", EngineOptions())


def test_aliases_lists_and_underscores(parse):
    line = "--cudagraph-capture-sizes 1 2 4 m --max_model_len=99 --disable-cuda-graph text --gpu-memory-utilization 0.5"
    expected = EngineOptions(
        cudagraph_capture_sizes=[1, 2, 4], context_length=99, enforce_eager=True, mem_fraction_static=0.5
    )
    assert parse(line) == ("m", expected)


def test_peer_flags_get_a_notice(parse, caplog):
    assert parse("--attention-backend fa3 --trust-remote-code m text --enable-metrics") == ("m", EngineOptions())
    assert [line.split()[0] for line in caplog.messages] == [
        "--attention-backend",
        "--trust-remote-code",
        "--enable-metrics",
    ]


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--tp 1 -tp 1 --tp-size=1 --dcp-size 1 -dcp 1 -pp 1 --cpu-moe-layers 0 --no-enable-lora", {}),
        ("--dtype half --kv-cache-dtype fp8", {"dtype": "float16", "kv_cache_dtype": "fp8_e4m3"}),
        ("--dtype float --load-format safetensors", {"dtype": "float32"}),
        ("--kv-cache-dtype bfloat16 -q int8", {"kv_cache_dtype": "bf16", "quantization": "int8"}),
        ("--max-model-len 32k --max-num-batched-tokens 2K", {"context_length": 32000, "chunked_prefill_size": 2048}),
        ("--max-model-len 25.6k --chunked-prefill-size -1", {"context_length": 25600}),
        ("--max-model-len auto --max-total-tokens 1M", {"max_total_tokens": 2**20}),
        ("--max-model-len -1 --enforce-eager --no-enforce-eager --enable-prefix-caching", {}),
        (
            "--no-enable-prefix-caching --generation-config vllm",
            {"disable_radix_cache": True, "sampling_defaults": "openai"},
        ),
        ("--speculative-algorithm EAGLE", {"speculative_algorithm": "NEXTN"}),
        (
            "-sc.method qwen3_next_mtp --speculative_config.num-speculative-tokens=2",
            {"speculative_algorithm": "NEXTN", "speculative_num_steps": 2},
        ),
        (
            """--hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c x.y --rope-scaling '{"factor": 2}'""",
            {"json_model_override_args": {"a": {"b": 1, "c": "x.y"}, "rope_scaling": {"factor": 2}}},
        ),
    ],
)
def test_peers_spellings_are_honoured_without_a_notice(parse, caplog, line, options):
    assert parse(f"{line} m text") == ("m", EngineOptions(**options))
    assert not caplog.messages


@pytest.mark.parametrize(
    "line",
    [
        *(f"--quantization {name}" for name in ("gptq", "gptq_marlin", "awq", "moe_wna16", "compressed-tensors")),
        "-O3",
        "-cc.mode=3",
        "--limit-mm-per-prompt.image 0",
        "--cuda-graph-bs-decode 1 2 4",
        "--no-enable-chunked-prefill",
        """-sc '{"draft_tensor_parallel_size": 1}'""",
    ],
)
def test_what_has_no_effect_gets_one_notice(parse, caplog, line):
    assert parse(f"{line} m text") == ("m", EngineOptions())
    assert ["is ignored: " in message for message in caplog.messages] == [True]


def test_every_peer_flag_is_accepted_with_its_reason_or_refused_with_it(caplog):
    command = typer.main.get_command(commands.app).commands["serve"]
    own = {name for parameter in command.params for name in parameter.opts} | {"--model", "--help"}
    for meant in (*SPELLINGS.values(), *VALUE_SPELLINGS.values(), *IMPLIED.values()):
        name = re.split("[.=]", meant)[0]
        assert {name, opposite(name)} & (own | PEER_FLAGS.keys() | SPELLINGS.keys())
    assert own & PEER_FLAGS.keys() == {"--hf-token"}
    for name in PEER_FLAGS.keys() - own:
        peer = PEER_FLAGS[name]
        caplog.clear()
        value = [] if peer.kind == "switches" else ["{}" if peer.keys else "7"]
        context = command.make_context("serve", [name, *value, "m"])
        assert context.params["model"] == "m"
        if peer.only is None:
            context.obj.raise_if_any()
            assert caplog.messages == [f"{name} is ignored: {peer.reason}"]
        else:
            with pytest.raises(LongstrideError, match=re.escape(peer.reason)):
                context.obj.raise_if_any()


def test_a_line_of_llama_server(parse, serve, caplog):
    line = "-ngl 99 -fa -hf a/b:Q4_K_M -c 8192 -t 6 -np 2 -ub 512 --jinja --no-mmap -a chat --n-cpu-moe 20 --top-k 20"
    served = serve(f"{line} --temp 0.6 -fa on -n -1 --dry-multiplier 0.0")
    assert (served.model, served.settings.model_names) == ("a/b:Q4_K_M", ("chat",))
    assert served.options == EngineOptions(
        context_length=8192,
        threads=6,
        max_running_requests=2,
        chunked_prefill_size=512,
        cpu_moe_layers=20,
        override_generation_config={"top_k": 20, "temperature": 0.6},
    )
    assert len(caplog.messages) == 4
    assert parse("-m m --cpu-moe text -c 0 --top-k 5") == ("m", EngineOptions(cpu_moe_layers=999))
    defaults = {"temperature": 0.7, "presence_penalty": -0.5, "repeat_last_n": 64}
    cool = EngineOptions(device="cpu", override_generation_config=defaults)
    assert parse("-m m text -t -1 -np -1 -dev none --temp .7 --presence-penalty -.5") == ("m", cool)


@pytest.mark.parametrize(
    ("line", "defaults"),
    [
        ("--repeat-penalty 1.1", {"repetition_penalty": 1.1, "repeat_last_n": 64}),
        ("--frequency-penalty 1", {"frequency_penalty": 1, "repeat_last_n": 64}),
        ("--repeat-last-n 256 --repeat-penalty 1.1", {"repetition_penalty": 1.1, "repeat_last_n": 256}),
        ("--presence-penalty 1 --repeat-last-n 0", {"presence_penalty": 1, "repeat_last_n": 0}),
        ("--override-generation-config.repetition_penalty 1.1", {"repetition_penalty": 1.1}),
        ("""--temp 0.5 --override-generation-config '{"top_k": 3}'""", {"temperature": 0.5, "top_k": 3}),
    ],
)
def test_only_llama_servers_penalties_count_the_last_64_tokens(serve, line, defaults):
    assert serve(f"m {line}").options.override_generation_config == defaults


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("-ngl 0 --no-cache-prompt", {"device": "cpu", "disable_radix_cache": True}),
        ("--seed 0", {"random_seed": 0}),
        ("-s 5", {"random_seed": 5}),
        ("--seed -1 --reasoning auto --reasoning-format deepseek --max-logprobs 20 --typical 1.0", {}),
        ("--reasoning-format none", {"reasoning_parser": "none"}),
        (
            "-rea off --reasoning-effort low",
            {"default_chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"}},
        ),
    ],
)
def test_flags_that_change_outputs_are_honoured(serve, caplog, line, options):
    assert serve(f"m {line}").options == EngineOptions(**options)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("""--allowed-origins '["https://a", "https://b"]'""", {"allowed_origins": ("https://a", "https://b")}),
        ("--cors-origins https://a,https://b", {"allowed_origins": ("https://a", "https://b")}),
        ("--allowed-hosts [::1] a.example --host ::", {"allowed_hosts": ("[::1]", "a.example"), "host": "::"}),
        (
            "--allowed-methods GET POST --allow-credentials",
            {"allowed_methods": ("GET", "POST"), "allow_credentials": True},
        ),
        ("--enable-log-requests --max-log-len 9", {"enable_log_requests": True, "max_log_len": 9}),
        ("--log-requests=false --no-webui --ui --model-type llm", {}),
        ("--no-ui --disable-fastapi-docs", {"webui": False, "disable_fastapi_docs": True}),
        ("--enable-request-id-headers", {"enable_request_id_headers": True}),
        (
            "--log-requests --log-requests-level 1",
            {"enable_log_requests": True, "enable_log_outputs": True, "max_log_len": 0},
        ),
    ],
)
def test_flags_of_access_and_logging_are_honoured(serve, caplog, line, settings):
    assert serve(f"m {line}").settings == ServerSettings(model_names=("m",), **settings)
    assert not caplog.messages


def test_the_hubs_flags_set_its_variables(serve, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    serve("m -hft new --offline")
    assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_OFFLINE"]) == ("new", "1")


def test_all_refusals_come_at_once(refuse):
    wrong = [
        "--enable-lora",
        "--root-path /llm",
        "--ssl-keyfile k",
        "--scheduling-policy priority",
        "--schedule-policy priority",
        "--enable-priority-scheduling",
        "--enable-force-include-usage",
        "--reasoning-format deepseek-legacy",
        "--max-logprobs 100",
        "--structured-outputs-config.disable_any_whitespace true",
        "--no-jinja",
        "--log-file server.log",
        "--mirostat 2",
        "--max-modle-len 5",
        "--config absent.yaml",
        "--port http",
        "--threads many",
        "--dtype int3",
        "--max-running-requests 0",
        "--json-model-override-args {a:1}",
        "--dcp-size 3",
        "--speculative-eagle-topk 4",
        "--api-key=",
        "--allowed-hosts a/b",
        "--allowed-origins example.com",
        "--tool-call-parser absent",
        "--reasoning-parser absent",
        "--override-generation-config.top_p 3",
        "--override-generation-config.typical_p 1",
    ]
    lines = refuse("m " + " ".join(wrong)).splitlines()
    assert len(lines) == len(wrong) and all(line.startswith("error: ") for line in lines)
    for words in wrong:
        assert any(re.split("[ .=]", words)[0] in line for line in lines), words
    with pytest.raises(LongstrideError, match=r"(?s)--enable-lora.*unknown option colour.*--dtype.*--threads"):
        EngineOptions.from_keywords({"enable_lora": True, "colour": 1, "dtype": "int3", "threads": 0})


def test_keywords_are_treated_as_flags_are(caplog):
    keywords = {"tensor_parallel_size": 1, "trust_remote_code": True, "enable_prefix_caching": False, "dtype": "half"}
    assert EngineOptions.from_keywords(keywords) == EngineOptions(disable_radix_cache=True, dtype="float16")
    assert len(caplog.messages) == 1
    with pytest.raises(LongstrideError, match="only by --tp-size"):
        EngineOptions.from_keywords({"dp_size": 2})


def test_a_yaml_file_gives_flags_that_the_line_overrides(parse, tmp_path):
    file = tmp_path / "server.yaml"
    file.write_text(
        "model: m\nmax_model_len: 8k\nthreads: 3\nenforce-eager: true\nenable-prefix-caching: false\ntp: 1\n"
        "cudagraph-capture-sizes: [1, 2]\nspeculative-config: {method: ngram}\n",
        encoding="utf-8-sig",
    )
    saved = {"context_length": 8000, "disable_radix_cache": True, "speculative_algorithm": "NGRAM"}
    expected = EngineOptions(**saved, threads=3, enforce_eager=True, cudagraph_capture_sizes=[1, 2])
    assert parse(f"text --config {file}") == ("m", expected)
    line = f"other text --threads 2 --config {file} --no-enforce-eager --cudagraph-capture-sizes 4"
    assert parse(line) == ("other", EngineOptions(**saved, threads=2, cudagraph_capture_sizes=[4]))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("serve m --max-modle-len 5", "the nearest is --max-model-len"),
        ("bench step m --zzz", "unknown flag --zzz; the nearest is"),
        ("serve m --threads", "--threads needs a value"),
        ("serve m --threads 0", "positive integer"),
        ("serve m --port http", "--port"),
        ("serve m --dtype int3", "one of auto, bfloat16"),
        ("generate m text --top-p 3", "top_p"),
        ("serve m --dp 2", "--dp 2 is not supported: ranks work together only by"),
        ("serve m --tp 6 --dcp-size 4", "--dcp-size 4 does not divide --tp-size 6; use --dcp-size 1 or 2 or 3 or 6"),
        ("serve m --speculative-algorithm EAGLE3", "only DFlash and DSpark"),
        ("serve m --quantization bitsandbytes", "one of int8"),
        ("serve m --max-model-len 1.5K", "positive integer"),
        ("serve m --hf-overrides {a:1}", "not JSON"),
        ("serve m --threads.many 1", "unknown flag --threads.many"),
        ("serve m --enforce-eager=3", "give it no value"),
        ("serve m --api-key=", "--api-key is empty"),
        ("serve m --config absent.yaml", "cannot read absent.yaml"),
        ("serve m --host=", "--host is empty"),
        ("serve m --served-model-name=", "--served-model-name is empty"),
        ("serve m --allowed-origins [a]", "JSON array of strings"),
        ("serve m --allowed-origins app.example.com", "--allowed-origins has"),
        ("draft train m --output o", "--prompts"),
        ("serve", "MODEL"),
        ("srve", "serve"),
    ],
)
def test_a_bad_line_is_one_line_of_error(capsys, line, complaint):
    assert main(line.split()) != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ") and complaint in message


def test_help_and_the_manual_list_every_engine_flag(capsys):
    assert main(["serve", "--help"]) == 0
    help_text, manual = capsys.readouterr().out, (Path(__file__).parents[2] / "docs/cli.md").read_text()
    for option in dataclasses.fields(EngineOptions):
        for name in map(flag, (option.name, *option.metadata["aliases"])):
            assert name in help_text and name in manual


def test_help_imports_nothing_heavy():
    code = "import sys; from longstride.cli import main; main(['serve', '--help']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in modules
    assert not {"torch", "numpy", "fastapi", "tokenizers"} & set(modules)
