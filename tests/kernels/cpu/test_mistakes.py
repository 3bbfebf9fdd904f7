"""A caller's mistake is an exception, never a memory fault, and the back end still works afterwards."""

from dataclasses import replace

import pytest
import torch

from longstride.kernels.layout import Layout, Row, Sequences
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.weights import RMSNorm, WeightFormat
from tests.backends import shared_kernels
from tests.kernels.harness import Stage, assert_near
from tests.kernels.matrices import Kind, random_weight
from tests.kernels.test_experts import Layer
from tests.kernels.test_linear import product
from tests.ranks import new_group


class Bench:
    def __init__(self):
        self.kernels = shared_kernels("cpu")
        self.stage = Stage(self.kernels, slots=2, context=64, vocabulary=50)
        self.layout = self.stage.layout([Row(1, 30, 4, 60, 1)], tier=4)
        self.weight, self.exact = random_weight(self.kernels, 8, 32, WeightFormat.INT8)
        self.x, self.heads = torch.zeros(4, 32), torch.zeros(4, 2, 16)

    def linear(self, x=None, live=4, **options):
        self.kernels.linear(self.x if x is None else x, self.weight, torch.tensor([live]).int(), **options)

    def store(self, pages, size=16, frequencies=8):
        cache, rotary = self.kernels.new_kv_cache(pages, 2, size), torch.zeros(4, 2, frequencies)
        self.kernels.rope_and_cache(*[self.heads] * 3, None, rotary, cache, self.layout)

    def mix(self, **changes):
        layer = Layer(self.kernels, Kind(WeightFormat.INT8), hidden=32, width=32)
        self.kernels.fused_moe(self.x, replace(layer.mixture, **changes), self.layout.num_tokens)

    def steer(self, mask=0, biases=0, token=0, words=1):
        outputs, ids = torch.tensor([[mask] * 4, [biases] * 4]).int(), torch.tensor([[token]]).int()
        steering = BiasAndBitmask(outputs, torch.zeros(1, words).int(), ids, torch.zeros(1, 1))
        self.kernels.apply_bias_and_bitmask(self.x, steering, self.layout.num_tokens)


MISTAKES = {
    "narrow input": lambda b: b.linear(b.x[:, :16]),
    "input type": lambda b: b.linear(b.x.half()),
    "input device": lambda b: b.linear(b.x.to("meta")),
    "transposed input": lambda b: b.linear(torch.zeros(32, 4).T),
    "live rows": lambda b: b.linear(live=5),
    "short norm": lambda b: b.linear(norm=RMSNorm(torch.ones(16), 1e-6)),
    "short residual": lambda b: b.linear(residual=torch.zeros(3, 8)),
    "ragged groups": lambda b: b.kernels.new_weight(8, 40, WeightFormat.INT4),
    "rows past the end": lambda b: b.kernels.pack(b.weight, 5, b.x.to(torch.int8), torch.ones(4, 1).half()),
    "no scales": lambda b: b.kernels.pack(b.weight, 0, b.x.to(torch.int8)),
    "no zeros": lambda b: b.kernels.pack(
        b.kernels.new_weight(4, 32, WeightFormat.INT8_ZEROS), 0, b.x.char(), b.x[:, :1].half()
    ),
    "group": lambda b: b.kernels.new_weight(8, 96, WeightFormat.INT4, group=48),
    "half a group": lambda b: b.kernels.new_weight(8, 192, WeightFormat.INT4, group=128),
    "order": lambda b: b.kernels.linear(
        b.x, replace(b.weight, order=torch.full((1, 32), -1).int()), b.layout.num_tokens
    ),
    "too many experts taken": lambda b: b.mix(top=7),
    "router's size": lambda b: b.mix(router=b.weight),
    "experts' sizes": lambda b: b.mix(down=b.weight),
    "mask's row": lambda b: b.steer(mask=1),
    "mask's width": lambda b: b.steer(words=2),
    "biases' row": lambda b: b.steer(biases=1),
    "biased token": lambda b: b.steer(token=32),
    "cache's scale": lambda b: b.kernels.new_kv_cache(4, 2, 16, (0.0, 1.0)),
    "small mailbox": lambda b: b.kernels.all_gather([b.x], new_group(2, 512)[0], b.layout.num_tokens),
    "receivers": lambda b: b.kernels.all_to_all([b.heads], new_group(3, 4096)[0], b.layout.num_tokens),
    "token id": lambda b: b.kernels.embed(b.weight, b.layout.input_ids, b.layout.num_tokens),
    "slot": lambda b: b.stage.layout([Row(2, 0, 1, 1, 0)]),
    "past the context": lambda b: b.stage.layout([Row(0, 60, 5, 1, 0)]),
    "past the tier": lambda b: b.stage.layout([Row(0, 0, 5, 9, 0)], tier=4),
    "page size": lambda b: b.kernels.prepare_metadata(Layout(4, 4, Sequences(2, 64, 8, b.kernels.device))),
    "written page": lambda b: b.store(pages=1),
    "read page": lambda b: b.kernels.paged_attention(b.heads, b.kernels.new_kv_cache(1, 2, 16), 1, b.layout),
    "cache's head size": lambda b: b.store(pages=4, size=32),
    "frequencies": lambda b: b.store(pages=4, frequencies=9),
    "head size": lambda b: b.kernels.new_kv_cache(4, 2, 272),
    "state's slots": lambda b: b.kernels.causal_conv1d(b.x, b.x, torch.zeros(1, 3, 32), b.layout),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_an_exception(mistake):
    bench = Bench()
    with pytest.raises(ValueError, match=r"CPU kernels need|outside|do not fit|than are live"):
        MISTAKES[mistake](bench)
    x = torch.randn(3, 32)
    assert_near(product(bench.kernels, x, bench.weight), x.double() @ bench.exact.T, 2e-2)
