"""Runs the engine's steps on every TP rank: rank 0 broadcasts each one, and the others follow."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NoReturn

import torch

from engine.batch import Batch
from engine.config import WeightsInfo
from engine.distributed.step_channel import StepChannel
from engine.models.lora import Adapter, AdapterFiles, parse_adapter
from engine.plan import Chunk, LaunchSampling, PushChunk
from engine.startup import LoadedModel
from engine.weight_update.live_weights import CannotSwitch

ASLEEP = "the server is asleep: call Wake"


class Executor:
    """Rank 0's end. Adapters and weights take the steps' channel, so ranks change in one step."""

    def __init__(self, model: LoadedModel, followers: Sequence[StepChannel] = ()) -> None:
        self._model, self._worker, self._followers = model, model.worker, followers

    def launch(self, chunks: list[Chunk]) -> LaunchSampling:
        return self._worker.launch(chunks, self._broadcast if self._followers else None)

    def parse_adapter(
        self, files: AdapterFiles, base_copies: Collection[str] | None = None
    ) -> Adapter:
        """May be called on any thread. Raises `ValueError`."""
        weights = self._model.weights
        if weights.is_asleep:
            raise ValueError(ASLEEP)
        adapter = parse_adapter(
            files, weights.lora_targets, self._model.info.hidden_size, base_copies=base_copies
        )
        if len(adapter.virtual_tokens) and not self._model.takes_virtual_tokens:
            raise ValueError("this model cannot be prompt-tuned: its layers read token ids")
        return adapter

    def install_adapter(self, adapter: Adapter, files: AdapterFiles) -> bool:
        """False if the GPU has no room for it."""
        try:
            self._worker.set_adapter(adapter.digest, adapter.deltas)
        except torch.OutOfMemoryError:
            return False
        header = {"adapter": adapter.digest, "base_copies": list(adapter.base_copies)}
        self._send(header, [files.config, files.weights])
        try:
            self._worker.warm_up()
        except torch.OutOfMemoryError:
            if self._followers:  # They wait in a collective that this rank has left.
                raise
            self.remove_adapter(adapter.digest)
            return False
        return True

    def remove_adapter(self, digest: str) -> None:
        self._worker.set_adapter(digest, {})
        self._send({"adapter": digest})

    def stage_weights(self, path: str) -> Future[WeightsInfo]:
        self._send({"weights": "stage", "arguments": [path]})
        return self._model.weights.stage(path)

    def change_weights(self, method: Literal["discard", "switch", "sleep"]) -> None:
        """Calls that method of `LiveWeights` on every rank."""
        self._send({"weights": method, "arguments": []})
        getattr(self._model.weights, method)()

    def _broadcast(self, batch: Batch, push_chunks: list[PushChunk]) -> None:
        header, parts = batch.pack()
        self._send(header | {"push_chunks": self._worker.pushes.announce(push_chunks)}, parts)
        _share_sampled_tokens(self._model, batch)

    def _send(self, header: dict[str, Any], parts: Sequence[bytes] = ()) -> None:
        for follower in self._followers:
            follower.send(header, parts)


def follow_steps(
    model: LoadedModel, channel: StepChannel, on_pushed: Callable[[list[int]], None]
) -> NoReturn:
    """A follower's end. After each step, `on_pushed` gets the push id of each of its chunks."""
    worker, executor = model.worker, Executor(model)
    while True:
        header, parts = channel.receive()
        if "weights" in header:
            with contextlib.suppress(CannotSwitch):  # Rank 0 meets it too, and reports it.
                getattr(model.weights, header["weights"])(*header["arguments"])
            continue
        if "adapter" in header:
            adapter = parts and executor.parse_adapter(AdapterFiles(*parts), header["base_copies"])
            deltas = adapter.deltas if adapter else {}
            worker.set_adapter(header["adapter"], deltas)
            if parts:
                worker.warm_up()
            continue
        push_chunks = worker.pushes.adopt(header["push_chunks"])
        _share_sampled_tokens(model, batch := Batch.unpack(header, parts))
        worker.run(batch, push_chunks)
        if push_chunks:
            on_pushed([chunk.push_id for chunk in push_chunks])


@torch.inference_mode()
def _share_sampled_tokens(model: LoadedModel, batch: Batch) -> None:
    """Only rank 0 samples, so it sends an overlapped step's tokens from its device to the rest."""
    if (tokens := model.worker.sampled_tokens) is not None and min(batch.tokens) < 0:
        model.tp_group.broadcast(tokens)
