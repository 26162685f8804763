"""Runs one step on one TP rank: the forward pass, the KV pushes and sampling."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import torch

from engine.batch import Batch
from engine.kernels.interface import LoRAWeights, Matrix, Runner
from engine.kv_cache.push import PushTable
from engine.kv_cache.storage import KVStorage
from engine.plan import Chunk, PushChunk, SampledTokens
from engine.sampling import logprobs, sampler
from kvrelay.logits import LogitsProcessor

# Sends a step to the other TP ranks, before this rank runs it.
BroadcastStep = Callable[[Batch, list[PushChunk]], None]


class Worker:
    def __init__(
        self,
        runner: Runner,
        storage: KVStorage,
        processors: Mapping[str, LogitsProcessor] | None = None,
    ) -> None:
        self.storage, self.pushes = storage, PushTable()
        self._runner, self._processors = runner, processors or {}
        self._lora_slots: dict[str, int] = {}  # by the adapter's digest

    def logits(self, chunks: list[Chunk], broadcast: BroadcastStep | None = None) -> torch.Tensor:
        """Runs the model, and returns the logits of each chunk's `sampled_rows`."""
        shape = self.storage.shape
        batch = Batch(chunks, shape.block_size, self._lora_slots, shape.groups)
        push_chunks = [chunk.push_chunk for chunk in chunks if chunk.push_chunk]
        if broadcast:
            broadcast(batch, push_chunks)
        return self.run(batch, push_chunks)

    @torch.inference_mode()
    def run(self, batch: Batch, push_chunks: list[PushChunk]) -> torch.Tensor:
        self.storage.bind_thread()
        if batch.copies:
            self.storage.copy_blocks(batch.copies)
        push_layer = partial(self.pushes.put_layer, self.storage, push_chunks)
        return self._runner(batch, push_layer if push_chunks else None)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk], broadcast: BroadcastStep | None = None) -> SampledTokens:
        """Runs the model and samples. On a GPU it may return before the step has finished."""
        logits, rows, row = self.logits(chunks, broadcast), list[int](), 0
        for chunk in chunks:
            if chunk.readout:
                taken = slice(row, row := row + len(chunk.readout.rows))
                source = logits if chunk.readout.logprobs_params else self._runner.states
                logprobs.fill_readout(chunk.readout, source[taken])
            rows += range(row, row := row + chunk.draft_tokens)
            rows += [row] * (len(chunk.sample_requests) - chunk.draft_tokens)
            row += bool(chunk.sample_requests)
        if rows != list(range(len(logits))):
            logits = logits[rows]
        requests = [request for chunk in chunks for request in chunk.sample_requests]
        if not all(request.sampling.plain for request in requests):
            return sampler.sample_tokens(logits, requests, self._runner.sample, self._processors)
        return self._runner.sample(logits, requests)

    def execute(self, chunks: list[Chunk], broadcast: BroadcastStep | None = None) -> list[int]:
        """Launches a step, and waits for its tokens."""
        sampled = self.launch(chunks, broadcast)
        return sampled() if callable(sampled) else sampled

    @torch.inference_mode()
    def set_adapter(self, digest: str, deltas: Mapping[Matrix, LoRAWeights]) -> None:
        """Empty `deltas` remove the adapter. Ranks that get the same calls pick the same slots."""
        self.storage.bind_thread()
        slots = self._lora_slots
        if deltas and digest not in slots:
            slot = next(slot for slot in itertools.count() if slot not in slots.values())
            self._runner.set_adapter(slot, deltas)
            slots[digest] = slot
        elif not deltas and digest in slots:
            self._runner.set_adapter(slots[digest], {})
            del slots[digest]

    @torch.inference_mode()
    def warm_up(self) -> None:
        self._runner.warm_up()
