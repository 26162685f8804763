"""The table of leases: who owns blocks that another server writes, and when they may be reused."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from common.observability.crash_report import MAX_REQUESTS
from common.tasks import Tasks
from decode_server.receivers import Receivers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Revoked:
    cause: str


@dataclass(frozen=True)
class Tick:
    """Comes once a heartbeat interval."""


@dataclass(eq=False)
class Lease:
    job_id: int
    receivers: Receivers
    epochs: tuple[int, ...]
    notify: Callable[[Revoked | Tick], None]
    renewed_at: float
    facts: dict[str, str]  # for a crash report
    blocks: list[int] = field(default_factory=list)  # that the writer fills
    writable: bool = False  # the writer knows the blocks, and has not said that it has stopped
    generating: bool = False  # then `max_tokens` ends it, so it does not expire


class LeaseTable:
    def __init__(self, release_blocks: Callable[[int], None], timeout_s: float) -> None:
        self.leases: dict[int, Lease] = {}  # by job
        self._filling: dict[int, Lease] = {}  # by block
        self._ended: deque[dict[str, str]] = deque(maxlen=MAX_REQUESTS)
        self._release_blocks, self._timeout_s = release_blocks, timeout_s
        self._fencing = Tasks()

    def grant(self, lease: Lease, blocks: list[int]) -> None:
        lease.blocks, lease.writable = blocks, bool(blocks)
        self._filling |= dict.fromkeys(blocks, lease)

    def may_write(self, epoch: int, blocks: list[int]) -> bool:
        owners = map(self._filling.get, blocks)
        return all(lease and lease.writable and epoch in lease.epochs for lease in owners)

    def tick(self, now: float) -> None:
        for lease in self.leases.values():
            expired = not lease.generating and now - lease.renewed_at > self._timeout_s
            cause = f"the lease expired after {self._timeout_s:g} s of silence"
            lease.notify(Revoked(cause) if expired else Tick())

    def recent(self) -> list[dict[str, str]]:
        """From any thread."""
        held = list(self.leases.values())[-MAX_REQUESTS:]
        return [*self._ended, *(lease.facts for lease in held)]

    def end(self, lease: Lease) -> None:
        """The one way out for a lease's blocks."""
        del self.leases[lease.job_id]
        for block in lease.blocks:
            if self._filling.get(block) is lease:  # A job that has ended has let its blocks go.
                del self._filling[block]
        self._ended.append(lease.facts)
        if not lease.writable:
            self._release_blocks(lease.job_id)
            return
        for other in self.leases.values():
            if other.writable and (other.receivers, other.epochs) == (
                lease.receivers,
                lease.epochs,
            ):
                other.notify(Revoked("its data connection was fenced"))
        self._fencing.spawn(self._release_when_fenced(lease))

    async def _release_when_fenced(self, lease: Lease) -> None:
        log.info("fencing data connection %016x: its writer left a lease open", lease.epochs[0])
        await lease.receivers.fence(lease.epochs)
        self._release_blocks(lease.job_id)
