"""Times one fused MoE layer on a GPU under three routings, to show what uneven routing costs.

    python -m benchmarks.kernels.gpu_moe

The layer has the shape of Qwen3.6-35B-A3B, with int4 experts and no shared expert. In the long-tailed routing, the
experts' popularity follows Zipf's law. The uniform one is spread over the same experts. In the last, all tokens choose
the same few.
"""

import torch
from torch import Tensor

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.testbed import Shares, Testbed, parse_testbed
from longstride.kernels.ops.moe import MoEWeights, Router
from longstride.kernels.weights import Weight, WeightFormat

SHAPE = "Qwen3.6-35B-A3B-GPTQ-Int4"
GROUP_SIZE = 128
ZIPF_EXPONENT = 1.2
TOKEN_COUNTS = (4, 16, 32, 64, 128, 256, 512, 1024, 2048)
NUM_LAYERS = 8  # they take turns, so that none stays in the L2 cache


class MoeLayers:
    """Holds random layers whose router copies the first numbers of its input, so the caller chooses the experts."""

    def __init__(self, testbed: Testbed) -> None:
        config = testbed.config(SHAPE)
        self.num_experts: int = config["num_experts"]
        self.top_k: int = config["num_experts_per_tok"]
        self._hidden_size: int = config["hidden_size"]
        self._intermediate_size: int = config["moe_intermediate_size"]

        self._testbed = testbed
        self._kernels = testbed.new_kernels()
        num_layers = 1 if testbed.is_trial else NUM_LAYERS
        self._layers = [self._new_layer() for _ in range(num_layers)]

    def time(self, expert_ids: Tensor) -> float:
        """Returns the mean seconds of a layer in which each token chooses the experts in its row of `expert_ids`."""
        kernels = self._kernels
        num_rows = len(expert_ids)
        router_logits = -torch.rand(num_rows, self.num_experts)
        router_logits.scatter_(1, expert_ids, 1.0)

        x = torch.randn(num_rows, self._hidden_size)
        x[:, : self.num_experts] = router_logits
        x = x.to(kernels.device, kernels.activation_dtype)
        num_tokens = torch.tensor([num_rows], dtype=torch.int32, device=kernels.device)

        def run_layers() -> None:
            for layer in self._layers:
                kernels.fused_moe(x, layer, num_tokens)

        seconds = self._testbed.time_replays(kernels.capture(run_layers), num_replays=8, num_rounds=5)
        return seconds / len(self._layers)

    def _new_layer(self) -> MoEWeights:
        kernels = self._kernels
        router = kernels.new_weight(self.num_experts, self._hidden_size, WeightFormat.BFLOAT16)
        identity = torch.eye(self.num_experts, self._hidden_size, dtype=torch.bfloat16, device=kernels.device)
        kernels.pack(router, 0, identity)

        gate_up = self._new_experts(2 * self._intermediate_size, self._hidden_size, gated=True)
        down = self._new_experts(self._hidden_size, self._intermediate_size, gated=False)
        return MoEWeights(Router(router, self.top_k), gate_up, down)

    def _new_experts(self, out_features: int, in_features: int, *, gated: bool) -> Weight:
        kernels = self._kernels
        format = WeightFormat.INT4
        num_rows = self.num_experts * out_features
        values = torch.randint(-7, 8, (num_rows, in_features), dtype=format.dtype, device=kernels.device)
        scale = in_features**-0.5 / 4
        scales_shape = (num_rows, in_features // GROUP_SIZE)
        scales = torch.full(scales_shape, scale, dtype=format.scale_dtype, device=kernels.device)

        weight = kernels.new_weight(out_features, in_features, format, gated, GROUP_SIZE, self.num_experts)
        kernels.pack(weight, 0, values, scales)
        return weight


def long_tailed_routing(num_tokens: int, num_experts: int, top_k: int) -> Tensor:
    ranks = 1.0 + torch.randperm(num_experts)
    popularity = ranks**-ZIPF_EXPONENT
    return torch.multinomial(popularity.expand(num_tokens, -1), top_k)


def uniform_routing(num_tokens: int, experts: Tensor, top_k: int) -> Tensor:
    """Routes at random to these experts, and leaves none of them out."""
    scores = torch.rand(num_tokens, len(experts))
    columns = torch.arange(len(experts))
    scores[columns % num_tokens, columns] = 1
    return experts[scores.topk(top_k).indices]


def run(testbed: Testbed) -> Shares:
    testbed.announce("One MoE layer")
    torch.manual_seed(0)
    layers = MoeLayers(testbed)
    top_k = layers.top_k
    token_counts = TOKEN_COUNTS[:1] if testbed.is_trial else TOKEN_COUNTS

    print_header("Tokens", "Experts used", "Uniform, us", "Long-tailed", "Times uniform", f"The same {top_k} experts")
    for num_tokens in token_counts:
        long_tailed_ids = long_tailed_routing(num_tokens, layers.num_experts, top_k)
        used_experts = torch.unique(long_tailed_ids)
        uniform_ids = uniform_routing(num_tokens, used_experts, top_k)
        same_ids = torch.arange(top_k).expand(num_tokens, -1)

        long_tailed = layers.time(long_tailed_ids)
        uniform = layers.time(uniform_ids)
        same = layers.time(same_ids)
        print_row(
            num_tokens,
            len(used_experts),
            f"{uniform * 1e6:.1f}",
            f"{long_tailed * 1e6:.1f}",
            f"{long_tailed / uniform:.3f}",
            f"{same * 1e6:.1f}",
        )
    return {}


if __name__ == "__main__":
    run(parse_testbed(__doc__))
