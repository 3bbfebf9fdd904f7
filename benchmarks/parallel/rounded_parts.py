"""Measures what it costs in accuracy that GPU ranks exchange bf16, by simulating their all-reduce in transformers.

    python -m benchmarks.parallel.rounded_parts [MODEL]

The model runs in float32, with every GEMM's input rounded to bf16, as on one GPU. Above TP 1, each output projection is
also split by its inputs, and the parts and their sum are rounded to bf16.
"""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.arguments import new_parser
from benchmarks.common.tables import print_header, print_row
from benchmarks.common.texts import DEFAULT_MODEL, EDIT_PROMPTS

TP_SIZES = (2, 4, 8)
_ROW_PARALLEL_NAMES = ("o_proj", "down_proj")


def rounded(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def simulated_linear(layer: nn.Linear, num_parts: int, x: Tensor, *, rounds_inputs: bool) -> Tensor:
    if rounds_inputs:
        x = rounded(x)
    if num_parts == 1:
        return nn.functional.linear(x, layer.weight, layer.bias)

    shards = zip(x.chunk(num_parts, -1), layer.weight.chunk(num_parts, 1), strict=True)
    parts = torch.stack([rounded(inputs @ weight.T) for inputs, weight in shards])
    total = rounded(parts.sum(0))
    return total if layer.bias is None else total + layer.bias


@torch.no_grad()
def compute_logprobs(model: nn.Module, prompts: list[Tensor], tp_size: int, *, rounds_inputs: bool) -> Tensor:
    """Returns the log-probability of each prompt token after the first."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            num_parts = tp_size if name.endswith(_ROW_PARALLEL_NAMES) else 1
            forward = partial(simulated_linear, layer, num_parts, rounds_inputs=rounds_inputs)
            layer.forward = forward  # type: ignore[method-assign]

    logprobs = []
    for token_ids in prompts:
        logits = model(token_ids[None, :-1]).logits[0]
        logprobs.append(logits.log_softmax(1).gather(1, token_ids[1:, None]))
    return torch.cat(logprobs)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    prompts = [torch.tensor(tokenizer.encode(prompt)) for prompt in EDIT_PROMPTS]
    exact = compute_logprobs(model, prompts, tp_size=1, rounds_inputs=False)

    print(f"Differences in log-probability from float32, over {len(exact)} tokens:")
    print_header("TP", "Mean", "Worst")
    for tp_size in (1, *TP_SIZES):
        errors = (compute_logprobs(model, prompts, tp_size, rounds_inputs=True) - exact).abs()
        print_row(tp_size, f"{errors.mean():.4f}", f"{errors.max():.3f}")


if __name__ == "__main__":
    main()
