"""The options that reinforcement-learning trainers need."""

from dataclasses import dataclass
from typing import Literal

from longstride.config.fields import option


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """Says what outputs report to a trainer, and what a trainer may do to a server."""

    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = option(
        "raw_logprobs",
        "Whether an output's logprobs are the model's own, or those of the distribution that was sampled from.",
    )
    enable_return_routed_experts: bool = option(False, "Let requests ask for the routed experts of each token.")
    enable_sleep_mode: bool = option(
        False,
        "Let clients pause the server, and put it to sleep.",
        aliases=("enable_memory_saver",),
    )
    allowed_weights_path: str | None = option(
        None,
        "The folder from which clients may update the weights; they may then pause the server too. Default: none.",
    )

    @property
    def serves_trainers(self) -> bool:
        return bool(self.allowed_weights_path or self.enable_sleep_mode)
