"""The interface that the UCX and gRPC transports implement."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from common.addresses import Address

CONNECT_TIMEOUT_S = 4.0
STALL_TIMEOUT_S = 10.0  # a link fails after this long with puts in flight and none confirmed
UNMAP_TIMEOUT_S = 10.0  # for the peers to close the links that this end cannot fence
WRITTEN_POLL_S = 0.001  # the poll interval while a GPU is still writing the bytes to send

Range = tuple[int, int, int]  # source offset, target offset and size, in bytes
RangeArray = NDArray[np.int64]  # C-contiguous, with one `Range` in each row


class TransferError(Exception):
    """A data connection could not be made, or has failed."""


class TransportUnavailable(TransferError):
    """This server cannot use the transport, whatever the peer. Another transport may work."""


class Pool(Protocol):
    """One contiguous allocation, in host or CUDA memory."""

    size_bytes: int
    on_gpu: bool

    @property
    def address(self) -> int: ...

    def bind_thread(self) -> None:
        """Each thread must call this before it touches the memory."""

    def read(self, offset: int, size: int) -> bytes: ...

    def write(self, offset: int, data: memoryview) -> None: ...


@dataclass(frozen=True)
class Region:
    """A remote pool's base address and UCX remote key, which a sender needs for its puts."""

    address: int = 0
    key: bytes = b""
    emulated: bool = False  # its server has an RDMA card, but the card cannot reach the pool


@dataclass(frozen=True)
class PutBatch:
    region: Region
    ranges: RangeArray
    size_bytes: int  # of all the ranges
    written: Callable[[], bool]  # whether the source bytes may be read yet
    delivered: "Future[None]"


class Link(Protocol):
    """One end of a connection. A closed link never reopens; a new link has a new epoch."""

    transport: str
    epoch: int
    lanes: str
    region: Region | None  # this end's pool, if the other end's puts to it could be fenced

    @property
    def open(self) -> bool: ...

    def send(self, batch: PutBatch) -> None:
        """Queues a batch, from any thread and without blocking. Batches complete in order.

        `batch.delivered` resolves when the bytes are in the remote pool. It fails with a
        `TransferError` only after the link has stopped reading the source bytes.
        """

    def close(self, cause: str) -> None: ...

    async def wait_closed(self) -> None:
        """Returns once the other end's puts can no longer land here."""


class Sender(Protocol):
    async def connect(self, address: Address) -> Link: ...


class Receiver(Protocol):
    port: int
    region: Region

    def is_open(self, epoch: int) -> bool: ...

    def link(self, epoch: int) -> Link | None:
        """This end of an open connection, over which KV can go back."""

    async def fence(self, epoch: int) -> None:
        """Returns once the link with that epoch can no longer write to the pool."""


@runtime_checkable
class MapsPool(Protocol):
    """A sender or a receiver that registers the pool, which may pin its memory."""

    async def unmap_pool(self) -> None:
        """Closes every link, and opens none until `map_pool`. Raises `TransferError`."""

    def map_pool(self) -> None:
        """The pool may have moved, so a receiver's `region` changes. Raises `TransferError`."""
