"""The memory behind the KV blocks, and where a block's bytes lie in it."""

import asyncio
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from engine.distributed.sharding import HeadRoute
from engine.kernels import host_memory

LAYOUT = "layer/block/head/(K:dim,token|V:token,dim)"


@dataclass(frozen=True)
class KVShape:
    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype

    @property
    def block_layer_bytes(self) -> int:
        return self.kv_heads * 2 * self.block_size * self.head_dim * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return self.layers * self.block_layer_bytes


class KVStorage:
    """One allocation, so that one registration with the network card covers it.

    One layer of a run of blocks is contiguous, and so is one head of a block. Keys are stored
    transposed, which lets a CPU score a vector of keys at once with no sum across lanes.
    """

    def __init__(self, shape: KVShape, blocks: int, device: torch.device) -> None:
        self.shape, self.blocks = shape, blocks
        self.size_bytes = blocks * shape.block_bytes
        self.on_gpu = device.type == "cuda"
        if device.type == "cpu":
            self._bytes = host_memory.allocate(self.size_bytes)
        else:
            self._bytes = torch.zeros(self.size_bytes, dtype=torch.uint8, device=device)
        # Copies to and from the host do not queue behind the engine's kernels.
        self._copies = torch.cuda.Stream(device) if self.on_gpu else None
        heads = (shape.layers, blocks, shape.kv_heads)
        self.tensor = self._bytes.view(shape.dtype).view(*heads, 2, -1)
        self.keys = self.tensor[:, :, :, 0].view(*heads, shape.head_dim, shape.block_size)
        self.values = self.tensor[:, :, :, 1].view(*heads, shape.block_size, shape.head_dim)

    def ranges(
        self,
        layer: int,
        runs: list[tuple[int, int, int]],
        target_pool_blocks: int,
        route: HeadRoute,
    ) -> list[tuple[int, int, int]]:
        """One layer of runs of blocks, as (source offset, target offset, size) in bytes."""
        size = self.shape.block_layer_bytes
        here, there = layer * self.blocks, layer * target_pool_blocks
        if len(route.source_heads) == self.shape.kv_heads == route.target_pool_heads:
            return [((here + a) * size, (there + b) * size, count * size) for a, b, count in runs]
        head = size // self.shape.kv_heads
        return [
            (
                (here + a + n) * size + route.source_heads.start * head,
                ((there + b + n) * route.target_pool_heads + route.target_heads.start) * head,
                len(route.source_heads) * head,
            )
            for a, b, count in runs
            for n in range(count)
        ]

    def blocks_at(self, ranges: list[tuple[int, int]]) -> list[int]:
        """Those that these offsets and sizes touch, in any layer."""
        unit = self.shape.block_layer_bytes
        touched = (range(offset // unit, -(-(offset + size) // unit)) for offset, size in ranges)
        return list({index % self.blocks for some in touched for index in some})

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair is a source and a target."""
        sources, targets = map(list, zip(*pairs, strict=True))
        self.tensor[:, targets] = self.tensor[:, sources]

    async def checksum(self, blocks: list[int], heads: range) -> int:
        """The CRC-32 of these heads of these blocks, layer by layer."""

        def compute() -> int:
            self.bind_thread()
            crc = 0
            by_head = self._bytes.view(self.shape.layers, self.blocks, self.shape.kv_heads, -1)
            for layer in by_head[:, :, heads.start : heads.stop]:
                if self._copies:
                    with torch.cuda.stream(self._copies):
                        data = layer[blocks].cpu().numpy()
                else:
                    data = layer.numpy()[blocks]  # torch would start a second team of threads.
                crc = zlib.crc32(data.data, crc)
            return crc

        return await asyncio.to_thread(compute) if blocks else 0

    def when_written(self) -> Callable[[], bool]:
        """A test of whether the writes launched so far have reached memory."""
        if not self.on_gpu:
            return lambda: True
        event = torch.cuda.Event()
        event.record()
        return event.query

    # The rest is kv_transfer's view of the pool.

    @property
    def address(self) -> int:
        return self._bytes.data_ptr()

    def bind_thread(self) -> None:
        if self.on_gpu:
            torch.cuda.set_device(self._bytes.device)

    def read(self, offset: int, size: int) -> bytes:
        place = self._bytes[offset : offset + size]
        if self._copies:
            with torch.cuda.stream(self._copies):
                place = place.cpu()
        return place.numpy().tobytes()

    def write(self, offset: int, data: memoryview) -> None:
        place, source = self._bytes[offset : offset + len(data)], np.frombuffer(data, np.uint8)
        if self._copies:
            with torch.cuda.stream(self._copies):
                place.copy_(torch.tensor(source))
        else:
            place.numpy()[:] = source
