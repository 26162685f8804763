"""Runs one step on one TP rank: the forward pass, the KV pushes and sampling."""

import itertools
import operator
from collections.abc import Callable, Mapping
from functools import partial

import torch

from engine.batch import Batch
from engine.device import record_event, upload
from engine.kernels.interface import LoRAWeights, Matrix, Runner
from engine.kv_cache.push import PushTable
from engine.kv_cache.storage import KVStorage
from engine.messages import PooledStates, PromptLogprobs
from engine.plan import Chunk, ChunkReadout, LaunchSampling, PushChunk, SampledTokens
from engine.sampling.logprobs import launch_readout
from engine.sampling.penalties import Penalties
from engine.sampling.sampler import Sampler
from kvrelay.logits import LogitsProcessor

# Sends a step to the other TP ranks, before this rank runs it.
BroadcastStep = Callable[[Batch, list[PushChunk]], None]
READOUT = operator.attrgetter("readout")


class Worker:
    def __init__(
        self,
        runner: Runner,
        storage: KVStorage,
        processors: Mapping[str, LogitsProcessor] | None = None,
    ) -> None:
        self.storage, self.pushes = storage, PushTable()
        self._runner, self.sampled_tokens = runner, runner.sampled_tokens
        self.penalties = Penalties(storage.tensor.device)
        self._sampler = Sampler(
            runner.sample, penalties=self.penalties, processors=processors or {}
        )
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

    def launch(self, chunks: list[Chunk], broadcast: BroadcastStep | None = None) -> LaunchSampling:
        """Launches the forward pass. Its sampling must be launched before the next one."""
        return partial(self._launch_sampling, chunks, self.logits(chunks, broadcast))

    def execute(self, chunks: list[Chunk]) -> list[int]:
        """Launches a step, and waits for its tokens."""
        sampled = self.launch(chunks)()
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
        self.storage.bind_thread()
        self._runner.warm_up()

    def drop_graphs(self) -> None:
        self._runner.drop_graphs()

    @torch.inference_mode()
    def _launch_sampling(self, chunks: list[Chunk], logits: torch.Tensor) -> SampledTokens:
        requests = [request for chunk in chunks for request in chunk.sample_requests]
        readouts: list[tuple[ChunkReadout, Callable[[], PromptLogprobs | PooledStates]]] = []
        if len(requests) != len(logits) or any(map(READOUT, chunks)):
            rows, row = list[int](), 0
            for chunk in chunks:
                if readout := chunk.readout:
                    taken = slice(row, row := row + len(readout.rows))
                    source = logits if readout.logprobs_params else self._runner.states
                    readouts.append((readout, launch_readout(readout, source[taken])))
                rows += range(row, row := row + chunk.draft_tokens)
                rows += [row] * (len(chunk.sample_requests) - chunk.draft_tokens)
                row += bool(chunk.sample_requests)
            logits = logits[upload(rows, logits.device)]
        read_tokens, wait = self._sampler.launch(logits, requests), record_event(logits.device)

        def finish() -> list[int]:
            wait()
            for readout, read in readouts:
                readout.result = read()
            return read_tokens()

        return finish() if self.sampled_tokens is None else finish
