"""Helpers that the tests of checkpoint/ share."""

from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from longstride.config.sampling_params import SamplingParams
from longstride.errors import LongstrideError
from tests.engines import completions, generate, new_engine, random_prompt

SHORT_JOBS = [(random_prompt(20), SamplingParams(max_tokens=4, seed=0, logprobs=2))]


def read_tensors(folder):
    """Returns copies of a checkpoint's tensors, so that its file may be overwritten."""
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


@contextmanager
def edit_tensors(folder):
    """Gives a checkpoint's tensors as a dict, and saves it afterwards."""
    tensors = read_tensors(folder)
    yield tensors
    save_file(tensors, folder / "model.safetensors")


def assert_refused(folder, cause, **options):
    """Asserts that start-up fails with a message of one line that matches `cause`."""
    with pytest.raises(LongstrideError, match=cause) as caught:
        new_engine(folder, **options)
    assert "\n" not in str(caught.value)


def short_outputs(folder, **options):
    """Starts an engine, and returns its outputs for a short prompt."""
    return completions(new_engine(folder, **options), SHORT_JOBS)


def prompt_logprobs(engine, jobs):
    """Returns the log-probability of every prompt token, and of each job's first output token."""
    logprobs = []
    for request, updates in generate(engine, jobs):
        entries = [*request.prompt_logprobs, updates[0].logprobs]
        logprobs += [entry.logprob for entry in entries]
    return np.array(logprobs)
