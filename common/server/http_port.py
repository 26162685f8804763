"""The HTTP listener. With a certificate it accepts TLS and plain HTTP, so probes need no TLS."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from common.server.http_connections import HttpConnections
from common.tasks import Tasks

log = logging.getLogger(__name__)

TLS_HANDSHAKE = b"\x16"
BACKLOG = 4096
ACCEPTS_PER_YIELD = 32
SHUTDOWN_TIMEOUT_S = 1.0


class HttpPort:
    def __init__(
        self,
        application: web.Application,
        *,
        tls: Callable[[], ssl.SSLContext] | None,
        max_connections: int,
    ) -> None:
        log.addFilter(_is_server_error)
        application.middlewares.append(self._track)
        self._runner = web.AppRunner(
            application,
            logger=log,
            access_log=None,
            handler_cancellation=True,  # A closed connection cancels its request.
            shutdown_timeout=SHUTDOWN_TIMEOUT_S,
        )
        self._tls, self._connections = tls, HttpConnections(max_connections)
        self._tasks = Tasks()

    async def start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        listener.setblocking(False)
        listener.listen(BACKLOG)
        self._tasks.spawn(self._accept(listener))
        self._tasks.spawn(self._connections.close_idle())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._runner.cleanup()

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                for _ in range(ACCEPTS_PER_YIELD):
                    try:
                        connection, _address = await asyncio.get_running_loop().sock_accept(
                            listener
                        )
                    except OSError:  # a transient error, such as too many open files
                        await asyncio.sleep(0.1)
                    else:
                        await self._connections.add(connection)
                        self._tasks.spawn(self._serve_connection(connection))
                await asyncio.sleep(0)

    async def _serve_connection(self, connection: socket.socket) -> None:
        assert self._runner.server
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_served:
            unless_served.callback(connection.close)
            context = self._tls() if self._tls and await _starts_tls(connection) else None
            unless_served.pop_all()
            await asyncio.get_running_loop().connect_accepted_socket(
                self._runner.server, connection, ssl=context
            )

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            with self._connections.serving(request):
                response = await handler(request)
        except web.HTTPException as refusal:
            _discard_compressed_body(request, refusal)
            raise
        _discard_compressed_body(request, response)
        return response


async def _starts_tls(connection: socket.socket) -> bool:
    """Waits for the first byte, and peeks at it."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE


def _discard_compressed_body(request: web.Request, response: web.StreamResponse) -> None:
    """aiohttp would inflate all of an unread body, only to reuse the connection after it."""
    if "Content-Encoding" in request.headers and not request.content.is_eof():
        response.force_close()
        request.protocol.close()  # What still arrives is dropped unparsed.


def _is_server_error(record: logging.LogRecord) -> bool:
    """A log filter that drops the traceback which aiohttp logs for each malformed request."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, (HttpProcessingError, web.RequestPayloadError))
