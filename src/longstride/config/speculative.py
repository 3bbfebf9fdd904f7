"""The options of speculative decoding."""

from dataclasses import dataclass
from typing import Literal

from longstride.config.fields import JsonObject, PositiveInt, option
from longstride.config.limits import MAX_VERIFY_WIDTH
from longstride.errors import LongstrideError

DraftQuantization = Literal["auto", "unquant", "int8", "int4", "fp8"]


@dataclass(frozen=True, kw_only=True)
class SpeculativeOptions:
    """Chooses the drafter, and how many of its draft tokens are verified."""

    speculative_algorithm: Literal["auto", "NONE", "NGRAM", "DFLASH", "DSPARK", "NEXTN"] = option(
        "auto",
        "What drafts tokens; auto is the given draft model, else the checkpoint's DSpark or MTP layers, else NGRAM.",
        aliases=("speculative_algo", "spec_method"),
    )
    speculative_draft_model_path: str | None = option(
        None,
        "A DFlash or DSpark draft model: a hub name or a folder.",
        aliases=("speculative_draft_model", "spec_model"),
    )
    speculative_num_draft_tokens: PositiveInt | None = option(
        None,
        "The most tokens that a step verifies for a request: its last token and the draft tokens. "
        "Default: the drafter's, and at least 16 with n-gram drafts mixed in.",
        aliases=("speculative_dflash_block_size",),
    )
    speculative_num_steps: PositiveInt | None = option(
        None,
        "The most draft tokens in a step for a request, which is --speculative-num-draft-tokens less one.",
        aliases=("speculative_dspark_block_size", "spec_tokens"),
    )
    speculative_eagle_topk: PositiveInt | None = option(
        None,
        "Must be 1: drafts are chains, not trees.",
    )
    speculative_verify: Literal["adaptive", "fixed"] = option(
        "adaptive",
        "Verify only the draft tokens that are worth their cost, or all of them.",
    )
    speculative_mix: Literal["ngram", "none"] = option(
        "ngram",
        "Whether n-gram drafts replace a draft model's tokens where they are likelier to be accepted.",
    )
    speculative_draft_model_quantization: DraftQuantization = option(
        "auto",
        "The format for a draft model's unquantized weights; auto is --quantization, or int8 for a separate one.",
    )
    speculative_draft_head: Literal["auto", "target"] = option(
        "auto",
        "For a draft model without its own LM head: an int4 copy of the model's if memory allows, or the model's.",
    )
    speculative_config: JsonObject | None = option(
        None,
        "vLLM's JSON, with method, model, num_speculative_tokens and enable_adaptive_verification.",
    )

    @property
    def num_drafts(self) -> int | None:
        """The most draft tokens in a verify row, or None if the drafter decides."""
        if self.speculative_num_steps is not None:
            return self.speculative_num_steps
        if self.speculative_num_draft_tokens is not None:
            return self.speculative_num_draft_tokens - 1
        return None

    def _check_eagle_topk(self) -> None:
        top_k = self.speculative_eagle_topk
        if top_k not in (None, 1):
            raise LongstrideError(f"--speculative-eagle-topk {top_k} asks for a tree, and drafts are chains; use 1")

    def _check_verify_width(self) -> None:
        width = self.speculative_num_draft_tokens
        num_steps = self.speculative_num_steps
        if width and num_steps and width != num_steps + 1:
            raise LongstrideError(
                f"--speculative-num-draft-tokens {width} and --speculative-num-steps {num_steps} describe no chain, "
                "whose width is its steps plus one; give only one of them"
            )
        if width and not 2 <= width <= MAX_VERIFY_WIDTH:
            raise LongstrideError(f"--speculative-num-draft-tokens must be from 2 to {MAX_VERIFY_WIDTH}, not {width}")
        if num_steps and num_steps >= MAX_VERIFY_WIDTH:
            raise LongstrideError(f"--speculative-num-steps must be below {MAX_VERIFY_WIDTH}, not {num_steps}")
