"""Updates a rank's weights in place: it builds the model again, checks that copy, and only then overwrites the old."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from longstride.checkpoint.checkpoint import Checkpoint
from longstride.checkpoint.config import ModelConfig
from longstride.checkpoint.formats.safetensors.checkpoint import SafetensorsCheckpoint
from longstride.checkpoint.formats.safetensors.in_memory import InMemoryIndex
from longstride.checkpoint.loader import open_checkpoint
from longstride.checkpoint.offload_loader import OffloadLoader
from longstride.checkpoint.staging_loader import StagingLoader
from longstride.config.options import EngineOptions
from longstride.engine.image_encoder import ImageEncoder
from longstride.engine.protocol import UpdateWeights
from longstride.errors import LongstrideError, format_bytes
from longstride.kernels.offload import SupportsHostExperts
from longstride.models.decoder import Decoder
from longstride.models.registry import find_family
from longstride.models.unsupported import refuse_unsupported
from longstride.models.vision.tower import VisionTower
from longstride.parallel.ranks import RankCoordinator
from longstride.platform.bulk_copy import bulk_copy
from longstride.platform.memory import host_memory
from longstride.speculation.drafters.draft_head import load_draft_head
from longstride.speculation.drafters.select import DrafterChoice
from longstride.startup.model_files import ModelFiles
from longstride.startup.parameters import ParameterLister, Parameters, pair_tensors
from longstride.startup.vision_setup import VisionPlan

log = logging.getLogger("longstride")

_WORKING_BYTES = 2**29  # on a GPU, for the blocks that are being read and packed
_DRAFTER_PREFIX = "mtp."
_TOWER_MARKERS = ("visual.", "vision_model.")


class LiveParameters(NamedTuple):
    """What start-up has loaded, listed before anything else was attached to the model."""

    model: Parameters
    draft_head: Parameters  # empty unless the drafter has its own copy of the LM head
    drafter: Parameters

    def tensors(self) -> list[Tensor]:
        return [value for part in self for value in part.values() if isinstance(value, Tensor)]


class _Staged(NamedTuple):
    pairs: list[tuple[Tensor, Tensor]]  # each live tensor and its new value
    tower: VisionTower | None


@dataclass(frozen=True, kw_only=True)
class WeightUpdater:
    """Trainers seldom save an MTP layer or a vision tower, so those keep their weights if a checkpoint lacks them."""

    options: EngineOptions
    model: Decoder
    parameters: LiveParameters
    drafter_choice: DrafterChoice
    vision: VisionPlan | None
    image_encoder: ImageEncoder | None
    ranks: RankCoordinator
    limit_threads: Callable[[], AbstractContextManager[None]]  # torch's, as during start-up

    @property
    def _loader(self) -> OffloadLoader:
        loader = self.model.builder.loader
        assert isinstance(loader, OffloadLoader)
        return loader

    def update(self, command: UpdateWeights) -> str | None:
        """All ranks call it together. Returns why they have all refused, if one had a reason."""
        staged = None
        own_error = None
        try:
            with self.limit_threads():
                staged = self._stage(command)
        except LongstrideError as error:
            own_error = str(error)
        except torch.OutOfMemoryError:
            own_error = "the GPU has no room to pack the new weights; free some memory, or lower --mem-fraction-static"
        except Exception as error:  # nothing that is in use has been touched, so the engine goes on
            log.exception("The new weights could not be read")
            own_error = f"the new weights could not be read ({type(error).__name__}); the log has the cause"

        errors = self.ranks.gather_object(own_error)
        first_error: str | None = self.ranks.broadcast_object(lambda: next(filter(None, errors), None))
        if staged and first_error is None:
            with self.limit_threads():
                self._commit(staged)

        del staged
        self._loader.kernels.release_memory()
        return first_error

    def _stage(self, command: UpdateWeights) -> _Staged:
        if self._loader.checkpoint.tensors.mapped_files():
            raise LongstrideError("this model reads tables from its files, so it cannot be updated; start a new engine")
        config, checkpoint = self._open(command)
        loader = StagingLoader(self._loader, checkpoint, self._plan_device_bytes())
        model = find_family(config)(config, loader)
        refuse_unsupported(config)
        loader.checkpoint.check_all_used()

        lister = ParameterLister()
        kernels = loader.kernels
        live = self.parameters
        pairs = pair_tensors(kernels, live.model, lister.list("model", model))

        has_drafter = any(name.startswith(_DRAFTER_PREFIX) for name in loader.checkpoint.tensors.entries)
        if live.drafter and has_drafter and self.drafter_choice.checkpoint is None:
            built = copy(self.drafter_choice).build(model, with_draft_head=bool(live.draft_head))
            pairs += pair_tensors(kernels, live.draft_head, lister.list("draft_head", built.draft_head))
            pairs += pair_tensors(kernels, live.drafter, lister.list("drafter", built.drafter))
        elif live.draft_head:
            pairs += pair_tensors(kernels, live.draft_head, lister.list("draft_head", load_draft_head(model, loader)))

        tower = None
        has_tower = any(marker in name for name in checkpoint.tensors.entries for marker in _TOWER_MARKERS)
        if self.vision and self.image_encoder and has_tower:
            tower = self.vision.load_tower(kernels, checkpoint)
        checkpoint.tensors.check_unchanged()
        return _Staged(pairs, tower)

    def _open(self, command: UpdateWeights) -> tuple[ModelConfig, Checkpoint]:
        config = self.model.builder.config
        if command.path is None:
            tensors: Mapping[str, Tensor] = command.tensors
            return config, SafetensorsCheckpoint(InMemoryIndex(tensors), self._loader.checkpoint.quantization)

        source = ModelFiles(command.path, replace(self.options, revision=None, tokenizer_path=None))
        if source.find("config.json"):
            config = ModelConfig.read(source)
        return config, open_checkpoint(source, config, "auto")

    def _plan_device_bytes(self) -> int:
        """Returns how much of the second copy a GPU can hold. The host must have room for the rest."""
        kernels = self._loader.kernels
        sizes = [tensor.nbytes for tensor in self.parameters.tensors()]
        model_bytes = self._loader.nbytes
        device_bytes = 0
        if kernels.device.type != "cpu":
            drafter_bytes = max(0, sum(sizes) - model_bytes)
            device_bytes = kernels.memory().free - drafter_bytes - _WORKING_BYTES
        max_device_bytes = model_bytes - self._loader.host_bytes
        if device_bytes < max_device_bytes:
            device_bytes = max(0, device_bytes - max(sizes))  # each further matrix is packed there before it leaves

        host_bytes = model_bytes - min(device_bytes, max_device_bytes)
        if host_bytes > host_memory(self.ranks.placement.local_world_size).free:
            raise LongstrideError(
                f"an update holds the new weights beside the old, which needs {format_bytes(host_bytes)} of host "
                "memory; free some"
            )
        return device_bytes

    def _commit(self, staged: _Staged) -> None:
        with torch.no_grad():
            for live, new in staged.pairs:
                bulk_copy(live, new)
        if staged.tower and self.image_encoder:
            self.image_encoder.replace_tower(staged.tower)

        kernels = self._loader.kernels
        if isinstance(kernels, SupportsHostExperts):
            kernels.refresh_host_routers()

        device = kernels.device
        if device.type != "cpu":
            torch.accelerator.synchronize(device.index)  # the caller may then change its tensors
