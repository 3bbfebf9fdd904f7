"""The command lines of SGLang, vLLM and llama-server become the options that they mean."""

import re

import pytest
import typer

from longstride.cli.app import app
from longstride.config.compat.flags import (
    FOREIGN_FLAGS,
    IMPLIED_DEFAULTS,
    SPELLINGS,
    VALUE_SPELLINGS,
    Arity,
    negate_flag,
)
from longstride.config.options import EngineOptions


@pytest.fixture(scope="module")
def serve_command():
    return typer.main.get_command(app).commands["serve"]


@pytest.fixture(scope="module")
def own_flags(serve_command):
    names = {"--model", "--help"}
    for parameter in serve_command.params:
        names.update(parameter.opts)
    return names


@pytest.mark.parametrize("line", ["m text", "--model-path m text", "text --model=m", "m -- --text", "m '- a list'"])
def test_the_model_is_a_positional_argument_or_a_flag(parse_generate, line):
    assert parse_generate(line) == ("m", EngineOptions())


def test_aliases_lists_and_underscores_mix_with_positional_arguments(parse_generate):
    line = "--cudagraph-capture-sizes 1 2 4 m --max_model_len=99 --disable-cuda-graph text --gpu-memory-utilization 0.5"
    expected = EngineOptions(
        cudagraph_capture_sizes=[1, 2, 4],
        context_length=99,
        enforce_eager=True,
        mem_fraction_static=0.5,
    )
    assert parse_generate(line) == ("m", expected)


def test_ignored_flags_get_their_notices_in_order(parse_generate, caplog):
    line = "--attention-backend fa3 --trust-remote-code m text --enable-metrics"
    assert parse_generate(line) == ("m", EngineOptions())

    named_flags = [message.split()[0] for message in caplog.messages]
    assert named_flags == ["--attention-backend", "--trust-remote-code", "--enable-metrics"]


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--tp 1 -tp 1 --tp-size=1 --dcp-size 1 -dcp 1 -pp 1 --cpu-moe-layers 0 --no-enable-tower-connector-lora", {}),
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
def test_other_spellings_are_honoured_without_a_notice(parse_generate, caplog, line, options):
    assert parse_generate(f"{line} m text") == ("m", EngineOptions(**options))
    assert not caplog.messages


@pytest.mark.parametrize(
    "line",
    [
        *(f"--quantization {name}" for name in ("gptq", "gptq_marlin", "awq", "moe_wna16", "compressed-tensors")),
        "-O3",
        "-cc.mode=3",
        "--media-io-kwargs.video.fps 2",
        "--cuda-graph-bs-decode 1 2 4",
        "--no-enable-chunked-prefill",
        """-sc '{"draft_tensor_parallel_size": 1}'""",
    ],
)
def test_a_flag_with_no_effect_gets_one_notice(parse_generate, caplog, line):
    assert parse_generate(f"{line} m text") == ("m", EngineOptions())

    [notice] = caplog.messages
    assert "is ignored: " in notice


def test_every_translation_in_the_table_leads_to_a_known_flag(own_flags):
    known_flags = own_flags | FOREIGN_FLAGS.keys() | SPELLINGS.keys()
    for translations in (SPELLINGS, VALUE_SPELLINGS, IMPLIED_DEFAULTS):
        for translation in translations.values():
            name = re.split("[.=]", translation)[0]
            assert name in known_flags or negate_flag(name) in known_flags


def test_only_the_hub_token_and_the_dp_size_are_both_our_flags_and_in_the_table(own_flags):
    """It is in the table for `LLM`, which has no such keyword."""
    assert own_flags & FOREIGN_FLAGS.keys() == {"--hf-token", "--dp", "--dp-size", "--data-parallel-size"}


@pytest.mark.parametrize(
    "names",
    [
        "data-parallel-external-lb enable-ep-weight-filter numa-bind pt-load-map-location",
        "abort-on-priority-when-disabled deepep-dispatcher-output-dtype enable-hisparse mooncake-ib-device",
        "dry-sequence-breaker models-autoload spec-draft-p-min spec-ngram-map-k-size-m webui-config",
    ],
    ids=["vllm", "sglang", "llama-server"],
)
def test_a_sample_of_each_servers_newer_flags_is_in_the_table(names):
    assert {f"--{name}" for name in names.split()} <= FOREIGN_FLAGS.keys() | SPELLINGS.keys()


def test_every_foreign_flag_is_ignored_or_refused_with_its_reason(serve_command, own_flags, caplog):
    for name in FOREIGN_FLAGS.keys() - own_flags:
        flag = FOREIGN_FLAGS[name]
        argv = [name]
        if flag.arity is not Arity.SWITCH:
            argv.append("{}" if flag.ignored_keys else "7")

        caplog.clear()
        context = serve_command.make_context("serve", [*argv, "m"])

        assert context.params["model"] == "m"
        if flag.is_ignored:
            assert not context.obj.messages
            assert caplog.messages == [f"{name} is ignored: {flag.reason}"]
        else:
            [error] = context.obj.messages
            assert flag.reason in error


def test_a_whole_line_of_llama_server_is_understood(serve, caplog):
    served = serve(
        "-ngl 99 -fa -hf a/b:Q4_K_M -c 8192 -t 6 -np 2 -ub 512 --jinja --no-mmap -a chat --n-cpu-moe 20 --top-k 20 "
        "--temp 0.6 -fa on -n -1 --dry-multiplier 0.0"
    )

    assert served.model == "a/b:Q4_K_M"
    assert served.settings.model_names == ("chat",)
    assert served.options == EngineOptions(
        context_length=8192,
        threads=6,
        max_running_requests=2,
        chunked_prefill_size=512,
        cpu_moe_layers=20,
        override_generation_config={"top_k": 20, "temperature": 0.6},
    )
    assert len(caplog.messages) == 4


@pytest.mark.parametrize("flag", ["-md", "--model-draft", "-hfd", "--spec-draft-hf"])
def test_llama_servers_draft_model_is_taken(serve, flag):
    assert serve(f"-hf a/b {flag} a/c-GGUF:Q8_0").options.speculative_draft_model_path == "a/c-GGUF:Q8_0"


def test_a_commands_own_flag_wins_over_llama_servers_spelling(parse_generate):
    """Here --top-k is the request's, and not a sampling default."""
    assert parse_generate("-m m --cpu-moe text -c 0 --top-k 5") == ("m", EngineOptions(cpu_moe_layers=999))


def test_llama_servers_negative_and_fractional_values_are_not_flags(parse_generate):
    line = "-m m text -t -1 -np -1 -dev none --temp .7 --presence-penalty -.5"
    defaults = {"temperature": 0.7, "presence_penalty": -0.5, "repeat_last_n": 64}
    assert parse_generate(line) == ("m", EngineOptions(device="cpu", override_generation_config=defaults))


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
