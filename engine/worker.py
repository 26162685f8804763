"""Carries out a step's plan on one rank: the model, the pushes and the sampler."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import torch

from engine.batch import Batch
from engine.kernels.interface import LoRAWeights, Matrix, Runner
from engine.kv_cache.storage import KVStorage
from engine.plan import Chunk, PushChunk, SampledTokens
from engine.sampling import logprobs
from kvrelay.logits import LogitsProcessor


class Worker:
    def __init__(
        self,
        runner: Runner,
        storage: KVStorage,
        processors: Mapping[str, LogitsProcessor] | None = None,
    ) -> None:
        self.storage, self.processors = storage, processors or {}
        # Has the other ranks make the same step.
        self.announce: Callable[[Batch, list[PushChunk]], None] | None = None
        self._runner = runner
        self._slots: dict[str, int] = {}  # by the adapter's digest

    def logits(self, chunks: list[Chunk]) -> torch.Tensor:
        """Of each chunk's `sampled_rows`."""
        batch = Batch(chunks, self.storage.shape.block_size, self._slots)
        push_chunks = [chunk.push_chunk for chunk in chunks if chunk.push_chunk]
        if self.announce:
            self.announce(batch, push_chunks)
        return self.run(batch, push_chunks)

    @torch.inference_mode()
    def run(self, batch: Batch, push_chunks: list[PushChunk]) -> torch.Tensor:
        self.storage.bind_thread()
        if batch.copies:
            self.storage.copy_blocks(batch.copies)
        return self._runner(batch, partial(self._push_layer, push_chunks) if push_chunks else None)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk]) -> SampledTokens:
        logits, rows, row = self.logits(chunks), [], 0
        for chunk in chunks:
            if chunk.readout:
                taken = slice(row, row := row + len(chunk.readout.rows))
                source = logits if chunk.readout.logprobs_params else self._runner.states
                logprobs.read(chunk.readout, source[taken])
            rows += [row] * len(chunk.sample_requests)
            row += bool(chunk.sample_requests)
        if rows != list(range(len(logits))):
            logits = logits[rows]
        requests = [request for chunk in chunks for request in chunk.sample_requests]
        if not all(request.sampling.plain for request in requests):
            return logprobs.pick(logits, requests, self._runner.sample, self.processors)
        sampled = self._runner.sample(logits, requests)
        # Only this rank has the tokens, so with others no step can be launched ahead of them.
        return sampled() if self.announce and callable(sampled) else sampled

    def execute(self, chunks: list[Chunk]) -> list[int]:
        sampled = self.launch(chunks)
        return sampled() if callable(sampled) else sampled

    @torch.inference_mode()
    def set_adapter(self, digest: str, deltas: Mapping[Matrix, LoRAWeights]) -> None:
        """No changes remove it. Ranks that get the same calls give out the same slots."""
        self.storage.bind_thread()
        if deltas and digest not in self._slots:
            slot = next(slot for slot in itertools.count() if slot not in self._slots.values())
            self._runner.set_adapter(slot, deltas)
            self._slots[digest] = slot
        elif not deltas and digest in self._slots:
            self._runner.set_adapter(self._slots[digest], {})
            del self._slots[digest]

    @torch.inference_mode()
    def warm_up(self) -> None:
        self._runner.warm_up()

    def _push_layer(self, push_chunks: list[PushChunk], layer: int) -> None:
        """Queues one layer's puts and returns, so that they overlap the next layer."""
        written = self.storage.when_written()
        for push_chunk in push_chunks:
            push_chunk.push.put(self.storage, layer, push_chunk.runs, written)
