"""Leases: the blocks that a prefill server may write to, and when they are safe to reuse."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from common.observability.crash_report import MAX_REPORTED_REQUESTS
from common.protocol import HEARTBEAT_INTERVAL_S
from common.tasks import Tasks
from decode_server.receivers import Receivers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Revoked:
    cause: str


@dataclass(frozen=True)
class Tick:
    """Sent to every lease once in each heartbeat interval."""


@dataclass(eq=False, kw_only=True)
class Lease:
    job_id: int
    receivers: Receivers
    epochs: tuple[int, ...]  # of the writer's data connections
    notify: Callable[[Revoked | Tick], None]
    facts: dict[str, str]  # for a crash report
    blocks: list[int] = field(default_factory=list)  # that the writer fills
    silent_beats: int = 0  # ticks since the writer's last message
    writable: bool = False  # The writer has the blocks' numbers, and puts may still come.
    generating: bool = False  # Then the lease cannot expire, since `max_tokens` bounds it.


class LeaseTable:
    def __init__(self, release_blocks: Callable[[int], None], timeout_s: float) -> None:
        self.leases: dict[int, Lease] = {}  # by job
        self._filling: dict[int, Lease] = {}  # by block
        self._ended: deque[dict[str, str]] = deque(maxlen=MAX_REPORTED_REQUESTS)
        self._release_blocks, self._timeout_s = release_blocks, timeout_s
        self._fencing = Tasks()

    def add(self, lease: Lease) -> None:
        self.leases[lease.job_id] = lease

    def grant(self, lease: Lease, blocks: list[int]) -> None:
        lease.blocks, lease.writable = blocks, bool(blocks)
        self._filling |= dict.fromkeys(blocks, lease)

    def may_write(self, epoch: int, blocks: list[int]) -> bool:
        owners = map(self._filling.get, blocks)
        return all(lease and lease.writable and epoch in lease.epochs for lease in owners)

    def tick(self) -> None:
        """Silence is counted in ticks, so that a pause of this process expires no lease."""
        for lease in self.leases.values():
            lease.silent_beats += 1
            silent_s = lease.silent_beats * HEARTBEAT_INTERVAL_S
            expired = not lease.generating and silent_s > self._timeout_s
            cause = f"the lease expired after {self._timeout_s:g} s of silence"
            lease.notify(Revoked(cause) if expired else Tick())

    def recent(self) -> list[dict[str, str]]:
        """The latest leases, for a crash report. May be called on any thread."""
        held = list(self.leases.values())[-MAX_REPORTED_REQUESTS:]
        return [*self._ended, *(lease.facts for lease in held)]

    def end(self, lease: Lease) -> None:
        """Frees a lease's blocks. If puts may still come, it first fences their connections."""
        del self.leases[lease.job_id]
        for block in lease.blocks:
            if self._filling.get(block) is lease:  # A finished job's blocks may be re-leased.
                del self._filling[block]
        self._ended.append(lease.facts)
        if not lease.writable:
            self._release_blocks(lease.job_id)
            return
        for other in self.leases.values():
            if (
                other.writable
                and other.receivers is lease.receivers
                and other.epochs == lease.epochs
            ):
                other.notify(Revoked("its data connection was fenced"))
        self._fencing.spawn(self._release_when_fenced(lease))

    async def _release_when_fenced(self, lease: Lease) -> None:
        log.info("fencing data connection %016x: its writer left a lease open", lease.epochs[0])
        await lease.receivers.fence(lease.epochs)
        self._release_blocks(lease.job_id)
