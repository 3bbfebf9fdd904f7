"""Models with Mamba-2 layers: bit-exactness, Nemotron's MTP layer, and the settings that are refused."""

import shutil

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from longstride.models import granite_hybrid
from longstride.parallel.state import ParallelState
from tests.backends import ISAS, TRITON_ON_GPU, shared_kernels
from tests.checkpoints import edit_json, write_checkpoint
from tests.engine.test_exactness import CONTEXT, deployments, jobs
from tests.engines import assert_all_free, completions, generate, new_engine, random_prompt
from tests.speculation.draft_checks import assert_sampled_from, collect_draft_steps
from tests.speculation.drafters import add_tensors, random_tensors, replace_proposals, true_sequences
from tests.speculation.references import rms_norm

MODEL = {"dtype": "bfloat16", "context_length": CONTEXT}
MOE_LAYER = 1
ATTENTION_LAYER = 2

backends = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
cpu = pytest.mark.parametrize("backend", ISAS[:1])


def add_nemotron_mtp(folder):
    """Adds an MTP layer whose attention and MoE are copies of the model's own, and returns its tensors."""
    stored = load_file(folder / "model.safetensors")
    [hidden_size] = stored["backbone.norm_f.weight"].shape
    shapes = {f"mtp.layers.{norm}.weight": (hidden_size,) for norm in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    tensors = random_tensors(shapes | {"mtp.layers.0.eh_proj.weight": (hidden_size, 2 * hidden_size)})
    for name, tensor in stored.items():
        for mtp_index, index in enumerate([ATTENTION_LAYER, MOE_LAYER]):
            if name.startswith(f"backbone.layers.{index}."):
                tensors[name.replace(f"backbone.layers.{index}", f"mtp.layers.{mtp_index}")] = tensor
    add_tensors(folder, tensors)
    return tensors


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    """Returns a folder, its model and the tensors of its MTP layer."""
    folder = tmp_path_factory.mktemp("nemotron")
    model = write_checkpoint(folder, "nemotron_h", moe_latent_size=32, num_nextn_predict_layers=1)
    return folder, model, add_nemotron_mtp(folder)


@pytest.fixture(scope="module")
def folders(nemotron, tmp_path_factory):
    granite = tmp_path_factory.mktemp("granite")
    write_checkpoint(granite, "granitemoehybrid")
    return {"nemotron": nemotron[0], "granite": granite}


@backends
def test_batch_chunks_capture_preemption_and_mtp_change_no_bit_of_nemotron(folders, backend):
    check_random_traffic(folders["nemotron"], backend, "NEXTN")


@backends
def test_batch_chunks_capture_preemption_and_ngram_drafts_change_no_bit_of_granite(folders, backend):
    check_random_traffic(folders["granite"], backend, "NGRAM")


def check_random_traffic(folder, backend, algorithm):
    plain = new_engine(folder, backend, threads=1, in_flight=1, chunked_prefill_size=1024, **MODEL)
    speculation = {"speculative_algorithm": algorithm, "speculative_verify": "fixed"}
    accepted_counts = []

    @settings(max_examples=3, phases=[Phase.generate])
    @given(deployments, st.lists(st.tuples(jobs, st.integers(0, 12)), min_size=3, max_size=8))
    def check(deployment, traffic):
        work, arrivals = zip(*traffic, strict=True)
        engine = new_engine(folder, backend, **deployment, **speculation, **MODEL)
        replace_proposals(engine, true_sequences(plain, work), accuracy=0.7)
        assert completions(engine, work, arrivals) == [completions(plain, [job])[0] for job in work]
        assert_all_free(engine)
        accepted_counts.append(sum(engine.stats().num_accepted_by_position))

    check()
    assert sum(accepted_counts) > 20


@backends
def test_a_prefix_hit_changes_no_bit(folders, backend):
    params = SamplingParams(max_tokens=20, seed=0, logprobs=2)
    shared = random_prompt(200)
    longer = (shared + random_prompt(30, seed=1), params)
    [(_, expected)] = completions(new_engine(folders["nemotron"], backend, **MODEL), [longer])

    engine = new_engine(folders["nemotron"], backend, **MODEL)
    generate(engine, [(shared, params)])
    [(request, updates)] = generate(engine, [longer])

    assert request.cached_tokens >= 192
    assert [(update.token, update.logprobs, update.finish_reason) for update in updates] == expected


def nemotron_mtp_logits(model, tensors, tokens, draft_ids):
    """Returns each draft token's logits, from transformers' own layers and with no cache."""
    eps = model.config.layer_norm_epsilon
    hidden_states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
    logits = []
    for index in range(len(draft_ids)):
        embeddings = model.model.embeddings(torch.tensor([tokens[1:] + draft_ids[:index]]))
        embeddings = rms_norm(embeddings, tensors["mtp.layers.0.enorm.weight"], eps)
        previous = rms_norm(hidden_states, tensors["mtp.layers.0.hnorm.weight"], eps)
        x = torch.cat([embeddings, previous], dim=-1) @ tensors["mtp.layers.0.eh_proj.weight"].T

        length = x.shape[1]
        x = model.model.layers[ATTENTION_LAYER](
            x, attention_mask=torch.full((1, 1, length, length), -torch.inf).triu(1)
        )
        x = model.model.layers[MOE_LAYER](x)
        last = rms_norm(x[:, -1:], tensors["mtp.layers.1.final_layernorm.weight"], eps)
        logits.append(model.lm_head(last)[0, 0])
        hidden_states = torch.cat([hidden_states, last], dim=1)
    return torch.stack(logits)


@cpu
@torch.no_grad()
def test_nemotrons_mtp_layer_matches_a_reference(nemotron, backend):
    folder, model, tensors = nemotron
    for tokens, samples in collect_draft_steps(folder, backend, {"speculative_algorithm": "auto"}):
        assert len(samples) == 3
        assert_sampled_from(nemotron_mtp_logits(model, tensors, tokens, samples["token"].tolist()), tokens, samples)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("nemotron", "time_step_limit", [0.001, 100.0]),
        ("nemotron", "n_group", 2),
        ("nemotron", "conv_kernel", 3),
        ("nemotron", "mlp_hidden_act", "gelu"),
        ("nemotron", "layers_block_type", ["mamba", "rwkv"]),
        ("granite", "position_embedding_type", "alibi"),
        ("granite", "mamba_d_state", 24),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(folders, tmp_path, family, key, value):
    shutil.copytree(folders[family], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **{key: value})
    with pytest.raises(LongstrideError, match=f"has {key} = "):
        new_engine(tmp_path, "reference")


@pytest.mark.parametrize("upper", [float("inf"), 1e308, None])
def test_a_step_limit_that_stands_for_infinity_is_taken(folders, tmp_path, upper):
    shutil.copytree(folders["nemotron"], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", time_step_limit=[0.0, upper])
    assert new_engine(tmp_path, "reference").info.has_recurrent_state


def test_ranks_that_share_a_group_need_equal_shards(folders):
    source = ModelSource(folders["granite"])
    config = ModelConfig.read(source)
    checkpoint = open_checkpoint(source, config, "auto")
    loader = Loader(shared_kernels("reference"), checkpoint, parallel=ParallelState(tp_size=3), is_dry_run=True)
    with pytest.raises(LongstrideError, match="--tp-size 3 cannot split Mamba-2's 8 heads"):
        granite_hybrid.build(config, loader)
