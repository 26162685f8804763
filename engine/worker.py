"""Carries out a step's plan on one rank: the model, the pushes and the sampler."""

from functools import partial

import torch

from engine.batch import Batch
from engine.kernels.interface import Runner
from engine.kv_pool import KvPool
from engine.plan import Chunk, Sampled, Shipment


class Worker:
    def __init__(self, runner: Runner, pool: KvPool) -> None:
        self.pool = pool
        self._runner = runner

    @torch.inference_mode()
    def logits(self, chunks: list[Chunk]) -> torch.Tensor:
        """A row for each chunk that has a draw."""
        self.pool.bind_thread()
        shipments = [chunk.shipment for chunk in chunks if chunk.shipment]
        batch = Batch(chunks, self.pool.shape.block_size)
        return self._runner(batch, partial(self._ship, shipments) if shipments else None)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk]) -> Sampled:
        draws = [chunk.draw for chunk in chunks if chunk.draw]
        return self._runner.sample(self.logits(chunks), draws)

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
