"""Counts the tokens a round that running a step ahead costs, and that an int4 draft head costs, on real weights.

    python -m benchmarks.speculation.accept_length gsm8k-test.jsonl humaneval-prompts.jsonl [--quantization int8]

It runs on a CPU, which is scheduled as a GPU is for the column "A step ahead". Every draft token is verified, so the
counts do not depend on the machine's speed. For the last column, the draft model's own head is rounded to int4.
"""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.common.tables import print_header, print_row
from benchmarks.common.texts import EDIT_PROMPTS
from benchmarks.speculation.real_model import ChatModel, new_drafter_parser, read_prompt_file
from benchmarks.speculation.simulation import accept_length, drafter_of
from longstride.config.sampling_params import SamplingParams
from longstride.frontend.datasets.prompt_files import PromptBody, single_turn_chat
from longstride.kernels.weights import WeightFormat, quantize
from longstride.speculation.drafters.draft_head import FORMAT


def measure(model: ChatModel, prompts: Sequence[PromptBody], max_tokens: int, *, runs_ahead: bool) -> str:
    model.engine.runner.kernels.max_batches_in_flight = 2 if runs_ahead else 1
    model.forget_policy()
    for prompt in prompts:
        model.add(prompt, SamplingParams(temperature=0, max_tokens=max_tokens))
    model.driver.step_until_done()
    return f"{accept_length(model.engine):.2f}"


def round_draft_head(model: ChatModel) -> None:
    """Rounds an int8 or int6 head in place, which holds the values and scales of an int4 one exactly."""
    kernels = model.engine.runner.kernels
    head = drafter_of(model.engine).lm_head
    assert head.format in (WeightFormat.INT8, WeightFormat.INT6), "the draft model must have its own quantized head"
    kernels.pack(head, 0, *quantize(kernels.unpack(head), FORMAT))


def main() -> None:
    parser = new_drafter_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="of prompts")
    parser.add_argument("--prompts", type=int, default=8, help="from each file")
    args = parser.parse_args()

    workloads = {"edits its prompt": [single_turn_chat(text) for text in EDIT_PROMPTS]}
    for file in args.files:
        workloads[file.stem] = read_prompt_file(file, args)[: args.prompts]
    drafters = {
        "n-gram": {"speculative_algorithm": "NGRAM"},
        "mixed": {"speculative_draft_model_path": args.drafter},
        "draft model": {"speculative_draft_model_path": args.drafter, "speculative_mix": "none"},
    }

    print_header("Drafter", "Prompts", "The host waits", "A step ahead", "It waits, with an int4 head")
    for label, options in drafters.items():
        model = ChatModel(args, speculative_verify="fixed", **options)
        cells = {}
        for name, prompts in workloads.items():
            cells[name] = [measure(model, prompts, args.tokens, runs_ahead=ahead) for ahead in (False, True)]

        has_own_head = label == "draft model"
        if has_own_head:
            round_draft_head(model)
        for name, prompts in workloads.items():
            with_int4_head = measure(model, prompts, args.tokens, runs_ahead=False) if has_own_head else ""
            print_row(label, name, *cells[name], with_int4_head)


if __name__ == "__main__":
    main()
