"""One rank's loaded weights. A switch copies into their tensors, so CUDA graphs stay valid."""

import gc
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from engine.config import WeightsInfo
from engine.distributed.tp_group import TPGroup
from engine.kernels.host_memory import release_freed
from engine.models.registry import BuiltModel
from engine.weight_update.memory import ReleasedMemory
from engine.weight_update.staging import StagedWeights, Stager
from engine.weight_update.tensors import apply_copies, tensors_of
from engine.worker import Worker

if TYPE_CHECKING:
    from engine.models.vision import Vision

NO_ROOM = "the GPU has no room to wake: free the memory that others have taken"


class CannotSwitch(Exception):
    """The weights are as they were, on every rank."""


class LiveWeights:
    """Every TP rank makes the same calls in the same order, between two steps."""

    def __init__(
        self,
        model: BuiltModel,
        stager: Stager,
        *,
        vision: "Vision | None",
        workers: Sequence[Worker],
        tp_group: TPGroup,
    ) -> None:
        """`workers` are the model's own, and then its draft's, if there is one."""
        self.lora_targets = model.lora_targets
        self._model, self._stager, self._vision = model.model, stager, vision
        self._workers, self._tp_group = workers, tp_group
        self._staged: list[StagedWeights] = []  # filled by the staging thread
        self._staging: threading.Thread | None = None
        self._released: ReleasedMemory | None = None

    @property
    def is_asleep(self) -> bool:
        return self._released is not None

    def stage(self, path: str) -> Future[WeightsInfo]:
        """Reads a checkpoint in the background. The future raises `StartupError` for a bad one."""
        self._staged = staged = list[StagedWeights]()
        result, earlier = Future[WeightsInfo](), self._staging

        def read() -> None:
            if earlier:  # Its caller has gone, but its collectives must end before these begin.
                earlier.join()
            try:
                result.set_result(_keep(self._stager.stage(path), into=staged))
            except Exception as error:
                result.set_exception(error.with_traceback(None))
            _free([])

        # The thread ends, and its OpenMP threads with it, so none spins beside the later steps.
        self._staging = threading.Thread(target=read, name="weights", daemon=True)
        self._staging.start()
        return result

    def discard(self) -> None:
        """On a thread, since freeing a large model takes long enough to stall the streams."""
        staged, self._staged = self._staged, []
        threading.Thread(target=_free, args=(staged,), name="weights", daemon=True).start()

    @torch.inference_mode()
    def switch(self) -> None:
        """Puts the staged weights in place, and wakes. Raises `CannotSwitch`."""
        if self._staging:
            self._staging.join()
        if not self._staged:
            raise CannotSwitch("no weights are staged")
        was_asleep, storage = self.is_asleep, self._workers[0].storage
        storage.bind_thread()
        self._restore_memory()
        staged = self._staged.pop()
        apply_copies(staged.copies)
        self.lora_targets = replace(self.lora_targets, base_weight=staged.base_weight)
        if self._vision:
            self._vision.identity = staged.info.vision_identity
        if was_asleep:
            self._capture_graphs()

    @torch.inference_mode()
    def sleep(self) -> None:
        """Frees the weights and the KV pool. A draft, a vision tower and adapters stay."""
        storage = self._workers[0].storage
        storage.bind_thread()
        for worker in self._workers:
            worker.drop_graphs()
        self._released = ReleasedMemory([*tensors_of(self._model), storage.allocation])
        self._tp_group.all_gather_json(None)  # Rank 0 then knows that all have freed theirs.

    def _capture_graphs(self) -> None:
        try:
            for worker in self._workers:
                worker.warm_up()
        except torch.OutOfMemoryError:
            if self._tp_group.shard.ranks > 1:  # The others are waiting in a collective.
                raise
            self.sleep()
            raise CannotSwitch(NO_ROOM) from None

    def _restore_memory(self) -> None:
        if not self._released:
            return
        if not all(self._tp_group.all_gather_json(self._released.restore())):
            self._released.free_device_memory()
            raise CannotSwitch(NO_ROOM)
        self._released, storage = None, self._workers[0].storage
        if storage.on_gpu:  # Attention reads past a sequence's end, where no NaN may lie.
            storage.allocation.zero_()


def _keep(weights: StagedWeights, *, into: list[StagedWeights]) -> WeightsInfo:
    into.append(weights)
    return weights.info


def _free(staged: list[StagedWeights]) -> None:
    staged.clear()
    gc.collect()  # transformers' modules have reference cycles.
    release_freed()
