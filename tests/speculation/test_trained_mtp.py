import pytest
import torch
import torch.nn.functional as F

from longstride.config.sampling_params import SamplingParams
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engines import answers, new_engine
from tests.speculation.drafters import add_tensors, new_mtp
from tests.speculation.references import mtp_states

LETTERS = 23


def pattern(count, length):
    """Counting round the letters in a stride that only the two latest tokens together reveal."""
    start, stride = torch.randint(LETTERS, (count, 1)), torch.randint(1, 4, (count, 1))
    return (start + stride * torch.arange(length)) % LETTERS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    target = write_checkpoint(folder, "qwen3_5", vocab_size=LETTERS)
    mtp = {name: x.requires_grad_() for name, x in new_mtp().items()}
    optimizer = torch.optim.Adam([*target.parameters(), *mtp.values()], lr=4e-3)
    for _ in range(120):
        tokens = pattern(16, 18)
        states, loss = target.model(tokens[:, :14]).last_hidden_state, 0
        for ahead in (
            1,
            2,
            3,
        ):  # the target's own prediction, then the layer's from the target's state and from its own
            following = tokens[:, ahead : ahead + 14]
            loss += F.cross_entropy(target.lm_head(states)[:, 1:].flatten(0, 1), following[:, 1:].flatten())
            states = mtp_states(target, mtp, states, following) if ahead < 3 else None
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    target.save_pretrained(folder)
    add_tensors(folder, mtp)
    return folder


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_a_trained_mtp_layer_reaches_an_accept_length_above_2(folder, backend):
    texts = pattern(6, 16).tolist()
    work = [(text[:3], SamplingParams(max_tokens=13, temperature=0, logprobs=1)) for text in texts]
    engine = new_engine(folder, backend, speculative_algorithm="auto", speculative_verify="fixed")
    drafted = answers(engine, work)
    assert drafted == answers(new_engine(folder, backend), work)
    assert [[token for token, *_ in updates] for _, updates in drafted] == [text[3:] for text in texts]
    print(f"accept length {engine.speculator.tokens / engine.speculator.rounds:.2f}")
    assert engine.speculator.tokens / engine.speculator.rounds > 2
