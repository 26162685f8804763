"""The tensor that holds one rank's KV blocks. `layout.py` describes the order of its bytes."""

import asyncio
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from engine.device import upload
from engine.kernels import host_memory
from engine.kv_cache.groups import ONE_GROUP, CacheGroups
from engine.kv_cache.layout import KVLayout
from engine.kv_cache.state_shape import StateShape

QUANTIZED_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}  # by --kv-cache-dtype
SCALE_DTYPE = torch.bfloat16
DRAFT_ALIGNMENT = 4096


@dataclass(frozen=True)
class KVShape:
    layers: int  # of one block. With several cache groups, they are fewer than the model's.
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype  # the model's
    quantized: torch.dtype | None = None  # int8 or FP8, if keys and values are not in `dtype`
    groups: CacheGroups = ONE_GROUP
    latent: int = 0  # MLA: only keys are stored, and so many of a key's last items are its value
    state: StateShape | None = None  # of the recurrent layers, if there are any

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def vectors(self) -> int:
        """The vectors stored for one token of one head."""
        return 1 if self.latent else 2

    @property
    def head_bytes(self) -> int:
        """The bytes of one head, in one layer of one block."""
        vector_bytes = self.head_dim * self.dtype.itemsize
        if self.quantized:
            vector_bytes = self.head_dim + SCALE_DTYPE.itemsize
        return self.vectors * self.block_size * vector_bytes

    @property
    def block_layer_bytes(self) -> int:
        return self.kv_heads * self.head_bytes

    @property
    def block_bytes(self) -> int:
        return self.layers * self.block_layer_bytes


class KVStorage:
    """One allocation, so that one registration with the network card covers it.

    `tensor` is [layer, block, head, keys or values, item]. If quantised it is bytes: the codes of a
    head's keys, or values, are followed by a scale for each token, so a block travels as one piece.
    """

    def __init__(
        self,
        shape: KVShape,
        blocks: int,
        device: torch.device,
        *,
        draft: KVShape | None = None,
        memory: torch.Tensor | None = None,
    ) -> None:
        """A `draft` pool of as many blocks follows this one in the allocation, as its `memory`."""
        self.shape, self.blocks, self.on_gpu = shape, blocks, device.type == "cuda"
        self.size_bytes = own_bytes = blocks * shape.block_bytes
        draft_offset = own_bytes + -own_bytes % DRAFT_ALIGNMENT
        if draft:
            self.size_bytes = draft_offset + blocks * draft.block_bytes
        if memory is not None:
            self.allocation = memory
        elif device.type == "cpu":
            self.allocation = host_memory.allocate(self.size_bytes)
        else:
            self.allocation = torch.zeros(self.size_bytes, dtype=torch.uint8, device=device)
        tail = self.allocation[draft_offset:]
        self.draft = KVStorage(draft, blocks, device, memory=tail) if draft else None
        self.layout: KVLayout = KVLayout(
            layers=shape.layers,
            blocks=blocks,
            kv_heads=shape.kv_heads,
            head_bytes=shape.head_bytes,
            draft=self.draft.layout if self.draft else None,
            draft_offset=draft_offset,
        )
        self._own_bytes = self.allocation[:own_bytes]
        # Host copies get their own stream, so that they do not queue behind the engine's kernels.
        self._copies = torch.cuda.Stream(device) if self.on_gpu else None
        by_block = self._own_bytes.view(shape.layers, blocks, -1)
        # On another thread, torch would start a second thread pool.
        self._by_block = by_block.numpy() if device.type == "cpu" else by_block
        heads = (shape.layers, blocks, shape.kv_heads)
        self.tensor = self._own_bytes.view(torch.uint8 if shape.quantized else shape.dtype)
        self.tensor = self.tensor.view(*heads, shape.vectors, -1)
        items = shape.block_size * shape.head_dim
        vectors = self.tensor[..., :items].view(shape.quantized or shape.dtype)
        self.keys = vectors[:, :, :, 0].view(*heads, shape.head_dim, shape.block_size)
        if shape.latent:
            self.values = self.keys[..., -shape.latent :, :].mT
        else:
            self.values = vectors[:, :, :, 1].view(*heads, shape.block_size, shape.head_dim)
        # [layer, block, head, keys or values, token]
        self.scales = self.tensor[..., items:].view(SCALE_DTYPE) if shape.quantized else None

    def state_pages(self, layer: int) -> torch.Tensor:
        """One layer of the pool as [block, head, float], for a recurrent layer to use."""
        return self.tensor[layer].flatten(2).view(torch.float32)

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair is a source block and a target block."""
        sources, targets = upload(np.array(pairs, np.int64), self.tensor.device).T
        self.tensor[:, targets] = self.tensor[:, sources]
        if self.draft:
            self.draft.copy_blocks(pairs)

    def host_memory(self, size_bytes: int) -> memoryview:
        """Memory for copies of blocks. For a GPU's pool it is pinned, so that DMA can reach it."""
        memory = host_memory.allocate(size_bytes)
        if self.on_gpu:  # torch's own pinned tensors are rounded up to a power of two.
            self.bind_thread()
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), size_bytes, 0))
        return memory.numpy().data

    def read_block(self, block: int, into: memoryview) -> None:
        """Copies all layers of a block to host memory. May be called on any thread."""
        self._copy(self._by_block[:, block], self._as_layers(into))

    def write_block(self, block: int, data: memoryview) -> None:
        self._copy(self._as_layers(data), self._by_block[:, block])

    def _as_layers(self, buffer: memoryview) -> Any:
        layers = np.frombuffer(buffer, np.uint8).reshape(self.shape.layers, -1)
        if not self.on_gpu:
            return layers
        return torch.from_numpy(layers if layers.flags.writeable else layers.copy())

    def _copy(self, source: Any, target: Any) -> None:
        if not self._copies:
            target[...] = source
            return
        self.bind_thread()
        with torch.cuda.stream(self._copies):
            target.copy_(source)
        self._copies.synchronize()

    def fill_for_timing(self, blocks: int) -> None:
        """Unwritten pages would all map to one zero page, which is quicker to read than real KV."""
        self.tensor[:, :blocks] = 0x30 if self.shape.quantized else 0.01  # normal in int8 and FP8
        if self.scales is not None:
            self.scales[:, :blocks] = 0.01

    async def checksum(self, blocks: list[int], heads: range) -> int:
        """The CRC-32 of these heads of these blocks, layer by layer."""

        def compute() -> int:
            self.bind_thread()
            crc = 0
            by_head = self._own_bytes.view(self.shape.layers, self.blocks, self.shape.kv_heads, -1)
            for layer in by_head[:, :, heads.start : heads.stop]:
                if self._copies:
                    with torch.cuda.stream(self._copies):
                        data = layer[blocks].cpu().numpy()
                else:
                    data = layer.numpy()[blocks]  # torch would start a second thread pool here.
                crc = zlib.crc32(data.data, crc)
            return crc

        return await asyncio.to_thread(compute) if blocks else 0

    def when_written(self) -> Callable[[], bool]:
        """Returns a function that tells whether the writes launched so far have finished."""
        if not self.on_gpu:
            return lambda: True
        event = torch.cuda.Event()
        event.record()
        return event.query

    # The rest implements `kv_transfer.interface.Pool`.

    @property
    def address(self) -> int:
        return self.allocation.data_ptr()

    def bind_thread(self) -> None:
        if self.on_gpu:
            torch.cuda.set_device(self.allocation.device)

    def read(self, offset: int, size: int) -> bytes:
        place = self.allocation[offset : offset + size]
        if self._copies:
            with torch.cuda.stream(self._copies):
                place = place.cpu()
        return place.numpy().tobytes()

    def write(self, offset: int, data: memoryview) -> None:
        place, source = self.allocation[offset : offset + len(data)], np.frombuffer(data, np.uint8)
        if self._copies:
            with torch.cuda.stream(self._copies):
                place.copy_(torch.tensor(source))
        else:
            place.numpy()[:] = source
