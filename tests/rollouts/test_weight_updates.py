"""After an update or a sleep, an engine gives the bits of a fresh engine on the same weights."""

import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from longstride import SamplingParams
from longstride.engine.protocol import Pause, Resume, Sleep, UpdateWeights, WakeUp
from longstride.kernels.ops.moe import Router
from longstride.kernels.weights import Weight
from longstride.startup import weight_updater
from longstride.startup.residency import HostBackup
from tests.backends import ISAS, TRITON, TRITON_ON_GPU
from tests.checkpoint.helpers import edit_tensors
from tests.checkpoint.quantization.cases import PROJECTIONS
from tests.checkpoint.quantization.writers import fp8_blocks, matching, quantize_folder
from tests.checkpoints import edit_json, write_checkpoint
from tests.engines import completions, drain, new_engine, random_prompt, step, submit, updates_of
from tests.images import ImagePrompt, Picture, write_vision_model
from tests.parallel.threads import threaded_engine
from tests.speculation.drafters import write_target_and_drafter

PARAMS = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=1)
JOBS = [(random_prompt(80), PARAMS), (random_prompt(5, seed=1), PARAMS)]
SMALL = {"context_length": 128, "chunked_prefill_size": 128, "cudagraph_capture_sizes": [4], "threads": 1}
BACKENDS = ["cpu", TRITON_ON_GPU]


def retrain(folder, target):
    """Copies a checkpoint, with every float changed a little."""
    shutil.copytree(folder, target)
    tensors = load_file(target / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            tensors[name] = tensor * (1 + 0.2 * torch.rand_like(tensor))
    save_file(tensors, target / "model.safetensors")
    return target


def control(engine, command):
    engine.control(command)
    return engine.stats().control_error


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    write_checkpoint(folder, "qwen3_5")
    return folder


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    return retrain(old, tmp_path_factory.mktemp("new") / "model")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"quantization": "int4", "dtype": "bfloat16"}),
        ("qwen3_5_moe", {}),
        ("gpt_oss", {}),
        ("nemotron_h", {}),
    ],
)
def test_an_update_gives_the_bits_of_a_fresh_engine(tmp_path, family, options):
    write_checkpoint(tmp_path / "old", family)
    new = retrain(tmp_path / "old", tmp_path / "new")
    engine = new_engine(tmp_path / "old", **SMALL, **options)
    before = completions(engine, JOBS)
    tiers = engine.runner.tiers

    assert control(engine, UpdateWeights(path=str(new))) is None

    assert completions(engine, JOBS) == completions(new_engine(new, **SMALL, **options), JOBS) != before
    assert engine.runner.tiers is tiers


@pytest.mark.parametrize("backend", BACKENDS)
def test_tensors_update_the_weights_across_a_sleep(old, new, backend):
    engine = new_engine(old, backend, **SMALL)
    before = completions(engine, JOBS)
    cache = weakref.ref(engine.runner.cache.kv[0].keys)

    assert control(engine, Sleep()) is None
    assert cache() is None
    request = submit(engine, *JOBS[0])
    assert not engine.busy
    assert control(engine, WakeUp()) is None
    assert updates_of(request, drain(engine)) == before[0][1]

    for command in [Sleep(), WakeUp(weights_only=True), UpdateWeights(tensors=load_file(new / "model.safetensors"))]:
        assert control(engine, command) is None
    assert control(engine, WakeUp()) is None
    assert completions(engine, JOBS) == completions(new_engine(new, backend, **SMALL), JOBS)


def test_a_bad_checkpoint_leaves_the_old_weights_and_their_cache(old, new, tmp_path):
    engine = new_engine(old, **SMALL)
    before = completions(engine, JOBS)
    good = load_file(new / "model.safetensors")
    last = max(name for name in good if name.endswith("down_proj.weight"))
    other_eps = shutil.copytree(new, tmp_path / "eps")
    edit_json(other_eps / "config.json", text_config=engine.model.builder.config.values | {"rms_norm_eps": 0.1})

    refusals = [
        (UpdateWeights(tensors=good | {last: good[last] * torch.inf}), "NaN or infinite"),
        (UpdateWeights(tensors=good | {last: good[last][1:]}), last),
        (UpdateWeights(tensors={name: good[name] for name in good if name != last}), "is missing"),
        (UpdateWeights(tensors=good | {"value_head.weight": good[last]}), "value_head.weight is not used"),
        (UpdateWeights(tensors={last: 3}), "state_dict"),
        (UpdateWeights(path=str(tmp_path)), "has no model.safetensors"),
        (UpdateWeights(path=str(other_eps)), "eps would change"),
    ]
    for command, cause in refusals:
        assert cause in control(engine, command)

    assert completions(engine, JOBS) == before
    assert engine.stats().num_prefix_hit_tokens > 0


def test_a_request_that_a_pause_keeps_is_computed_again_with_the_new_weights(old, new):
    engine = new_engine(old, in_flight=2, **SMALL)
    prompt = JOBS[0][0]
    request = submit(engine, prompt, PARAMS)
    updates = [update for _ in range(4) for update in step(engine)]
    control(engine, Pause())
    updates += drain(engine)
    assert 0 < len(updates) < PARAMS.max_tokens

    control(engine, UpdateWeights(path=str(new)))
    control(engine, Resume())
    later = updates_of(request, drain(engine))

    forced = SamplingParams(forced_token_ids=request.tokens[len(prompt) :].tolist(), logprobs=1, ignore_eos=True)
    [(_, expected)] = completions(new_engine(new, **SMALL), [(prompt, forced)])
    assert later == expected[len(updates) :]


def test_the_disk_cache_never_mixes_two_versions(old, new, tmp_path):
    options = SMALL | {"prefix_cache_dir": str(tmp_path), "prefix_cache_host_gb": 0.01}
    engine = new_engine(old, **options)
    before = completions(engine, JOBS)
    control(engine, UpdateWeights(path=str(new)))
    assert completions(engine, JOBS) == completions(new_engine(new, **SMALL), JOBS)
    control(engine, Sleep())
    control(engine, WakeUp())
    completions(engine, JOBS)
    num_disk_hit_tokens = engine.stats().num_disk_hit_tokens
    assert num_disk_hit_tokens > 0

    control(engine, Sleep())
    engine.flush_cache()
    control(engine, WakeUp())
    completions(engine, JOBS)
    assert engine.stats().num_disk_hit_tokens == num_disk_hit_tokens
    engine.close()

    restarted = new_engine(old, **options)
    assert completions(restarted, JOBS) == before
    restarted.close()


@pytest.mark.parametrize("saves_mtp", [True, False])
def test_the_drafter_follows_an_update(tmp_path, saves_mtp):
    old = tmp_path / "old"
    write_target_and_drafter(old, "nextn")
    whole = retrain(old, tmp_path / "whole")
    saved = shutil.copytree(whole, tmp_path / "saved")
    if not saves_mtp:
        tensors = load_file(saved / "model.safetensors")
        save_file({name: tensors[name] for name in tensors if "mtp." not in name}, saved / "model.safetensors")
    options = SMALL | {"speculative_algorithm": "NEXTN"}
    engine = new_engine(old, **options)
    fresh = new_engine(whole, **options)

    assert control(engine, UpdateWeights(path=str(saved))) is None

    live = engine._residency._updater.parameters
    expected = fresh._residency._updater.parameters
    assert isinstance(live.draft_head["draft_head"], Weight)
    assert torch.equal(live.draft_head["draft_head.data"], expected.draft_head["draft_head.data"])
    assert all(map(torch.equal, live.tensors(), expected.tensors())) == saves_mtp
    assert completions(engine, JOBS) == completions(fresh, JOBS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_block_fp8_weights_are_updated_through_host_memory(tmp_path, monkeypatch, backend):
    """Hopper's kernels read a copy of the scales."""
    old = tmp_path / "old"
    write_checkpoint(old, "llama", dtype=torch.bfloat16, hidden_size=256, intermediate_size=256, head_dim=64)
    quantize_folder(old, fp8_blocks(128).config, matching(PROJECTIONS, fp8_blocks(128)))
    new = retrain(old, tmp_path / "new")
    monkeypatch.setattr(weight_updater, "_WORKING_BYTES", 2**50)
    engine = new_engine(old, backend, dtype="bfloat16", **SMALL)
    before = completions(engine, JOBS)

    assert control(engine, UpdateWeights(path=str(new))) is None

    assert completions(engine, JOBS) == completions(new_engine(new, backend, dtype="bfloat16", **SMALL), JOBS) != before


@pytest.mark.skipif(not ISAS, reason="needs the C++ kernels")
@pytest.mark.parametrize("backend", [TRITON])
def test_experts_on_the_host_and_their_routing_tables_are_updated(tmp_path, monkeypatch, backend):
    def copy_bias(router, device):  # the interpreter's tensors are on the host already, and would be shared
        return replace(router, correction_bias=router.correction_bias.to(device, copy=True))

    monkeypatch.setattr(Router, "with_tables_on", copy_bias)
    old = tmp_path / "old"
    write_checkpoint(old, "nemotron_h", layers_block_type=["full_attention", "moe"], moe_latent_size=32)
    new = retrain(old, tmp_path / "new")
    with edit_tensors(new) as tensors:
        [bias] = [name for name in tensors if "correction_bias" in name]
        tensors[bias] = torch.randn_like(tensors[bias])

    small = {"max_running_requests": 1, "chunked_prefill_size": 16, "context_length": 16}
    options = small | {"cpu_moe_layers": 1, "cudagraph_capture_sizes": [16]}
    jobs = [(random_prompt(6), SamplingParams(seed=0, max_tokens=1, prompt_logprobs=2, logprobs=2))]
    engine = new_engine(old, backend, **options)
    before = completions(engine, jobs)

    assert control(engine, UpdateWeights(path=str(new))) is None

    assert completions(engine, jobs) == completions(new_engine(new, backend, **options), jobs) != before


def test_ranks_update_together_or_not_at_all(tmp_path):
    write_checkpoint(tmp_path / "old", "llama")
    new = retrain(tmp_path / "old", tmp_path / "new")
    damaged = shutil.copytree(new, tmp_path / "damaged")
    tensors = load_file(damaged / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][-1] = torch.nan  # only the last rank reads this row
    save_file(tensors, damaged / "model.safetensors")
    options = SMALL | {"tp": 2}

    with threaded_engine(new, **options) as fresh:
        expected = completions(fresh, JOBS)
    with threaded_engine(tmp_path / "old", **options) as engine:
        before = completions(engine, JOBS)
        assert "NaN" in control(engine, UpdateWeights(path=str(damaged)))
        assert "give the folder" in control(engine, UpdateWeights(tensors=tensors))
        assert "cannot sleep" in control(engine, Sleep())
        assert completions(engine, JOBS) == before

        assert control(engine, UpdateWeights(path=str(new))) is None
        assert completions(engine, JOBS) == expected


def test_the_vision_tower_follows_an_update(tmp_path):
    write_vision_model(tmp_path / "old", head_dim=32)
    new = retrain(tmp_path / "old", tmp_path / "new")
    engine = new_engine(tmp_path / "old", **SMALL)
    jobs = [(ImagePrompt(3, Picture(2, 2), 3), PARAMS)]
    completions(engine, jobs)

    assert control(engine, UpdateWeights(path=str(new))) is None

    assert completions(engine, jobs) == completions(new_engine(new, **SMALL), jobs)


def test_a_backup_frees_tensors_and_restores_their_views():
    tensor = torch.arange(12.0)
    view = tensor[4:].view(2, 4)
    backup = HostBackup()

    backup.save([view, tensor])
    assert tensor.untyped_storage().nbytes() == 0
    backup.restore()

    assert view.tolist() == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert not backup
