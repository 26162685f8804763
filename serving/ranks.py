"""A server's way to the KV pools of its TP ranks: their data connections, puts and cache tiers.

`TPLeader` implements it beside the engine, and `RemoteRanks` from another process.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from common.addresses import Address
from engine.distributed.sharding import HeadRoute
from engine.kv_cache.layout import BlockRuns
from engine.kv_cache.returns import ReturnLink
from kv_transfer.interface import Region


@dataclass(frozen=True, kw_only=True)
class ReceiverEndpoint:
    """Where one rank of a decode node receives KV over one transport."""

    host: str  # empty for the host at which the node was reached
    port: int  # 0 for the node's own gRPC port
    region: Region


@dataclass(frozen=True, kw_only=True)
class RanksInfo:
    count: int
    sends_by: Sequence[str]  # transports
    endpoints: Mapping[
        str, Sequence[ReceiverEndpoint]
    ]  # by each transport that every rank receives by
    tiers: Sequence[str]  # their names, nearest first


async def _never(epoch: int, blocks: list[int]) -> bool:
    return False


@dataclass(frozen=True, kw_only=True)
class RankCallbacks:
    """What the ranks ask of their server, and tell it."""

    # Whether a data connection's epoch may write some blocks. Only a decode node has leases.
    may_write: Callable[[int, list[int]], Awaitable[bool]] = _never
    on_loss: Callable[[str], None] = lambda cause: None
    on_tier_error: Callable[[str], None] = lambda tier: None
    on_evicted: Callable[[str, Sequence[str]], None] = lambda tier, keys: None


class Links(Protocol):
    """Every rank's data connections to one decode node, as `LinkSet` describes them."""

    @property
    def id(self) -> int: ...
    @property
    def transport(self) -> str: ...
    @property
    def head_routes(self) -> Sequence[HeadRoute]: ...
    @property
    def epochs(self) -> Sequence[int]: ...
    @property
    def lanes(self) -> Sequence[str]: ...
    @property
    def returns(self) -> Mapping[HeadRoute, ReturnLink]: ...
    @property
    def open(self) -> bool: ...

    def close(self, cause: str) -> None: ...


class Push(Protocol):
    """One placement's puts, as `KVPush` describes them. Its figures are whole after `finish`."""

    id: int
    runs: BlockRuns
    draft_offset: int | None

    @property
    def link_set(self) -> Links: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def in_flight_s(self) -> float: ...

    async def finish(self) -> None: ...


class Ranks(Protocol):
    info: RanksInfo

    async def connect(self, transport: str, targets: list[Address]) -> Links:
        """Opens every rank's links to a decode node. `targets` are its ranks' data ports."""

    async def fence_links(self, link_set: Any, cause: str) -> None:
        """Closes them, and returns when the node's puts can no longer land on any rank."""

    def open_push(
        self,
        push_id: int,
        link_set: Any,
        *,
        regions: Sequence[Region],
        pool_blocks: int,
        draft_offset: int | None,
    ) -> Push:
        """A `Run` command that is sent after this can name the push."""

    def close_push(self, push: Any) -> None:
        """Stops it. Puts that are in flight go on until its `finish`."""

    async def is_receiving(self, transport: str, epoch: int) -> bool:
        """Checks only the link to rank 0. If another has closed, its puts will fail."""

    async def fence(self, transport: str, epochs: Sequence[int]) -> None:
        """Returns when no byte of those epochs can land on any rank."""

    async def return_blocks(
        self,
        *,
        transport: str,
        prefill_ranks: int,
        links: list[ReturnLink],
        runs: BlockRuns,
        pool_blocks: int,
    ) -> int:
        """On a decode node: every rank puts its heads. Ends only once no put is in flight."""

    async def checksum(self, blocks: list[int], parts: list[tuple[int, range]]) -> int:
        """Sums the blocks' checksums over `parts`, each a rank and some of its heads."""

    async def unmap_pool(self) -> None:
        """Closes every rank's UCX connections, so that its pool's memory can be freed.

        Raises `TransferError`, after which `map_pool` undoes it.
        """

    async def map_pool(self) -> RanksInfo:
        """Registers the pools again. Returns `info`, which has their new regions."""

    async def call_tiers(self, method: str, **arguments: Any) -> list[Any]:
        """Calls `RankTiers`. Returns each rank's result, or none at all if a rank has failed."""

    async def dismiss(self) -> None:
        """Tells the other processes that this one's exit is no failure."""
