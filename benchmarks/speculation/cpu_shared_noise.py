"""Measures the accept length at temperature 1, by how the draft model samples.

    python -m benchmarks.speculation.cpu_shared_noise FILE... [--quantization int8]

Each FILE holds prompts, as for `bench serve`. The engine lets the draft model share the target's sampling noise. It has
no flag for the other ways, so this changes the draft model's sampling record. Every draft token is verified.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.common.patching import replace_function
from benchmarks.common.tables import print_header, print_row
from benchmarks.speculation.real_model import ChatModel, new_drafter_parser, read_prompt_file
from benchmarks.speculation.simulation import accept_length
from longstride.config.sampling_params import SamplingParams
from longstride.engine import model_runner
from longstride.engine.sampling_record import draft_sampling_record
from longstride.frontend.datasets.prompt_files import PromptBody
from longstride.kernels.sampling import SAMPLING_RECORD

# The fields of the draft model's sampling record that each way changes.
RECORD_CHANGES: dict[str, dict[str, int]] = {
    "Shared noise": {},
    "Noise of its own": {"seed_high": 1},
    "Greedy drafts": {"temperature": 0},
}


def generate(
    model: ChatModel, prompts: Sequence[PromptBody], max_tokens: int, changes: dict[str, int]
) -> list[list[int]]:
    def changed_record(target_record: NDArray[np.int32]) -> NDArray[np.int32]:
        words = draft_sampling_record(target_record)
        record = words.view(SAMPLING_RECORD)
        for name, value in changes.items():
            record[name] = value
        return words

    completions = []
    for seed, prompt in enumerate(prompts):
        completions.append(model.add(prompt, SamplingParams(temperature=1, seed=seed, max_tokens=max_tokens)))
    with replace_function(model_runner, draft_sampling_record, changed_record):
        model.driver.step_until_done()
    return [completion.output_token_ids for completion in completions]


def main() -> None:
    parser = new_drafter_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--prompts", type=int, default=20, help="the first of each file")
    args = parser.parse_args()

    model = ChatModel(
        args,
        speculative_draft_model_path=args.drafter,
        speculative_verify="fixed",
        speculative_mix="none",
        chunked_prefill_size=1024,
    )
    print_header("Prompts", *RECORD_CHANGES)
    for file in args.files:
        prompts = read_prompt_file(file, args)[: args.prompts]
        cells = []
        outputs_by_way = []
        for changes in RECORD_CHANGES.values():
            model.forget_policy()
            outputs_by_way.append(generate(model, prompts, args.tokens, changes))
            cells.append(f"{accept_length(model.engine):.2f}")

        assert all(outputs == outputs_by_way[0] for outputs in outputs_by_way)
        print_row(file.stem, *cells)


if __name__ == "__main__":
    main()
