import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from longstride.kernels.layout import Row
from longstride.kernels.ops.gdn import GdnParams
from longstride.kernels.weights import RMSNorm
from tests.backends import ALL, ISAS, NATIVE, TRITON_ON_GPU, shared_kernels
from tests.kernels.harness import Stage, assert_near, dtype_name, rows_of, same_bits

token_by_token = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)

DRAFTS = 20


class Convolution:
    def __init__(self, kernels, channels=88):
        self.stage = Stage(kernels)
        self.x, self.taps = self.stage.random(4, 300, channels), torch.randn(4, channels)

    def run(self, steps):
        kernels = self.stage.kernels
        self.state, taps = self.stage.poisoned(4, 3 + DRAFTS, self.x.shape[2]), self.taps.to(kernels.device)
        return self.stage.run(steps, lambda layout, x: kernels.causal_conv1d(x, taps, self.state, layout), [self.x])

    def check(self, slot, result):
        x = F.pad(self.x[slot, : len(result)].T, (3, 0))
        expected = F.silu(F.conv1d(x, self.taps.T[:, None], groups=len(x))).T
        assert_near(result, expected, self.stage.kernels.activation_dtype)
        assert torch.equal(self.state[slot, :3].cpu(), x.T[-3:])


class Recurrence:
    def __init__(self, kernels, key_heads=1, value_heads=2, key_size=32, value_size=16):
        self.stage = Stage(kernels)
        keys, values = (key_heads, key_size), (value_heads, value_size)
        self.inputs = [
            self.stage.random(4, 300, *shape) for shape in (keys, keys, values, values, values[:1], values[:1])
        ]
        self.rate = torch.logspace(-2, 1.2, value_heads)  # from a long memory to almost none
        self.bias, self.scale = torch.randn(value_heads), torch.randn(value_size)
        self.buffered_update_width = kernels.buffered_update_width(key_heads, value_heads, key_size, value_size)
        self.state_shape = (4, value_heads, key_size, value_size)

    def run(self, steps):
        kernels = self.stage.kernels
        rate, bias, scale = (x.to(kernels.device) for x in (self.rate, self.bias, self.scale))
        rule = GdnParams(rate, bias, RMSNorm(scale, 1e-6))
        self.state = self.stage.poisoned(*self.state_shape)
        self.held = held = self.stage.poisoned(4, kernels.state_write_interval - 1 + DRAFTS, self.buffered_update_width)
        self.prompts = {row.slot: row.prompt_length for rows in steps for row in rows}
        return self.stage.run(
            steps, lambda at, *x: kernels.gated_delta_rule(*x, rule, self.state, held, at), self.inputs
        )

    def check(self, slot, result):
        kernels, length = self.stage.kernels, len(result)
        tolerance = 3e-4 if kernels.activation_dtype == torch.float32 else 3e-2
        assert_near(result, self.expect(slot, length)[0], tolerance)
        held = max(0, length - self.prompts[slot]) % kernels.state_write_interval
        states = self.state[slot], self.expect(slot, length - held)[1]
        if kernels.name.startswith("triton"):  # which has an order of its own inside a head
            states = (state.flatten(1).sort().values for state in states)
        assert_near(*states, tolerance)

    def expect(self, slot, length):
        q, k, v, z, a, b = (x[slot, None, :length] for x in self.inputs)
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        log_decay = -self.rate * F.softplus(a + self.bias)
        read, state = token_by_token(
            q, k, v, g=log_decay, beta=b.sigmoid(), output_final_state=True, use_qk_l2norm_in_kernel=True
        )
        return (F.rms_norm(read, read.shape[-1:], self.scale, 1e-6) * F.silu(z))[0], state[0]


layers = pytest.mark.parametrize("layer", [Convolution, Recurrence])


@pytest.mark.parametrize("backend", ALL)
@layers
@pytest.mark.parametrize(("chunks", "extra"), [(0, 1), (0, 2), (0, 3), (1, -1), (1, 0), (1, 1), (2, 1)])
def test_prompts_around_the_scan_chunk_whole_and_split_then_eight_tokens(backend, layer, chunks, extra):
    layer = layer(shared_kernels(backend))
    prompt = chunks * layer.stage.kernels.gdn_chunk_size + extra
    decoded = range(prompt, prompt + 9)
    odd = sorted({cut for cut in (1, prompt // 3, prompt - 2) if 0 < cut < prompt})
    whole, split = rows_of(2, prompt, decoded), rows_of(0, prompt, [*odd, *decoded])
    steps = [[row] for row in split[: len(odd)]] + [list(rows) for rows in zip(whole, split[len(odd) :], strict=True)]
    for slot, result in layer.run(steps).items():
        layer.check(slot, result)
    assert layer.state[1].isnan().all() and layer.state[3].isnan().all()


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(torch.float32, (2, 6, 16, 48)), (torch.bfloat16, (2, 4, 128, 128)), (torch.float16, (2, 2, 96, 32))],
    ids=dtype_name,
)
def test_head_shapes_and_types(backend, dtype, shape):
    steps = [
        [Row(3, 0, 70, 70, 0), Row(0, 0, 2, 2, 0)],
        [Row(0, 2, 5, 2, 0), Row(1, 0, 9, 9, 0), Row(3, 70, 1, 70, 0)],
    ]
    for layer in (Recurrence(shared_kernels(backend, dtype), *shape), Convolution(shared_kernels(backend, dtype), 300)):
        for slot, result in layer.run(steps).items():
            layer.check(slot, result)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("prompt", [150, 90])
def test_a_text_that_repeats_one_token_stays_accurate(backend, prompt):
    """Equal keys with no decay are the worst case for a triangular solve."""
    layer = Recurrence(shared_kernels(backend))
    for x in layer.inputs:
        x[:] = x[:, :1].clone()
    layer.inputs[5][:] = 6
    layer.rate[:] = 1e-3
    layer.check(1, layer.run([[row] for row in rows_of(1, prompt, sorted({prompt, 150}))])[1])


@pytest.mark.parametrize("backend", NATIVE)
@layers
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_cuts_on_the_grid_and_other_rows_change_no_bit(backend, layer, dtype):
    layer = layer(shared_kernels(backend, dtype))
    chunk = layer.stage.kernels.gdn_chunk_size
    prompt = 3 * chunk + 1
    alone = layer.run([[row] for row in rows_of(1, prompt, range(prompt, prompt + 7))])[1]
    state = layer.state[1]

    ours = rows_of(1, prompt, [chunk, 3 * chunk, prompt, prompt + 5, prompt + 6])
    others = rows_of(0, 5, [5, 6, 9, 10, 11])
    steps = [[a, b][:: (-1) ** i] for i, (a, b) in enumerate(zip(ours, others, strict=True))]
    assert same_bits(layer.run(steps)[1], alone)
    assert same_bits(layer.state[1], state)


def verifying(slot, prompt, blocks):
    """A prompt, a row for each (drafts, how many are accepted), and a last row that takes those in."""
    rows, position, accepted = [Row(slot, 0, prompt, prompt, 0)], prompt, 0
    for drafts, right in [*blocks, (0, 0)]:
        rows.append(Row(slot, position, 1 + drafts, prompt, 0, drafts, accepted))
        position, accepted = position + 1 + right, right
    return rows


@pytest.mark.parametrize("backend", ALL)
@layers
@pytest.mark.parametrize("slots", [[2], [3, 0, 2], [1, 3, 2, 0]], ids=str)
def test_blocks_with_every_accepted_count_match_stepping_and_the_scan(backend, layer, slots):
    check_blocks(layer(shared_kernels(backend)), slots)


@pytest.mark.parametrize("backend", [*ISAS, TRITON_ON_GPU])
@pytest.mark.parametrize("shape", [(2, 4, 128, 128), (2, 6, 16, 48)], ids=str)
def test_blocks_at_other_head_shapes(backend, shape):
    check_blocks(Recurrence(shared_kernels(backend, torch.bfloat16), *shape), [3, 0, 2])


@pytest.mark.parametrize("backend", NATIVE)
@layers
def test_blocks_that_cross_the_edges_of_windows(backend, layer):
    """Edges fall among rejected drafts, among accepted ones and at an anchor, and a block spans three windows."""
    counts = [(20, 13), (20, 0), (20, 20), (11, 11)]
    check_blocks(layer(shared_kernels(backend, torch.bfloat16)), [0], counts)


def check_blocks(layer, slots, counts=(*((5, right) for right in range(6)), (2, 2), (0, 0), (1, 0))):
    kernels = layer.stage.kernels
    blocks = {slot: counts[slot:] + counts[:slot] for slot in slots}
    rows = {slot: verifying(slot, 1 + slot, blocks[slot]) for slot in slots}
    results = layer.run([list(step) for step in zip(*rows.values(), strict=True)])
    kept, states = {}, layer.state[:, :3] if isinstance(layer, Convolution) else layer.state
    for slot in slots:
        sure = [1 + slot, *(1 + right for _, right in blocks[slot]), 1]
        parts = results[slot].split([row.length for row in rows[slot]])
        kept[slot] = torch.cat([part[:count] for part, count in zip(parts, sure, strict=True)])
        layer.check(slot, kept[slot])
    for slot in {0, 1, 2, 3} - {*slots}:
        assert layer.state[slot].isnan().all() and getattr(layer, "held", layer.state)[slot].isnan().all()

    slot, length = slots[0], len(kept[slots[0]])
    scanned = layer.run([[Row(slot, 0, length, length, 0)]])[slot]
    assert_near(kept[slot], scanned, 3e-4 if kernels.activation_dtype == torch.float32 else 3e-2)
    if kernels.name == "reference":
        return
    for cuts in (range(1 + slot, length + 1), [1 + slot, length]):  # one at a time, and as after a preemption
        stepped = layer.run([[row] for row in rows_of(slot, 1 + slot, cuts)])[slot]
        assert same_bits(kept[slot], stepped) and same_bits(states[slot], layer.state[slot, : states.shape[1]])
