"""Qwen4 and Qwen3.8-Flash-Next: bit-exactness, the n-gram table's formats, the MTP layer, and what is refused."""

import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.training.target import FrozenTarget
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.checkpoint.helpers import edit_tensors
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import completions, generate, logprob_errors, new_engine, random_prompt, without_ids
from tests.models.test_against_transformers import FLOAT32_TOLERANCE, WITH_LOGPROBS
from tests.models.test_mamba2 import MODEL, check_random_traffic
from tests.parallel.threads import SHARDABLE_GDN, threaded_engine
from tests.speculation.draft_checks import assert_sampled_from, collect_draft_steps
from tests.speculation.drafters import add_tensors, random_tensors, replace_proposals
from tests.speculation.references import with_prefix

TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
cpu = pytest.mark.parametrize("backend", ISAS[:1])


def add_qwen4_mtp(folder):
    """Adds an MTP layer that is a copy of the model's last layer and output mixer, and returns its tensors."""
    stored = load_file(folder / "model.safetensors")
    hidden_size = stored["model.embed_tokens.weight"].shape[1]
    tensors = random_tensors(
        {
            "mtp.pre_fc_norm_embedding.weight": (hidden_size,),
            "mtp.pre_fc_norm_hidden.weight": (4 * hidden_size,),
            "mtp.fc_embedding.weight": (hidden_size, hidden_size),
            "mtp.fc_hidden.weight": (hidden_size, hidden_size),
        }
    )
    for source, copy in [("model.layers.1.", "mtp.layers.0."), ("model.hyper_", "mtp.hyper_")]:
        tensors |= {copy + name: tensor for name, tensor in with_prefix(stored, source).items()}
    add_tensors(folder, tensors)
    return tensors


def store_table_in_fp8(folder, float_folder, scale=0.02):
    """Quantizes a checkpoint's n-gram table, and writes what it then stands for to a copy of the checkpoint."""
    with edit_tensors(folder) as stored, edit_tensors(float_folder) as floats:
        for name in [name for name in stored if name.startswith(TABLE)]:
            stored[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
            floats[name] = stored[name].float() * scale
        stored[f"{TABLE}.weight_scale"] = torch.tensor([scale])


@pytest.fixture(scope="module")
def flash_next(tmp_path_factory):
    """Returns a folder, its model and the tensors of its MTP layer."""
    folder = tmp_path_factory.mktemp("flash-next")
    model = write_checkpoint(folder, "qwen4_exp")
    return folder, model, add_qwen4_mtp(folder)


@pytest.fixture
def folder(flash_next, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(flash_next[0], tmp_path / "model")


@backends
def test_batch_chunks_capture_preemption_and_mtp_change_no_bit(flash_next, backend):
    check_random_traffic(flash_next[0], backend, "NEXTN")


@backends
def test_a_prefix_hit_changes_no_bit(flash_next, backend):
    params = SamplingParams(max_tokens=20, seed=0, logprobs=2, ignore_eos=True)
    shared = random_prompt(200)
    longer = (shared + random_prompt(30, seed=1), params)
    [(_, expected)] = completions(new_engine(flash_next[0], backend, **MODEL), [longer])

    engine = new_engine(flash_next[0], backend, **MODEL)
    generate(engine, [(shared, params)])
    [(request, updates)] = generate(engine, [longer])

    assert request.cached_tokens >= 192
    assert without_ids(updates) == expected


@pytest.mark.parametrize("backend", [TRITON])
def test_experts_on_the_host_and_ends_of_text_match_transformers(flash_next, backend):
    folder, model, _ = flash_next
    eos = model.config.eos_token_id
    prompt = [*random_prompt(9), eos, 1, 2, eos, eos, 3]
    options = {"max_running_requests": 1, "chunked_prefill_size": 16, "context_length": 17, "enforce_eager": True}
    engine = new_engine(folder, backend, cpu_moe_layers=1 if ISAS else 0, **options)
    [run] = generate(engine, [(prompt, replace(WITH_LOGPROBS, max_tokens=2))])
    assert logprob_errors(model, *run).max() < FLOAT32_TOLERANCE


@cpu
def test_flash_nexts_own_head_sizes_and_budget_match_if_the_earliest_block_wins_a_tie(tmp_path, backend, monkeypatch):
    """With four index heads, one score in 16 is exactly 0."""
    monkeypatch.setattr(modeling, "select_topk_indices", partial(modeling.select_topk_indices, deterministic=True))
    attention = {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    indexer = {"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4}
    model = write_checkpoint(tmp_path, "qwen4_exp", **attention, **indexer)

    [run] = generate(new_engine(tmp_path, backend), [(random_prompt(2400), WITH_LOGPROBS)])

    assert logprob_errors(model, *run).max() < FLOAT32_TOLERANCE


@cpu
def test_an_fp8_table_has_one_scale(folder, tmp_path, backend):
    float_folder = shutil.copytree(folder, tmp_path / "floats")
    store_table_in_fp8(folder, float_folder)
    model = modeling.Qwen4ExpForCausalLM.from_pretrained(float_folder)

    [run] = generate(new_engine(folder, backend), [(random_prompt(30), WITH_LOGPROBS)])

    assert logprob_errors(model, *run).max() < FLOAT32_TOLERANCE


def test_a_table_of_4_bits_is_refused(folder):
    with edit_tensors(folder) as tensors:
        tensors[f"{TABLE}.shard_0.weight"] = torch.zeros(96, 8, dtype=torch.uint8)
    with pytest.raises(LongstrideError, match="use a checkpoint whose table is of floats or FP8"):
        new_engine(folder, "reference")


def mtp_logits(model, tensors, tokens, draft_ids):
    """Returns each draft token's logits, from transformers' own layers and with no cache."""
    text_model = model.model
    last_layer = text_model.layers[-1]
    norm_class = type(last_layer.attn_hyper_connection.hc_norm)
    hidden_size = model.config.hidden_size

    def project(x, name):
        norm = norm_class(x.shape[-1], group_size=hidden_size)
        norm.weight.data = tensors[f"mtp.pre_fc_norm_{name}.weight"]
        return norm(x).unflatten(-1, (-1, hidden_size)) @ tensors[f"mtp.fc_{name}.weight"].T

    def last_streams(token_ids, last_layer_input=None):
        """Runs the model for its masks and RoPE. The last layer may be given another input."""
        outputs = []
        with (
            last_layer.register_forward_pre_hook(lambda *_: last_layer_input),
            last_layer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)),
        ):
            text_model(torch.tensor([token_ids]), use_cache=False)
        return outputs[0]

    streams = last_streams(tokens[:-1])
    logits = []
    for index in range(len(draft_ids)):
        next_token_ids = tokens[1:] + draft_ids[:index]
        embeddings = text_model.embed_tokens(torch.tensor([next_token_ids]))
        layer_input = project(streams, "hidden") + project(embeddings, "embedding")
        newest = last_streams(next_token_ids, layer_input.flatten(-2))[:, -1:]
        logits.append(model.lm_head(text_model.hyper_connection_mixer(newest))[0, 0])
        streams = torch.cat([streams, newest], dim=1)
    return torch.stack(logits)


@backends
@torch.no_grad()
def test_the_mtp_layer_matches_a_reference(flash_next, backend):
    folder, model, tensors = flash_next
    for tokens, samples in collect_draft_steps(folder, backend, {"speculative_algorithm": "auto"}):
        assert len(samples) == 3
        assert_sampled_from(mtp_logits(model, tensors, tokens, samples["token"].tolist()), tokens, samples)


@cpu
def test_mtp_changes_no_bit_under_tensor_parallelism(flash_next, backend):
    params = SamplingParams(max_tokens=30, seed=1, temperature=5, logprobs=2, ignore_eos=True)  # drafts are accepted
    jobs = [(random_prompt(length), params) for length in (50, 3)]
    with threaded_engine(flash_next[0], backend, tp=2) as engine:
        expected = [completions(engine, [job])[0] for job in jobs]

    options = {"speculative_algorithm": "NEXTN", "speculative_verify": "fixed", "chunked_prefill_size": 32}
    with threaded_engine(flash_next[0], backend, tp=2, **options) as engine:
        assert completions(engine, jobs) == expected
        assert sum(engine.stats().num_accepted_by_position) > 0


@cpu
def test_training_a_drafter_sees_the_input_of_the_lm_head(flash_next, backend):
    folder, model, _ = flash_next
    engine = new_engine(folder, backend)
    tokens = random_prompt(30)
    target = FrozenTarget(engine.runner.kernels, engine.model, [0], batch_size=1, max_seq_len=30, cache_bytes=0)

    [states] = target.prefill([SimpleNamespace(token_ids=tokens)])

    expected = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
    torch.testing.assert_close(states.chunk(2, dim=1)[1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hc_count", 5),
        ("indexer_kv_heads", 2),
        ("indexer_budget", 10),
        ("output_gate_type", "tanh"),
        ("ple_layer_ids", [0]),
        ("ngram_size", 1),
        ("ngram_vocab_size_base", 2**30),
        ("layer_types", ["linear_attention", "sliding_attention"]),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(folder, key, value):
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(LongstrideError, match=f"has {key} = "):
        new_engine(folder, "reference")


def test_stored_primes_must_be_those_of_the_config(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.ple.ple_embedding.ngram_heads_vocab_sizes"][0] -= 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(LongstrideError, match="ngram_heads_vocab_sizes does not follow from ngram_vocab_size_base"):
        new_engine(folder, "reference")


@cpu
@pytest.mark.parametrize(("tp", "dcp"), [(2, 2), (4, 4)])
def test_dcp_matches_transformers_and_drafts_and_prefix_hits_change_no_bit(tmp_path, backend, tp, dcp):
    model = write_checkpoint(tmp_path, "qwen4_exp", **SHARDABLE_GDN)
    add_qwen4_mtp(tmp_path)
    params = SamplingParams(max_tokens=16, seed=0, logprobs=2, ignore_eos=True)
    jobs = [(random_prompt(270), params), (random_prompt(1), params)]
    plain = {"speculative_algorithm": "NONE", "disable_radix_cache": True, "enforce_eager": True}
    with threaded_engine(tmp_path, backend, tp=tp, dcp=dcp, **plain) as engine:
        runs = generate(engine, jobs)
    for run in runs:
        assert logprob_errors(model, *run).max() < FLOAT32_TOLERANCE

    drafting = {"speculative_algorithm": "NEXTN", "speculative_verify": "fixed", "chunked_prefill_size": 70}
    with threaded_engine(tmp_path, backend, tp=tp, dcp=dcp, **drafting) as engine:
        replace_proposals(engine, [request.tokens.tolist() for request, _ in runs], accuracy=0.7)
        for _ in range(2):
            assert completions(engine, jobs) == [([], without_ids(updates)) for _, updates in runs]
        stats = engine.stats()
    assert stats.num_prefix_hit_tokens == 256
    assert sum(stats.num_accepted_by_position) > 0
