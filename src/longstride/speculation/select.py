"""Chooses and builds the drafter."""

from longstride.checkpoint.loader import Loader
from longstride.checkpoint.source import Source
from longstride.checkpoint.tensors import Tensors, open_tensors
from longstride.errors import LongstrideError
from longstride.models.decoder import Decoder
from longstride.speculation import nextn
from longstride.speculation.block_config import read_block_config
from longstride.speculation.dflash import DFlash
from longstride.speculation.dflash2 import DFlash2
from longstride.speculation.drafter import Drafter
from longstride.speculation.dspark import DSpark
from longstride.speculation.ngram import Ngram

BLOCK_DRAFTERS = {"dflash": DFlash, "dflash2": DFlash2, "dspark": DSpark}
PATH_FLAG = "--speculative-draft-model-path"


class DrafterChoice:
    """Made before anything is downloaded but configs, so that a contradiction is reported at once."""

    def __init__(self, algorithm: str, path: str | None, drafts: int | None, load_format: str) -> None:
        self._algorithm, self._drafts, self._load_format = algorithm, drafts, load_format
        self._tensors: Tensors | None = None
        self._source = None if path is None or algorithm == "NONE" else Source(path)
        if self._source is None and algorithm in ("DFLASH", "DSPARK"):
            raise LongstrideError(f"--speculative-algorithm {algorithm} needs a drafter; give one with {PATH_FLAG}")
        if self._source is not None:
            self._config = read_block_config(self._source)
            self._kind = BLOCK_DRAFTERS[self._config.values["kind"]]
            # A DSpark checkpoint without a Markov head is published under DFlash's name, so either name takes both.
            if algorithm not in ("auto", "DFLASH", "DSPARK"):
                raise LongstrideError(
                    f"--speculative-algorithm is {algorithm}, and {self._source.name} is a {self._kind.algorithm} "
                    f"drafter; leave out that flag or {PATH_FLAG}"
                )

    def build(self, target: Decoder) -> tuple[Drafter | None, list[Loader]]:
        """Loads it as the target was loaded. Also returns the loaders of both."""
        loader = target.build.loader
        drafter: Drafter | None = None
        loaders = [loader]
        if self._source is not None:
            self._tensors = self._tensors or open_tensors(self._source, self._load_format, loader.kernels.device)
            loaders.append(loader.like(self._tensors))
            drafter = self._kind(target, self._config, loaders[1], self._drafts)
        drafter = drafter or self._built_in(target)
        target.cache_spec.drafts = drafter.drafts if drafter else 0
        return drafter, loaders

    def _built_in(self, target: Decoder) -> Drafter | None:
        stored = target.build.loader.tensors.shape(nextn.MARK) is not None
        if self._algorithm == "NONE":
            return None
        if self._algorithm == "NGRAM" or (self._algorithm == "auto" and not stored):
            return Ngram(self._drafts)
        if not stored and self._load_format != "dummy":
            raise LongstrideError(f"this checkpoint has no MTP layer ({nextn.MARK}); use --speculative-algorithm auto")
        return nextn.NextN(target, self._drafts)
