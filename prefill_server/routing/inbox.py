"""A queue with one reader. Every token passes it, and it costs a third of `asyncio.Queue`."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Inbox(Generic[T]):
    __slots__ = ("_loop", "_waiter", "items")

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, item: T) -> None:
        self.items.append(item)
        if waiter := self._waiter:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)

    def filled(self) -> asyncio.Future[None]:
        """Await it only while `items` is empty."""
        self._waiter = asyncio.Future(loop=self._loop)
        return self._waiter
