"""An MTP layer that is trained here. Its draft tokens are right only if the engine wires it as it was trained."""

import pytest
import torch
import torch.nn.functional as F

from longstride.config.sampling_params import SamplingParams
from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoints import write_checkpoint
from tests.engines import completions, new_engine
from tests.speculation.drafters import accept_length, add_tensors, new_mtp
from tests.speculation.references import mtp_hidden_states

VOCAB_SIZE = 23
SEQ_LEN = 14


def counting_sequences(batch_size, length):
    """Returns sequences that count round the vocabulary, in a stride that only two tokens together reveal."""
    start = torch.randint(VOCAB_SIZE, (batch_size, 1))
    stride = torch.randint(1, 4, (batch_size, 1))
    return (start + stride * torch.arange(length)) % VOCAB_SIZE


def joint_loss(target, mtp, tokens):
    """Sums the losses of the target, of the layer on the target's hidden states, and of the layer on its own."""
    hidden_states = target.model(tokens[:, :SEQ_LEN]).last_hidden_state
    loss = 0
    for distance in (1, 2, 3):
        labels = tokens[:, distance : distance + SEQ_LEN]
        logits = target.lm_head(hidden_states)
        loss += F.cross_entropy(logits[:, 1:].flatten(0, 1), labels[:, 1:].flatten())
        if distance < 3:
            hidden_states = mtp_hidden_states(target, mtp, hidden_states, labels)
    return loss


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    target = write_checkpoint(folder, "qwen3_5", vocab_size=VOCAB_SIZE)
    mtp = {name: tensor.requires_grad_() for name, tensor in new_mtp().items()}
    optimizer = torch.optim.Adam([*target.parameters(), *mtp.values()], lr=4e-3)
    for _ in range(120):
        optimizer.zero_grad()
        joint_loss(target, mtp, counting_sequences(16, SEQ_LEN + 4)).backward()
        optimizer.step()
    target.save_pretrained(folder)
    add_tensors(folder, mtp)
    return folder


@pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])
def test_a_trained_mtp_layer_reaches_an_accept_length_above_2(folder, backend):
    sequences = counting_sequences(6, 16).tolist()
    jobs = [(sequence[:3], SamplingParams(max_tokens=13, temperature=0, logprobs=1)) for sequence in sequences]
    engine = new_engine(folder, backend, speculative_algorithm="auto", speculative_verify="fixed")
    outputs = completions(engine, jobs)

    assert outputs == completions(new_engine(folder, backend), jobs)
    for sequence, (_, updates) in zip(sequences, outputs, strict=True):
        assert [token for token, _, _ in updates] == sequence[3:]
    assert accept_length(engine) > 2
