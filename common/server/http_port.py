"""The HTTP listener. With a certificate it accepts TLS and plain HTTP, so probes need no TLS."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from common.tasks import Tasks

log = logging.getLogger(__name__)

TLS_HANDSHAKE = b"\x16"
FIRST_BYTE_TIMEOUT_S = 60
BACKLOG = 4096
SHUTDOWN_TIMEOUT_S = 1.0


class HttpPort:
    def __init__(
        self, application: web.Application, tls: Callable[[], ssl.SSLContext] | None
    ) -> None:
        log.addFilter(_is_server_error)
        self._runner = web.AppRunner(
            application,
            logger=log,
            access_log=None,
            handler_cancellation=True,  # A closed connection cancels its request.
            shutdown_timeout=SHUTDOWN_TIMEOUT_S,
        )
        self._tls = tls
        self._tasks = Tasks()

    async def start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        if self._tls:
            listener.setblocking(False)
            listener.listen(BACKLOG)
            self._tasks.spawn(self._accept(listener))
        else:
            await web.SockSite(self._runner, listener, backlog=BACKLOG).start()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._runner.cleanup()

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # a transient error, such as too many open files
                await asyncio.sleep(0.1)
            else:
                self._tasks.spawn(self._serve_connection(connection))

    async def _serve_connection(self, connection: socket.socket) -> None:
        """Peeks at the first byte to tell TLS from plain HTTP, then hands over to aiohttp."""
        assert self._tls and self._runner.server
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_served:
            unless_served.callback(connection.close)
            loop.add_reader(connection, readable.set)
            try:
                await asyncio.wait_for(readable.wait(), FIRST_BYTE_TIMEOUT_S)
            finally:
                loop.remove_reader(connection)
            secure = connection.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE
            unless_served.pop_all()
            await loop.connect_accepted_socket(
                self._runner.server, connection, ssl=self._tls() if secure else None
            )


def _is_server_error(record: logging.LogRecord) -> bool:
    """A log filter that drops the traceback which aiohttp logs for each malformed request."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, (HttpProcessingError, web.RequestPayloadError))
