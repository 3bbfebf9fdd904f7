"""Resuming, several processes, limits, and folders that must be left alone."""

import itertools
import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from longstride.cli import main
from longstride.training import generation, loss, progress, run, run_folder
from longstride.training.completions import Dataset
from longstride.training.run_folder import CHECKPOINT_FILE, RunFolder
from longstride.training.trainer import Trainer
from tests.checkpoints import edit_json
from tests.training.runs import read_dataset, read_log, train, train_arguments, write_target

EPOCHS = 4
FINISHED_RUN = "finished"  # a subfolder of the target


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    target = tmp_path_factory.mktemp("target")
    write_target(target)
    train(target, target / FINISHED_RUN, epochs=EPOCHS)
    return target


def read_checkpoint(output):
    return load_file(output / CHECKPOINT_FILE)


def folder_contents(output):
    if not output.exists():
        return None
    return {file: file.read_bytes() for file in output.rglob("*") if file.is_file()}


def interrupt_after_call(monkeypatch, owner, name, call_number):
    original = getattr(owner, name)
    call_numbers = itertools.count(1)

    def interrupting(*args):
        result = original(*args)
        if next(call_numbers) == call_number:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, interrupting)


@pytest.mark.parametrize(
    ("owner", "name", "call_number"),
    [(Dataset, "save", 1), (Trainer, "_step", 9), (run_folder, "save_file", 2)],
    ids=["generating", "training", "saving"],
)
def test_an_interrupted_run_resumes_to_the_same_bits(target, tmp_path, monkeypatch, owner, name, call_number):
    with monkeypatch.context() as patch:
        if owner is Dataset:
            patch.setattr(generation, "SAVE_SECONDS", 0)
            patch.setattr(generation, "SYNC_SECONDS", 0.001)
        interrupt_after_call(patch, owner, name, call_number)
        assert main(train_arguments(target, tmp_path, epochs=EPOCHS, max_running_requests=4)) == 130
    assert not (tmp_path / "config.json").exists()

    train(target, tmp_path, epochs=EPOCHS, max_tokens=None, answers=None, drafts=None)  # it remembers these
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / file).read_bytes() == (target / FINISHED_RUN / file).read_bytes()


def test_recomputed_hidden_states_and_smaller_chunks_change_nothing(target, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "plan_hidden_state_cache", lambda *args: 30_000)
    monkeypatch.setattr(loss, "logits_per_chunk", lambda device: 1)
    train(target, tmp_path, epochs=EPOCHS)
    torch.testing.assert_close(read_checkpoint(tmp_path), read_checkpoint(target / FINISHED_RUN), atol=1e-3, rtol=0)


def train_on_two_processes_until_killed(target, output):
    """Starts two ranks with torchrun's environment and store, on loopback. Kills one after the second evaluation."""
    listener = socket.create_server(("127.0.0.1", 0))
    _, port = listener.getsockname()
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    # With this many epochs, the learning rate has not begun to decay at the kill.
    command = [sys.executable, "-m", "longstride", *train_arguments(target, output, epochs=10_000, batch_size=4)]
    leader, worker = (
        subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}, stderr=subprocess.PIPE)
        for rank in ("0", "1")
    )
    try:
        while not (output / "run/log.jsonl").exists() or len(read_log(output)) < 2:
            assert leader.poll() is None, leader.stderr.read().decode()
            time.sleep(0.01)
        worker.kill()
        _, stderr = leader.communicate(timeout=60)
        assert b"error: lost another process" in stderr
    finally:
        for process in (leader, worker):
            process.kill()
            process.communicate()


def test_two_processes_that_are_killed_and_resumed_as_one_train_as_one_does(target, tmp_path):
    resumed = tmp_path / "resumed"
    single = tmp_path / "single"
    train_on_two_processes_until_killed(target, resumed)
    epochs = RunFolder(resumed).read_notes(CHECKPOINT_FILE)["steps"] // 2 + 1
    train(target, resumed, epochs=epochs)
    train(target, single, epochs=epochs)

    assert read_log(resumed)[-1]["tokens"] == read_log(single)[-1]["tokens"]
    expected = read_checkpoint(single)["model.fc.weight"]
    assert (read_checkpoint(resumed)["model.fc.weight"] - expected).norm() < 0.01 * expected.norm()


def test_minutes_bound_a_run_and_count_the_time_before_a_resume(target, tmp_path, monkeypatch):
    ticks = itertools.count()
    fake_time = SimpleNamespace(monotonic=lambda: next(ticks) / 10)  # each look at the clock takes 0.1 s
    monkeypatch.setattr(progress, "time", fake_time)
    monkeypatch.setattr(generation, "time", fake_time)

    steps = []
    for minutes in (0.3, 0.5):
        train(target, tmp_path, minutes=minutes, epochs=1000, max_tokens=200)
        last_entry = read_log(tmp_path)[-1]
        assert 60 * minutes - 3 < last_entry["seconds"] < 60 * minutes + 1
        steps.append(last_entry["step"])
    assert 1 < steps[0] < steps[1]
    completions = read_dataset(target, tmp_path).completions
    assert max(len(completion.token_ids) for completion in completions) < 100  # the deadline cut them short

    # With no limit given, a finished run is only exported again.
    (tmp_path / "README.md").write_text("mine")
    train(target, tmp_path, epochs=1000, max_tokens=200, weight_format="int8")
    assert read_log(tmp_path)[-1]["step"] == steps[1]
    assert (tmp_path / "README.md").read_text() == "mine"


def refusal(capsys, target, output, **flags):
    """Returns the error of a run that must fail without changing its output folder."""
    contents_before = folder_contents(output)
    assert main(train_arguments(target, output, **flags)) == 1
    assert folder_contents(output) == contents_before
    return capsys.readouterr().err.splitlines()[-1]


def test_a_folder_with_other_files_or_another_run_is_left_alone(target, tmp_path, capsys):
    finished = target / FINISHED_RUN
    assert "holds other files, such as config.json" in refusal(capsys, target, target)
    assert "Not a directory" in refusal(capsys, target, target / "config.json")
    assert "holds another run (its --drafts is 4)" in refusal(capsys, target, finished, drafts=5)

    write_target(tmp_path, prompts=41, intermediate_size=64)
    assert "its prompts differ" in refusal(capsys, tmp_path, finished)
    assert "its weights differ" in refusal(capsys, tmp_path, finished, prompts=target / "prompts.jsonl")


def test_a_run_that_is_locked_damaged_or_newer_is_left_alone(target, tmp_path, capsys):
    train(target, tmp_path)
    hold_lock = ["flock", tmp_path, "-c", "echo; cat"]
    with subprocess.Popen(hold_lock, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "another process is training" in refusal(capsys, target, tmp_path)

    (tmp_path / CHECKPOINT_FILE).write_bytes(b"\0" * 9)
    assert "checkpoint.safetensors is damaged" in refusal(capsys, target, tmp_path)
    edit_json(tmp_path / "run/run.json", format_version=3)
    assert "format_version 3, and this release reads up to 2" in refusal(capsys, target, tmp_path)


@pytest.mark.parametrize(
    ("prompts", "flags", "message"),
    [
        ("", {}, "is empty"),
        ('{"prompt": [1]}\n{"prompt"', {}, "line 2 is not JSON"),
        ('{"prompt": [1]}\n{"prompt": [203]}', {}, "prompt 2 of --prompts: the prompt holds 203"),
        ('{"prompt": [1]}\n{"prompt": [1]}\n{"prompt": [1, 2]}', {"max_prompt_tokens": 1}, "1 distinct prompts"),
        (None, {"tp_size": 2}, "leave out --tp-size"),
        (None, {"loss_temperature": 1e-40}, "--loss-temperature must be at least 0.01"),
        (None, {"minutes": "nan"}, "--minutes must be a positive number"),
        (None, {"draft_vocab_size": 204}, "the model's 203 tokens"),
        (None, {"algorithm": "dflash", "markov_rank": 32}, "only DSpark has"),
        (None, {"batch_size": 10**8}, "too little memory: training needs"),
        (None, {"answers": 10**15}, "too little disk"),
    ],
)
def test_a_run_that_cannot_work_writes_nothing(target, tmp_path, capsys, prompts, flags, message):
    if prompts is not None:
        (tmp_path / "prompts.jsonl").write_text(prompts)
        flags = flags | {"prompts": tmp_path / "prompts.jsonl"}
    assert message in refusal(capsys, target, tmp_path / "drafter", **flags)
