"""The ops of Gated DeltaNet and Mamba-2, step by step, against PyTorch and transformers on whole sequences."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers.models.nemotron_h import modeling_nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5

from longstride.kernels.layout import Row
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.ops.mamba2 import Mamba2Params
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, ISAS, NATIVE, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import (
    OpHarness,
    assert_near,
    device_count,
    dtype_name,
    interleave,
    one_row_per_step,
    rows_of,
    same_bits,
)

recurrent_gated_delta_rule = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)
mamba2_chunk_scan = inspect.unwrap(modeling_nemotron_h.mamba2_chunk_scan)

NUM_SLOTS = 4
MAX_LENGTH = 300
MAX_DRAFTS = 20
CONV_HISTORY = 3
EPS = 1e-6


def recurrence_tolerance(kernels):
    return 3e-4 if kernels.activation_dtype == torch.float32 else 3e-2


class ConvCase:
    """Random inputs of `causal_conv1d`."""

    def __init__(self, kernels, num_channels=88, has_bias=False):
        self.stage = OpHarness(kernels)
        self.num_channels = num_channels
        self.x = self.stage.random(NUM_SLOTS, MAX_LENGTH, num_channels)
        self.weight = torch.randn(CONV_HISTORY + 1, num_channels)
        self.bias = torch.randn(num_channels) if has_bias else None

    def run(self, steps):
        """Runs the steps on a new state, and returns each slot's outputs."""
        kernels = self.stage.kernels
        weight = self.weight.to(kernels.device)
        bias = None if self.bias is None else self.bias.to(kernels.device)
        self.conv_state = self.stage.poisoned(NUM_SLOTS, CONV_HISTORY + MAX_DRAFTS, self.num_channels)

        def convolve(layout, x):
            return kernels.causal_conv1d(x, weight, self.conv_state, layout, bias)

        return self.stage.run(steps, convolve, [self.x])

    def state(self, slot):
        return self.conv_state[slot, :CONV_HISTORY]

    def is_untouched(self, slot):
        return self.conv_state[slot].isnan().all()

    def check(self, slot, output):
        """Checks a slot's outputs, and the state that it was left in."""
        x = F.pad(self.x[slot, : len(output)].T, (CONV_HISTORY, 0))
        expected = F.silu(F.conv1d(x, self.weight.T[:, None], self.bias, groups=self.num_channels))
        assert_near(output, expected.T, self.stage.kernels.activation_dtype)
        assert torch.equal(self.state(slot).cpu(), x.T[-CONV_HISTORY:])


class DeltaRuleCase:
    """Random inputs of `gated_delta_rule`."""

    sigmoid_gate = False

    def __init__(self, kernels, num_k_heads=1, num_v_heads=2, head_k_dim=32, head_v_dim=16):
        self.stage = OpHarness(kernels)
        self.heads_per_key = num_v_heads // num_k_heads
        self.state_shape = (NUM_SLOTS, num_v_heads, head_k_dim, head_v_dim)
        self.update_width = kernels.buffered_update_width(num_k_heads, num_v_heads, head_k_dim, head_v_dim)

        def random(*shape):
            return self.stage.random(NUM_SLOTS, MAX_LENGTH, *shape)

        self.inputs = {
            "q": random(num_k_heads, head_k_dim),
            "k": random(num_k_heads, head_k_dim),
            "v": random(num_v_heads, head_v_dim),
            "z": random(num_v_heads, head_v_dim),
            "a": random(num_v_heads),
            "b": random(num_v_heads),
        }
        self.decay_rate = torch.logspace(-2, 1.2, num_v_heads)  # from a long memory to almost none
        self.dt_bias = torch.randn(num_v_heads)
        self.norm_weight = torch.randn(head_v_dim)

    def run(self, steps):
        """Runs the steps on a new state, and returns each slot's outputs."""
        kernels = self.stage.kernels
        max_updates = kernels.state_write_interval - 1 + MAX_DRAFTS
        self.ssm_state = self.stage.poisoned(*self.state_shape)
        self.buffered_updates = self.stage.poisoned(NUM_SLOTS, max_updates, self.update_width)
        self.prompt_lengths = {row.slot: row.prompt_length for rows in steps for row in rows}
        return self.stage.run(steps, self.scan, self.inputs.values())

    def scan(self, layout, *inputs):
        kernels = self.stage.kernels
        device = kernels.device
        norm = RMSNorm(self.norm_weight.to(device), EPS)
        params = GdnParams(self.decay_rate.to(device), self.dt_bias.to(device), norm, self.sigmoid_gate)
        return kernels.gated_delta_rule(*inputs, params, self.ssm_state, self.buffered_updates, layout)

    def state(self, slot):
        return self.ssm_state[slot]

    def is_untouched(self, slot):
        return self.ssm_state[slot].isnan().all() and self.buffered_updates[slot].isnan().all()

    def check(self, slot, output):
        """Checks a slot's outputs, and the state that it was left in."""
        kernels = self.stage.kernels
        tolerance = recurrence_tolerance(kernels)
        expected_output, _ = self.expected(slot, len(output))
        assert_near(output, expected_output, tolerance)

        num_decoded = max(0, len(output) - self.prompt_lengths[slot])
        num_buffered = num_decoded % kernels.state_write_interval
        _, expected_state = self.expected(slot, len(output) - num_buffered)
        assert_near(kernels.unpack_ssm_state(self.state(slot)), expected_state, tolerance)

    def expected(self, slot, length):
        """Returns the outputs of a slot's first tokens, and the state after them."""
        q, k, v, z, a, b = (x[slot, None, :length] for x in self.inputs.values())
        q = q.repeat_interleave(self.heads_per_key, dim=2)
        k = k.repeat_interleave(self.heads_per_key, dim=2)
        log_decay = -self.decay_rate * F.softplus(a + self.dt_bias)
        output, state = recurrent_gated_delta_rule(
            q, k, v, g=log_decay, beta=b.sigmoid(), output_final_state=True, use_qk_l2norm_in_kernel=True
        )
        gates = z.sigmoid() if self.sigmoid_gate else F.silu(z)
        output = F.rms_norm(output, output.shape[-1:], self.norm_weight, EPS) * gates
        return output[0], state[0]


class Mamba2Case(DeltaRuleCase):
    """Random inputs of `mamba2_scan`, whose groups are the key heads."""

    def __init__(self, kernels, *shape):
        super().__init__(kernels, *shape)
        names = {"x": "v", "b": "k", "c": "q", "z": "z", "dt": "a"}
        self.inputs = {name: self.inputs[namesake] for name, namesake in names.items()}
        self.skip = torch.randn_like(self.dt_bias)

    def scan(self, layout, *inputs):
        kernels = self.stage.kernels
        params = Mamba2Params(*(x.to(kernels.device) for x in (self.decay_rate, self.dt_bias, self.skip)))
        return kernels.mamba2_scan(*inputs, params, self.ssm_state, self.buffered_updates, layout)

    def expected(self, slot, length):
        x, b, c, z, dt = (x[slot, None, :length] for x in self.inputs.values())
        options = {"D": self.skip, "dt_bias": self.dt_bias, "dt_softplus": True, "return_final_states": True}
        output, state = mamba2_chunk_scan(x, dt, -self.decay_rate, b, c, chunk_size=8, **options)
        return (output * F.silu(z))[0], state[0].mT


gdn_ops = pytest.mark.parametrize("case_class", [ConvCase, DeltaRuleCase])


@pytest.mark.parametrize("backend", ALL)
@gdn_ops
@pytest.mark.parametrize(("num_chunks", "extra_tokens"), [(0, 1), (0, 2), (0, 3), (1, -1), (1, 0), (1, 1), (2, 1)])
def test_prefill_around_the_chunk_size_whole_or_split_then_decode(backend, case_class, num_chunks, extra_tokens):
    case = case_class(shared_kernels(backend))
    prompt_length = num_chunks * case.stage.kernels.gdn_chunk_size + extra_tokens
    later_ends = range(prompt_length, prompt_length + 9)
    early_ends = sorted({end for end in (1, prompt_length // 3, prompt_length - 2) if 0 < end < prompt_length})
    whole_rows = rows_of(2, prompt_length, later_ends)
    split_rows = rows_of(0, prompt_length, [*early_ends, *later_ends])

    steps = one_row_per_step(split_rows[: len(early_ends)])
    steps += [list(pair) for pair in zip(whole_rows, split_rows[len(early_ends) :], strict=True)]
    for slot, output in case.run(steps).items():
        case.check(slot, output)
    assert case.is_untouched(1)
    assert case.is_untouched(3)


# A shape is (num_k_heads, num_v_heads, head_k_dim, head_v_dim).
@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(torch.float32, (2, 6, 16, 48)), (torch.bfloat16, (2, 4, 128, 128)), (torch.float16, (2, 2, 96, 32))],
    ids=dtype_name,
)
def test_other_head_shapes_and_dtypes(backend, dtype, shape):
    kernels = shared_kernels(backend, dtype)
    steps = [
        [Row(3, 0, 70, 70, 0), Row(0, 0, 2, 2, 0)],
        [Row(0, 2, 5, 2, 0), Row(1, 0, 9, 9, 0), Row(3, 70, 1, 70, 0)],
    ]
    conv_case = ConvCase(kernels, num_channels=300, has_bias=True)
    cases = [DeltaRuleCase(kernels, *shape), conv_case]
    if dtype != torch.bfloat16:  # Mamba-2 has a test of its own at its published shape
        cases.append(Mamba2Case(kernels, *shape))
    for case in cases:
        for slot, output in case.run(steps).items():
            case.check(slot, output)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("prompt_length", [150, 90])
def test_a_text_that_repeats_one_token_stays_accurate(backend, prompt_length):
    """Equal keys with no decay are the worst case for the chunked scan's triangular solve."""
    case = DeltaRuleCase(shared_kernels(backend))
    for x in case.inputs.values():
        x[:] = x[:, :1].clone()
    case.inputs["b"][:] = 6
    case.decay_rate[:] = 1e-3

    rows = rows_of(1, prompt_length, sorted({prompt_length, 150}))
    case.check(1, case.run(one_row_per_step(rows))[1])


@pytest.mark.parametrize("backend", NATIVE)
@gdn_ops
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_aligned_prefill_chunks_and_other_rows_change_no_bit(backend, case_class, dtype):
    check_aligned_chunks(case_class(shared_kernels(backend, dtype)))


def check_aligned_chunks(case):
    chunk_size = case.stage.kernels.gdn_chunk_size
    prompt_length = 3 * chunk_size + 1
    whole_rows = rows_of(1, prompt_length, range(prompt_length, prompt_length + 7))
    alone = case.run(one_row_per_step(whole_rows))[1]
    state_alone = case.state(1)

    ends = [chunk_size, 3 * chunk_size, prompt_length, prompt_length + 5, prompt_length + 6]
    other_rows = rows_of(0, 5, [5, 6, 9, 10, 11])
    batched = case.run(interleave(rows_of(1, prompt_length, ends), other_rows))[1]
    assert same_bits(batched, alone)
    assert same_bits(case.state(1), state_alone)


# A round of speculation is (num_drafts, num_accepted).
EVERY_ACCEPTED_COUNT = [(5, 0), (5, 1), (5, 2), (5, 3), (5, 4), (5, 5), (2, 2), (0, 0), (1, 0)]


@pytest.mark.parametrize("backend", ALL)
@gdn_ops
@pytest.mark.parametrize("slots", [[2], [3, 0, 2], [1, 3, 2, 0]], ids=str)
def test_verify_rows_with_every_accepted_count_match_decode_and_prefill(backend, case_class, slots):
    check_verify_rows(case_class(shared_kernels(backend)), slots, EVERY_ACCEPTED_COUNT)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("shape", [(2, 4, 128, 128), (2, 6, 16, 48)], ids=str)
def test_verify_rows_at_other_head_shapes(backend, shape):
    case = DeltaRuleCase(shared_kernels(backend, torch.bfloat16), *shape)
    check_verify_rows(case, [3, 0, 2], EVERY_ACCEPTED_COUNT)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
def test_mamba2_at_its_published_head_shape_keeps_its_bits_in_chunks_and_verify_rows(backend):
    case = Mamba2Case(shared_kernels(backend, torch.bfloat16), 2, 4, 128, 64)
    check_aligned_chunks(case)
    check_verify_rows(case, [1, 3, 2, 0], EVERY_ACCEPTED_COUNT)
    check_verify_rows(case, [0], [(20, 13), (20, 0), (20, 20), (11, 11)])


@pytest.mark.parametrize("backend", ALL)
def test_mamba2_prefill_split_inside_a_chunk_then_verify_rows_that_cross_a_state_write(backend):
    case = Mamba2Case(shared_kernels(backend), 1, 1)
    prompt_length = case.stage.kernels.gdn_chunk_size + 5
    _, *verify_rows = speculative_rows(2, prompt_length, [(20, 13), (6, 4), (3, 0)])
    rows = [*rows_of(2, prompt_length, [3, prompt_length]), *verify_rows]

    output = case.run(one_row_per_step(rows))[2]
    case.check(2, drop_rejected(output, rows))
    assert case.is_untouched(1)


@pytest.mark.parametrize("backend", ALL)
def test_group_rms_norm_normalizes_each_group_alone(backend):
    kernels = shared_kernels(backend, torch.bfloat16)
    x = torch.randn(5, 3, 48) * torch.tensor([[1e-4], [1], [300]])
    x[4] = torch.nan
    weight = torch.randn(3 * 48)

    norm = RMSNorm(weight.to(kernels.device), EPS)
    output = kernels.group_rms_norm(x.to(kernels.device), norm, device_count(kernels, 4))

    expected = (x / (x.square().mean(2, keepdim=True) + EPS).sqrt()).flatten(1) * weight
    assert_near(output[:4], expected[:4], kernels.activation_dtype)


@pytest.mark.parametrize("backend", NATIVE)
@gdn_ops
def test_verify_rows_that_cross_state_writes(backend, case_class):
    """Writes fall among rejected drafts, among accepted ones and at an anchor, and one row spans three intervals."""
    rounds = [(20, 13), (20, 0), (20, 20), (11, 11)]
    check_verify_rows(case_class(shared_kernels(backend, torch.bfloat16)), [0], rounds)


def speculative_rows(slot, prompt_length, rounds):
    """Returns a prefill row, a verify row for each round, and a decode row that takes in the last accepted drafts."""
    rows = [Row(slot, 0, prompt_length, prompt_length, num_outputs=0)]
    position = prompt_length
    previously_accepted = 0
    for num_drafts, num_accepted in [*rounds, (0, 0)]:
        rows.append(Row(slot, position, 1 + num_drafts, prompt_length, 0, num_drafts, previously_accepted))
        position += 1 + num_accepted
        previously_accepted = num_accepted
    return rows


def drop_rejected(output, rows):
    """Returns a slot's outputs without those of its rejected draft tokens."""
    by_position = output.new_empty(rows[-1].position + rows[-1].length + MAX_DRAFTS, *output.shape[1:])
    for row, chunk in zip(rows, output.split([row.length for row in rows]), strict=True):
        by_position[row.position : row.position + row.length] = chunk
    return by_position[: rows[-1].position + rows[-1].length]


def check_verify_rows(case, slots, rounds):
    """Runs the rounds on each slot, starting from a different one, and compares with other ways to the same tokens."""
    kernels = case.stage.kernels
    rows = {slot: speculative_rows(slot, 1 + slot, rounds[slot:] + rounds[:slot]) for slot in slots}
    outputs = case.run([list(step) for step in zip(*rows.values(), strict=True)])

    accepted = {slot: drop_rejected(outputs[slot], rows[slot]) for slot in slots}
    for slot in range(NUM_SLOTS):
        if slot in slots:
            case.check(slot, accepted[slot])
        else:
            assert case.is_untouched(slot)

    slot = slots[0]
    prompt_length = 1 + slot
    length = len(accepted[slot])
    state = case.state(slot)

    prefilled = case.run([[Row(slot, 0, length, length, 0)]])[slot]
    assert_near(accepted[slot], prefilled, recurrence_tolerance(kernels))
    if kernels.name == "reference":
        return

    token_by_token = range(prompt_length, length + 1)
    as_after_preemption = [prompt_length, length]
    for ends in (token_by_token, as_after_preemption):
        decoded = case.run(one_row_per_step(rows_of(slot, prompt_length, ends)))[slot]
        assert same_bits(accepted[slot], decoded)
        assert same_bits(state, case.state(slot))
