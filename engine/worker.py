"""Carries out a step's plan on one rank: the model, the pushes and the sampler."""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import torch

from engine.batch import Batch
from engine.kernels.interface import LowRank, Matrix, Runner
from engine.kv_cache.storage import KvPool
from engine.plan import Chunk, Sampled, Shipment
from engine.sampling import logprobs
from kvrelay.logits import LogitsProcessor


class Worker:
    def __init__(
        self, runner: Runner, pool: KvPool, processors: Mapping[str, LogitsProcessor] | None = None
    ) -> None:
        self.pool, self.processors = pool, processors or {}
        # Has the other ranks make the same step.
        self.announce: Callable[[Batch, list[Shipment]], None] | None = None
        self._runner = runner
        self._slots: dict[str, int] = {}  # by the adapter's digest

    def logits(self, chunks: list[Chunk]) -> torch.Tensor:
        """Of each chunk's `sampled_rows`."""
        batch = Batch(chunks, self.pool.shape.block_size, self._slots)
        shipments = [chunk.shipment for chunk in chunks if chunk.shipment]
        if self.announce:
            self.announce(batch, shipments)
        return self.run(batch, shipments)

    @torch.inference_mode()
    def run(self, batch: Batch, shipments: list[Shipment]) -> torch.Tensor:
        self.pool.bind_thread()
        if batch.copies:
            self.pool.copy_blocks(batch.copies)
        return self._runner(batch, partial(self._ship, shipments) if shipments else None)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk]) -> Sampled:
        logits, rows, row = self.logits(chunks), [], 0
        for chunk in chunks:
            if chunk.read:
                taken = slice(row, row := row + len(chunk.read.rows))
                source = logits if chunk.read.scoring else self._runner.states
                logprobs.read(chunk.read, source[taken])
            rows += [row] * len(chunk.draws)
            row += bool(chunk.draws)
        if rows != list(range(len(logits))):
            logits = logits[rows]
        draws = [draw for chunk in chunks for draw in chunk.draws]
        if not all(draw.sampling.plain for draw in draws):
            return logprobs.pick(logits, draws, self._runner.sample, self.processors)
        sampled = self._runner.sample(logits, draws)
        # Only this rank has the tokens, so with others no step can be launched ahead of them.
        return sampled() if self.announce and callable(sampled) else sampled

    def execute(self, chunks: list[Chunk]) -> list[int]:
        sampled = self.launch(chunks)
        return sampled() if callable(sampled) else sampled

    @torch.inference_mode()
    def set_adapter(self, digest: str, changes: Mapping[Matrix, LowRank]) -> None:
        """No changes remove it. Ranks that get the same calls give out the same slots."""
        self.pool.bind_thread()
        if changes and digest not in self._slots:
            slot = next(slot for slot in itertools.count() if slot not in self._slots.values())
            self._runner.set_adapter(slot, changes)
            self._slots[digest] = slot
        elif not changes and digest in self._slots:
            self._runner.set_adapter(self._slots[digest], {})
            del self._slots[digest]

    @torch.inference_mode()
    def warm_up(self) -> None:
        self._runner.warm_up()

    def _ship(self, shipments: list[Shipment], layer: int) -> None:
        """Queues one layer's puts and returns, so that they overlap the next layer."""
        written = self.pool.when_written()
        for shipment in shipments:
            shipment.shipping.put(self.pool, layer, shipment.runs, written)
