"""What the two transports have in common."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from common.addresses import Address

CONNECT_TIMEOUT_S = 4.0
STALL_TIMEOUT_S = 10.0  # with bytes outstanding and none confirmed
WRITTEN_POLL_S = 0.001  # while a GPU is still writing the bytes to send

Range = tuple[int, int, int]  # source offset, target offset and size, in bytes


class TransferError(Exception):
    """A data connection could not be made, or has failed."""


class Pool(Protocol):
    """One contiguous allocation, in host or CUDA memory."""

    size_bytes: int
    on_gpu: bool

    @property
    def address(self) -> int: ...

    def bind_thread(self) -> None:
        """Called first by each thread that will touch the memory."""

    def read(self, offset: int, size: int) -> bytes: ...

    def write(self, offset: int, data: memoryview) -> None: ...


@dataclass(frozen=True)
class Region:
    """What a writer needs to reach a remote pool."""

    address: int = 0
    key: bytes = b""


@dataclass(frozen=True)
class PutBatch:
    region: Region
    ranges: list[Range]
    written: Callable[[], bool]  # whether the source bytes may be read yet
    delivered: "Future[None]"


class Link(Protocol):
    """One connection to a receiver. Once closed it stays closed: a new one has a new epoch."""

    transport: str
    epoch: int
    lanes: str

    @property
    def open(self) -> bool: ...

    def send(self, batch: PutBatch) -> None:
        """From any thread, without blocking. Parcels settle in order.

        A parcel settles when its bytes are in the remote pool, or with a `TransferError` once the
        link has stopped reading them.
        """

    def close(self, cause: str) -> None: ...


class Sender(Protocol):
    async def connect(self, address: Address) -> Link: ...


class Receiver(Protocol):
    port: int
    region: Region

    def is_open(self, epoch: int) -> bool: ...

    async def fence(self, epoch: int) -> None:
        """Returns when no byte of that epoch can land any more."""
