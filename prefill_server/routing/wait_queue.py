"""The queue in which this server's requests wait for free KV blocks on a decode node."""

import asyncio
import bisect
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from load_balancer.node import Node
from prefill_server.request import Request
from prefill_server.routing.eligibility import capabilities


@dataclass(order=True, kw_only=True)
class Waiter:
    arrived_at: float  # adjusted for priority
    number: int  # breaks ties
    request: Request = field(compare=False)
    is_eligible: Callable[[Node], bool] = field(compare=False)
    woken: asyncio.Event = field(compare=False, default_factory=asyncio.Event)


class WaitQueue:
    """A node's head is the oldest waiter that the node could run. No younger request may ask it.

    So small requests cannot starve a large one, and a preempted request goes before newer ones,
    but nobody waits behind a request that needs another node.
    """

    def __init__(self) -> None:
        self._waiters: list[Waiter] = []  # oldest first
        self._numbers = itertools.count()
        # Finding a head can take a scan of the queue, so it is kept until the node changes.
        self._heads: dict[Node, Waiter | None] = {}
        self._capabilities: dict[Node, Hashable] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    def awaited(self, nodes: Iterable[Node]) -> set[Node]:
        """The nodes that any request waits for."""
        return {node for node in nodes if self._head(node)} if self._waiters else set()

    def awaited_by_older(self, nodes: Iterable[Node], request: Request) -> set[Node]:
        """The nodes that this request may not ask."""
        return {
            node
            for node in (nodes if self._waiters else ())
            if (head := self._head(node))
            and head.request is not request
            and head.arrived_at <= request.effective_arrival
        }

    def note_room(self) -> None:
        for waiter in self._leaders():
            waiter.woken.set()

    @contextlib.contextmanager
    def join(self, request: Request, is_eligible: Callable[[Node], bool]) -> Iterator[Waiter]:
        waiter = Waiter(
            arrived_at=request.effective_arrival,
            number=next(self._numbers),
            request=request,
            is_eligible=is_eligible,
        )
        bisect.insort(self._waiters, waiter)
        for node, head in self._heads.items():
            if (not head or waiter < head) and is_eligible(node):
                self._set_head(node, waiter)
        try:
            yield waiter
        finally:
            self._leave(waiter)

    async def wait(self, waiter: Waiter, *, poll_s: float) -> None:
        """Returns when the waiter should try again. Only those in the lead poll."""
        leads = any(waiter is leader for leader in self._leaders())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(poll_s if leads else None):
                await waiter.woken.wait()
        waiter.woken.clear()

    def _leaders(self) -> list[Waiter]:
        """The heads, and the oldest waiter, which has to fail if no node can run it any more."""
        return [*self._waiters[:1], *filter(None, self._heads.values())]

    def _head(self, node: Node) -> Waiter | None:
        if self._capabilities.get(node) != (current := capabilities(node)):
            self._capabilities[node] = current
            self._find_head(node)
        return self._heads[node]

    def _find_head(self, node: Node) -> None:
        self._set_head(node, next((it for it in self._waiters if it.is_eligible(node)), None))

    def _set_head(self, node: Node, head: Waiter | None) -> None:
        """Wakes the former head too, so that it gives up its ticket for the node."""
        former, self._heads[node] = self._heads.get(node), head
        for waiter in filter(None, (former, head)):
            waiter.woken.set()

    def _leave(self, waiter: Waiter) -> None:
        del self._waiters[index := bisect.bisect_left(self._waiters, waiter)]
        if not self._waiters:
            self._heads.clear()
            self._capabilities.clear()
        elif index == 0:
            self._waiters[0].woken.set()
        for node, head in self._heads.items():
            if head is waiter:
                self._find_head(node)
