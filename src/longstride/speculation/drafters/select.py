"""Chooses and builds the drafter."""

import logging
from dataclasses import replace
from typing import NamedTuple

from longstride.cache.storage import CacheSpec
from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.loader import Loader, open_checkpoint
from longstride.checkpoint.source import ModelSource
from longstride.errors import LongstrideError
from longstride.models.decoder import Decoder
from longstride.speculation.drafters import deepseek
from longstride.speculation.drafters import mtp as nextn
from longstride.speculation.drafters.base import Drafter
from longstride.speculation.drafters.block_config import read_block_config
from longstride.speculation.drafters.dflash import DFlash
from longstride.speculation.drafters.dflash2 import DFlash2
from longstride.speculation.drafters.dspark import DSpark
from longstride.speculation.drafters.mixed import Mixed
from longstride.speculation.drafters.ngram import Ngram

log = logging.getLogger("longstride")

BLOCK_DRAFTERS = {"dflash": DFlash, "dflash2": DFlash2, "dspark": DSpark}
PATH_FLAG = "--speculative-draft-model-path"


class BuiltDrafter(NamedTuple):
    """A drafter, and the memory that it needs."""

    drafter: Drafter | None
    weight_bytes: int
    cache_spec: CacheSpec  # the target's, with the drafter's layers and room for its draft tokens


class DrafterChoice:
    """Made before anything is downloaded but configs, so that a contradiction is reported at once."""

    def __init__(
        self, target: ModelConfig, algorithm: str, path: str | None, drafts: int | None, load_format: str, mixed: bool
    ) -> None:
        self._algorithm, self._drafts, self._load_format, self._mixed = algorithm, drafts, load_format, mixed
        self._checkpoint: Checkpoint | None = None
        self._holds_dspark = target.flag(deepseek.KEY)
        if self._holds_dspark and target.source and path == target.source.name:  # as some launch lines have it
            path = None
        if path is None and (algorithm == "DFLASH" or (algorithm == "DSPARK" and not self._holds_dspark)):
            raise LongstrideError(f"--speculative-algorithm {algorithm} needs a drafter; give one with {PATH_FLAG}")
        if path is not None and algorithm in ("NGRAM", "NEXTN"):
            raise LongstrideError(f"--speculative-algorithm {algorithm} takes no drafter; leave out {PATH_FLAG}")
        # The config decides between DFLASH and DSPARK: some DSpark checkpoints are published under DFlash's name.
        self._source: ModelSource | None = None
        if path is not None and algorithm != "NONE":
            self._source = target.source.companion(path) if target.source else ModelSource(path)
            self._config = read_block_config(self._source)

    def build(self, target: Decoder) -> BuiltDrafter:
        """Loads it as the target was loaded, dry or not, and checks its tensors."""
        loader = target.build.loader
        if self._source is not None and self._checkpoint is None:
            self._checkpoint = open_checkpoint(self._source, self._config, self._load_format, "the drafter's ")
        loader = loader.for_checkpoint(self._checkpoint or loader.checkpoint)
        drafter = self._from_source(target, loader) if self._source else self._built_in(target, loader)
        if drafter and drafter.has_draft_model and self._mixed:
            drafter = Mixed(drafter, self._drafts)
        if drafter is None:
            return BuiltDrafter(None, 0, target.cache_spec)
        cache_spec = replace(drafter.cache_spec or target.cache_spec, max_drafts=drafter.max_drafts)
        return BuiltDrafter(drafter, loader.nbytes if drafter.has_draft_model else 0, cache_spec)

    def _from_source(self, target: Decoder, loader: Loader) -> Drafter:
        drafter = BLOCK_DRAFTERS[self._config.values["kind"]](target, self._config, loader, self._drafts)
        loader.checkpoint.check()
        return drafter

    def _built_in(self, target: Decoder, loader: Loader) -> Drafter | None:
        dspark = self._holds_dspark and self._algorithm != "NEXTN"
        kind, mark = (deepseek.DeepSeekDSpark, deepseek.MARK) if dspark else (nextn.NextN, nextn.MARK)
        stored = loader.checkpoint.has(mark)
        if self._algorithm == "NONE":
            return None
        if self._algorithm == "NGRAM" or (self._algorithm == "auto" and not stored):
            return Ngram(self._drafts)
        if not stored and not loader.checkpoint.random:
            raise LongstrideError(
                f"this checkpoint has no MTP layer for {kind.algorithm} ({mark}); use --speculative-algorithm auto"
            )
        try:
            drafter = kind(target, loader, self._drafts)
            loader.checkpoint.check()
        except LongstrideError as error:
            if self._algorithm != "auto":
                raise
            log.warning("drafting with NGRAM, since the MTP layer cannot be used: %s", str(error).partition(";")[0])
            self._algorithm = "NGRAM"
            return Ngram(self._drafts)
        return drafter
