"""Limits the HTTP port's connections, and closes those that are idle or send half a request."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from aiohttp import web

FIRST_REQUEST_TIMEOUT_S = 20  # for the TLS handshake and the first request's headers
KEEP_ALIVE_TIMEOUT_S = 75  # longer than the 60 s after which common proxies drop their side
MIN_IDLE_TO_EVICT_S = 0.25  # so that a new connection has time to send its request
SWEEP_INTERVAL_S = 1.0


@dataclass
class _Connection:
    socket: socket.socket
    timeout_s: float
    since: float = field(default_factory=time.monotonic)
    request: web.Request | None = None

    @property
    def is_served(self) -> bool:
        """Whether a whole request has arrived, and is being answered."""
        return self.request is not None and self.request.content.is_eof()

    def close(self) -> None:
        """Whichever of asyncio, TLS and aiohttp holds the socket sees EOF, and cleans up."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class HttpConnections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_descriptor: dict[int, _Connection] = {}

    async def add(self, accepted: socket.socket) -> None:
        """At the limit, closes the longest idle connections. If none is idle, waits."""
        self._by_descriptor[accepted.fileno()] = _Connection(accepted, FIRST_REQUEST_TIMEOUT_S)
        while len(self._by_descriptor) > self._limit and len(self._open()) > self._limit:
            latest = time.monotonic() - MIN_IDLE_TO_EVICT_S
            idle = [
                it
                for it in self._by_descriptor.values()
                if it.since < latest and not it.is_served and it.socket is not accepted
            ]
            for connection in sorted(idle, key=lambda it: it.since)[: 1 + self._limit // 16]:
                connection.close()
            await asyncio.sleep(0.001 if idle else MIN_IDLE_TO_EVICT_S / 4)
        self._by_descriptor[accepted.fileno()].since = time.monotonic()

    @contextlib.contextmanager
    def serving(self, request: web.Request) -> Iterator[None]:
        """Suspends the connection's timeout. Reading the body has a timeout of its own."""
        peer = request.transport and request.transport.get_extra_info("socket")
        if not (connection := self._by_descriptor.get(peer.fileno() if peer else -1)):
            raise asyncio.CancelledError  # The client has gone.
        connection.request, connection.since = request, time.monotonic()
        try:
            yield
        finally:
            connection.request, connection.since = None, time.monotonic()
            connection.timeout_s = KEEP_ALIVE_TIMEOUT_S

    async def close_idle(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_S)
            now = time.monotonic()
            for connection in self._open():
                if connection.request is None and now - connection.since > connection.timeout_s:
                    connection.close()

    def _open(self) -> list[_Connection]:
        """Forgets the connections that have closed, and returns the rest."""
        self._by_descriptor = {
            descriptor: connection
            for descriptor, connection in self._by_descriptor.items()
            if connection.socket.fileno() >= 0
        }
        return list(self._by_descriptor.values())
