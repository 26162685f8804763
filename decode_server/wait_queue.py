"""The order in which requests from all prefill servers get a full node's KV blocks."""

import bisect
import operator
from collections.abc import Callable
from dataclasses import dataclass

MAX_WAITERS = 256
# A prefill server of an older release cannot wait here. It polls with its oldest request instead.
# Blocks that are kept for a poller idle until it polls, so it must be refused this long first.
POLLER_COUNTS_AFTER_S = 0.5
POLLER_COUNTS_FOR_S = 1.0  # after each refusal, since nothing says when it has given up
FORGET_POLLER_AFTER_S = 10.0


@dataclass(frozen=True)
class AskAgain:
    """The waiter is at the head of the queue, and there may be room for it now."""


@dataclass(frozen=True)
class Dismissed:
    """The queue is full of older waiters."""


@dataclass(eq=False, kw_only=True)
class Waiter:
    arrived_at: float  # adjusted for priority
    sender: int  # identifies the prefill server: the epoch of its first data connection
    request_id: str
    notify: Callable[[AskAgain | Dismissed], None]


@dataclass(frozen=True, kw_only=True)
class Poller:
    request_id: str
    arrived_at: float
    first_refused_at: float
    last_refused_at: float


class WaitQueue:
    """No request gets blocks while an older one waits, so small ones cannot starve a large one."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._waiters: list[Waiter] = []  # oldest first
        self._pollers: dict[int, Poller] = {}  # by sender

    def __len__(self) -> int:
        return len(self._waiters)

    def has_older(self, waiter: Waiter) -> bool:
        """Whether a request that is older than this one is waiting or polling."""
        if self._waiters and self._waiters[0].arrived_at < waiter.arrived_at:
            return True
        now = self._clock()
        return any(
            sender != waiter.sender
            and poller.arrived_at < waiter.arrived_at
            and poller.last_refused_at - poller.first_refused_at >= POLLER_COUNTS_AFTER_S
            and now - poller.last_refused_at < POLLER_COUNTS_FOR_S
            for sender, poller in self._pollers.items()
        )

    def join(self, waiter: Waiter) -> bool:
        """False if the queue is full of older waiters."""
        bisect.insort(self._waiters, waiter, key=operator.attrgetter("arrived_at"))
        if len(self._waiters) > MAX_WAITERS:
            if (youngest := self._waiters.pop()) is waiter:
                return False
            youngest.notify(Dismissed())
        if self._waiters[0] is waiter:
            self.note_room()  # Room may have come since the engine refused it.
        return True

    def leave(self, waiter: Waiter) -> None:
        if waiter in self._waiters:
            was_head = self._waiters[0] is waiter
            self._waiters.remove(waiter)
            if was_head:
                self.note_room()

    def note_refused_poll(self, waiter: Waiter) -> None:
        now, last = self._clock(), self._pollers.pop(waiter.sender, None)
        again = last if last and last.request_id == waiter.request_id else None
        if len(self._pollers) < MAX_WAITERS:
            self._pollers[waiter.sender] = Poller(
                request_id=waiter.request_id,
                arrived_at=waiter.arrived_at,
                first_refused_at=again.first_refused_at if again else now,
                last_refused_at=now,
            )

    def note_granted(self, waiter: Waiter) -> None:
        self.leave(waiter)
        if self._pollers.pop(waiter.sender, None):
            self.note_room()

    def note_room(self) -> None:
        if self._waiters:
            self._waiters[0].notify(AskAgain())

    def tick(self) -> None:
        """Nothing announces the room that a fence, a finished choice or a gone poller frees."""
        oldest = self._clock() - FORGET_POLLER_AFTER_S
        self._pollers = {
            key: it for key, it in self._pollers.items() if it.last_refused_at > oldest
        }
        self.note_room()
