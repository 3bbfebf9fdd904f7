"""Chooses and builds the drafter."""

import logging
from dataclasses import replace
from typing import NamedTuple

from longstride.cache.storage import CacheSpec
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.preflight import preview_checkpoint
from longstride.checkpoint.source import ModelSource, Role
from longstride.config.speculative import DraftQuantization
from longstride.errors import LongstrideError
from longstride.kernels.weights import Weight
from longstride.models.decoder import Decoder
from longstride.models.qwen4.model import Qwen4Decoder
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.drafters.block_config import read_block_config
from longstride.speculation.drafters.deepseek import BLOCK_SIZE_KEY, DeepSeekDSparkDrafter
from longstride.speculation.drafters.dflash import DFlashDrafter
from longstride.speculation.drafters.dflash2 import DFlash2Drafter
from longstride.speculation.drafters.draft_head import load_draft_head
from longstride.speculation.drafters.dspark import DSparkDrafter
from longstride.speculation.drafters.mixed import MixedDrafter
from longstride.speculation.drafters.mtp import MtpDrafter
from longstride.speculation.drafters.ngram import NgramDrafter
from longstride.speculation.drafters.qwen4_mtp import Qwen4MtpDrafter

log = logging.getLogger("longstride")

BLOCK_DRAFTERS = {"dflash": DFlashDrafter, "dflash2": DFlash2Drafter, "dspark": DSparkDrafter}
PATH_FLAG = "--speculative-draft-model-path"
_ERROR_PREFIX = "the drafter's "


class BuiltDrafter(NamedTuple):
    """A drafter, and the memory that it needs."""

    drafter: Drafter | None
    weight_bytes: int
    cache_spec: CacheSpec  # the target's, with the drafter's layers and room for its draft tokens
    draft_head_bytes: int = 0  # beside its weights
    draft_head: Weight | None = None


class DrafterChoice:
    """Checks the speculation options before any weights are downloaded, and builds the drafter later."""

    def __init__(
        self,
        target_config: ModelConfig,
        algorithm: str,
        path: str | None,
        num_drafts: int | None,
        load_format: str,
        mixed: bool,
        quantization: DraftQuantization = "auto",
    ) -> None:
        """With `mixed`, a draft model's proposals are mixed with n-gram matches."""
        self._algorithm = algorithm
        self._num_drafts = num_drafts
        self._load_format = load_format
        self._mixed = mixed
        self._quantization = quantization
        self._target_has_dspark = target_config.get_bool(BLOCK_SIZE_KEY)

        target_source = target_config.source
        if self._target_has_dspark and target_source and path == target_source.name:
            path = None  # some launch lines name the target as its own drafter
        self._check_path(path)

        self._source: ModelSource | None = None
        self._checkpoint: Checkpoint | None = None
        if path is not None and algorithm != "NONE":
            open_source = target_source.open_companion if target_source else ModelSource
            self._source = open_source(path, role=Role.DRAFTER)
            self._config = read_block_config(self._source)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """A separate drafter's, once it has been built."""
        return self._checkpoint

    def preview_checkpoint(self) -> Checkpoint | None:
        """Returns a separate drafter's checkpoint as its headers describe it, if it has yet to be downloaded."""
        if self._source is None:
            return None
        return preview_checkpoint(self._source, self._config, self._load_format, _ERROR_PREFIX)

    def build(
        self, target: Decoder, preview: Checkpoint | None = None, *, with_draft_head: bool = False
    ) -> BuiltDrafter:
        """Loads the drafter as the target was loaded, dry run or not, and checks its tensors.

        A dry run may be given the result of `preview_checkpoint`, and then downloads nothing.
        """
        if self._algorithm == "NONE":
            return BuiltDrafter(drafter=None, weight_bytes=0, cache_spec=target.cache_spec)

        target_loader = target.builder.loader
        quantization = self._choose_quantization(target_loader)
        if self._source:
            loader = target_loader.for_checkpoint(preview or self._open_checkpoint(self._source), quantization)
            drafter = self._build_separate(target, loader)
        else:
            loader = target_loader.for_checkpoint(target_loader.checkpoint, quantization)
            drafter = self._build_from_target(target, loader)
        weight_bytes = loader.nbytes if drafter.has_draft_model else 0

        draft_head = None
        draft_head_bytes = 0
        if with_draft_head and drafter.has_draft_model and drafter.lm_head is target.lm_head:
            draft_head = load_draft_head(target, loader)
            drafter.lm_head = draft_head or target.lm_head
            draft_head_bytes = loader.nbytes - weight_bytes
        if drafter.has_draft_model and self._mixed:
            drafter = MixedDrafter(drafter, self._num_drafts)

        cache_spec = replace(drafter.cache_spec or target.cache_spec, max_drafts=drafter.max_drafts)
        return BuiltDrafter(drafter, weight_bytes, cache_spec, draft_head_bytes, draft_head)

    def _check_path(self, path: str | None) -> None:
        algorithm = self._algorithm
        needs_path = algorithm == "DFLASH" or (algorithm == "DSPARK" and not self._target_has_dspark)
        if path is None and needs_path:
            raise LongstrideError(f"--speculative-algorithm {algorithm} needs a drafter; give one with {PATH_FLAG}")
        if path is not None and algorithm in ("NGRAM", "NEXTN"):
            raise LongstrideError(f"--speculative-algorithm {algorithm} takes no drafter; leave out {PATH_FLAG}")

    def _choose_quantization(self, target_loader: Loader) -> str | None:
        """A separate draft model has several layers to read in each round, so by default it is at most 8 bits wide."""
        if self._quantization != "auto":
            return None if self._quantization == "unquant" else self._quantization
        if target_loader.requested_quantization:
            return target_loader.requested_quantization
        is_16_bit = target_loader.kernels.dtype.itemsize == 2
        return "int8" if self._source and is_16_bit else None

    def _open_checkpoint(self, source: ModelSource) -> Checkpoint:
        if self._checkpoint is None:
            self._checkpoint = open_checkpoint(source, self._config, self._load_format, _ERROR_PREFIX)
        return self._checkpoint

    def _build_separate(self, target: Decoder, loader: Loader) -> Drafter:
        # The config decides, and not the flag: some DSpark checkpoints are published under DFlash's name.
        drafter_class = BLOCK_DRAFTERS[self._config.values["kind"]]
        drafter = drafter_class(target, self._config, loader, self._num_drafts)
        loader.checkpoint.check_all_used()
        return drafter

    def _build_from_target(self, target: Decoder, loader: Loader) -> Drafter:
        """Builds the draft model in the target's own checkpoint. Under "auto", n-gram drafts replace a missing one."""
        use_dspark = self._target_has_dspark and self._algorithm != "NEXTN"
        mtp_class = Qwen4MtpDrafter if isinstance(target, Qwen4Decoder) else MtpDrafter
        drafter_class = DeepSeekDSparkDrafter if use_dspark else mtp_class
        marker_tensor = DeepSeekDSparkDrafter.marker_tensor if use_dspark else _mtp_marker_tensor(target)
        is_stored = marker_tensor is not None and loader.checkpoint.has(marker_tensor)
        if self._algorithm == "NGRAM" or (self._algorithm == "auto" and not is_stored):
            return NgramDrafter(self._num_drafts)
        if marker_tensor is None:
            raise LongstrideError("this model has no MTP layer for NEXTN; use --speculative-algorithm auto")
        if not is_stored and not loader.checkpoint.is_dummy:
            raise LongstrideError(
                f"this checkpoint has no MTP layer for {drafter_class.algorithm} ({marker_tensor}); "
                "use --speculative-algorithm auto"
            )

        try:
            drafter = drafter_class(target, loader, self._num_drafts)
            loader.checkpoint.check_all_used()
        except LongstrideError as error:
            if self._algorithm != "auto":
                raise
            cause, _, _advice = str(error).partition(";")
            log.warning("drafting with NGRAM, since the MTP layer cannot be used: %s", cause)
            self._algorithm = "NGRAM"  # so that the real build follows the dry run, and does not warn again
            return NgramDrafter(self._num_drafts)
        return drafter


def _mtp_marker_tensor(target: Decoder) -> str | None:
    """Returns a tensor that is stored only with an MTP layer, or None if the target's family has no such layer."""
    return None if target.mtp is None else f"{target.mtp.fc}.weight"
