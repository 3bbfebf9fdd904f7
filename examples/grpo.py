"""Trains a model with TRL's GRPO trainer, whose rollouts come from Longstride in the same process.

The reward is the share of digits in a completion. It needs `pip install trl`, and runs on a CPU.
"""

import argparse
import tempfile
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from longstride import LLM, SamplingParams

PROMPTS = ["The code is", "My favourite is", "The answer is", "The total came to"]
ENGINE_FLAGS: dict[str, Any] = {
    "dtype": "float32",
    "context_length": 64,
    "logprobs_mode": "processed_logprobs",  # TRL wants logprobs after the temperature
    "speculative_algorithm": "NONE",
    "random_seed": 0,
}
GROUP_SIZE = 8
MAX_TOKENS = 6
TEMPERATURE = 1.0
SAMPLING = SamplingParams(max_tokens=MAX_TOKENS, temperature=TEMPERATURE, top_k=0, top_p=1, logprobs=0)


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


def mean_reward(llm: LLM) -> float:
    """Always uses the same seeds, so that only the weights change it."""
    params = SamplingParams(n=16, seed=0, max_tokens=MAX_TOKENS, temperature=TEMPERATURE, top_k=0, top_p=1)
    results = llm.generate(PROMPTS, params, use_tqdm=False)
    rewards = share_of_digits([output.text for result in results for output in result.outputs])
    return sum(rewards) / len(rewards)


class Rollouts:
    """TRL's `rollout_func`. It gives the engine the trainer's weights before each batch."""

    def __init__(self, llm: LLM, *, checks_updates: bool) -> None:
        self._llm = llm
        self._checks_updates = checks_updates

    def __call__(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        self.update(trainer)
        results = self._llm.generate(prompts, SAMPLING, use_tqdm=False)  # TRL has repeated each prompt for its group
        outputs = [result.outputs[0] for result in results]
        return {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": [[entry.logprob for entry in output.logprobs or ()] for output in outputs],
        }

    def update(self, trainer: GRPOTrainer) -> None:
        self._llm.update_weights(trainer.model.state_dict())
        if self._checks_updates:
            self._compare_with_fresh_engine(trainer)

    def _compare_with_fresh_engine(self, trainer: GRPOTrainer) -> None:
        params = SamplingParams(seed=1, max_tokens=MAX_TOKENS, logprobs=5)
        with tempfile.TemporaryDirectory() as folder:
            trainer.model.save_pretrained(folder)
            trainer.processing_class.save_pretrained(folder)
            with LLM(folder, **ENGINE_FLAGS) as fresh:
                expected = fresh.generate(PROMPTS, params, use_tqdm=False)

        if self._llm.generate(PROMPTS, params, use_tqdm=False) != expected:
            raise SystemExit(f"after step {trainer.state.global_step}, the outputs differ from a fresh engine's")
        print(f"after step {trainer.state.global_step}: tokens and logprobs equal a fresh engine's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--check", action="store_true", help="compare each update with a fresh engine on saved weights")
    args = parser.parse_args()

    with LLM(args.model, **ENGINE_FLAGS) as llm, tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            output_dir=output_dir,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            max_steps=args.steps,
            learning_rate=3e-5,
            lr_scheduler_type="constant",
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=2 * GROUP_SIZE,
            max_completion_length=MAX_TOKENS,
            temperature=TEMPERATURE,
            save_strategy="no",
            report_to="none",
        )
        rollouts = Rollouts(llm, checks_updates=args.check)
        trainer = GRPOTrainer(
            model=args.model,
            reward_funcs=share_of_digits,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
            rollout_func=rollouts,
        )

        before = mean_reward(llm)
        trainer.train()
        rollouts.update(trainer)
        print(f"mean reward: {before:.3f} before, and {mean_reward(llm):.3f} after {args.steps} steps")


if __name__ == "__main__":
    main()
