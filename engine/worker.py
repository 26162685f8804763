"""Carries out a step's plan on one rank: the model, the pushes and the sampler."""

from collections.abc import Mapping
from functools import partial

import torch

from engine import picking
from engine.batch import Batch
from engine.kernels.interface import Runner
from engine.kv_pool import KvPool
from engine.plan import Chunk, Sampled, Shipment
from kvrelay.logits import LogitsProcessor


class Worker:
    def __init__(
        self, runner: Runner, pool: KvPool, processors: Mapping[str, LogitsProcessor] | None = None
    ) -> None:
        self.pool, self.processors = pool, processors or {}
        self._runner = runner

    @torch.inference_mode()
    def logits(self, chunks: list[Chunk]) -> torch.Tensor:
        """Of each chunk's `sampled_rows`."""
        self.pool.bind_thread()
        if copies := [chunk.copy for chunk in chunks if chunk.copy]:
            self.pool.copy_blocks(copies)
        shipments = [chunk.shipment for chunk in chunks if chunk.shipment]
        batch = Batch(chunks, self.pool.shape.block_size)
        return self._runner(batch, partial(self._ship, shipments) if shipments else None)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk]) -> Sampled:
        logits, rows, row = self.logits(chunks), [], 0
        for chunk in chunks:
            if chunk.read:
                taken = slice(row, row := row + len(chunk.read.rows))
                source = logits if chunk.read.scoring else self._runner.states
                picking.read(chunk.read, source[taken])
            rows += [row] * len(chunk.draws)
            row += bool(chunk.draws)
        if rows != list(range(len(logits))):
            logits = logits[rows]
        draws = [draw for chunk in chunks for draw in chunk.draws]
        if all(draw.sampling.plain for draw in draws):
            return self._runner.sample(logits, draws)
        return picking.pick(logits, draws, self._runner.sample, self.processors)

    def execute(self, chunks: list[Chunk]) -> list[int]:
        sampled = self.launch(chunks)
        return sampled() if callable(sampled) else sampled

    @torch.inference_mode()
    def warm_up(self) -> None:
        self._runner.warm_up()

    def _ship(self, shipments: list[Shipment], layer: int) -> None:
        """Queues one layer's puts and returns, so that they overlap the next layer."""
        written = self.pool.when_written()
        for shipment in shipments:
            destination = shipment.destination
            ranges = self.pool.ranges(layer, shipment.runs, destination.pool_blocks)
            destination.push.put(ranges, written)
