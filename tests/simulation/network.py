"""What the servers use of grpc.aio, over connections that delay, stall and break."""

import asyncio
import contextvars
from collections import deque

import grpc

from tests.simulation.clock import CURRENT

END = object()


class Wire:
    """One direction of a connection. Like TCP, it keeps order and outlasts a partition."""

    def __init__(self, world, *ends):
        self._world, self._ends, self._queue = world, ends, deque()

    def send(self, callback, *arguments):
        self._queue.append((callback, arguments))
        if len(self._queue) == 1:
            self._deliver_after(self._world.delay())

    def _deliver_after(self, seconds):
        asyncio.get_running_loop().call_later(seconds, self._deliver, context=contextvars.Context())

    def _deliver(self):
        if any(end.cut_off for end in self._ends):
            return self._deliver_after(0.2)
        callback, arguments = self._queue[0]
        callback(*arguments)
        self._queue.popleft()
        if self._queue:
            self._deliver_after(self._world.delay())


def rpc_error(code, details="", trailers=()):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details)


class Call:
    """The client's end. `ServerEnd` is the handler's context."""

    def __init__(self, channel, method, requests=None, request=None):
        self._request = request  # of a unary call
        self._world, self._open = channel.world, channel.calls
        self._client, self._host = CURRENT.get(), self._world.hosts[channel.address]
        self._up, self.down = (Wire(self._world, self._client, self._host) for _ in range(2))
        self.replies, self._requests = asyncio.Queue(), asyncio.Queue()
        self._ending = self._handler = None
        self._open[self] = self._client.on_death[self._hang_up] = None
        self._up.send(self._accept, method)
        self._sender = requests and asyncio.create_task(self._send_all(requests))

    async def write(self, message):
        if self._ending:
            raise asyncio.InvalidStateError
        self._up.send(self._requests.put_nowait, message)

    async def read(self):
        if self.replies.empty() and self._ending:
            self.replies.put_nowait(END)
        if (message := await self.replies.get()) is not END:
            return message
        if self._ending is True:
            return grpc.aio.EOF
        raise self._ending

    def cancel(self):
        if not self._ending:
            self.replies._queue.clear()
            self._end(asyncio.CancelledError())
            self._hang_up()

    def finish(self, ending):
        self.down.send(self._end, ending)

    def time_out_keepalive(self):
        """The server closes the connection of a client that has stopped answering its pings."""
        self._reset()
        if self._handler:
            self._handler.cancel()

    async def _send_all(self, requests):
        async for message in requests:
            await self.write(message)
        await self.write(END)

    def _end(self, ending):
        if not self._ending:
            self._ending = ending
            self.replies.put_nowait(END)
            del self._open[self]
            self._client.on_death.pop(self._hang_up, None)
            self._host.on_death.pop(self._reset, None)
            if self._sender:
                self._sender.cancel()

    def _hang_up(self):
        if self._world.chance.random() < 0.5:  # A handler may see it as a normal end first.
            self._up.send(self._requests.put_nowait, END)
        self._up.send(lambda: self._handler and self._handler.cancel())

    def _reset(self):
        self.finish(rpc_error(grpc.StatusCode.UNAVAILABLE, "connection reset"))

    def _accept(self, method):
        if self._host.dead:
            return self._reset()
        self._host.on_death[self._reset] = None
        self._handler = self._host.spawn(self._serve(getattr(self._host.server, method)))

    async def _serve(self, handler):
        async def requests():
            while (message := await self._requests.get()) is not END:
                yield message

        try:
            if reply := await handler(self._request or requests(), context := ServerEnd(self)):
                await context.write(reply)
            self.finish(True)
        except grpc.aio.AbortError:
            pass


class ServerEnd:
    def __init__(self, call):
        self._call = call

    async def write(self, message):
        self._call.down.send(self._call.replies.put_nowait, message)
        await asyncio.sleep(0)

    async def abort(self, *status):
        self._call.finish(rpc_error(*status))
        raise grpc.aio.AbortError


class Channel:
    def __init__(self, world, address):
        self.world, self.address, self.calls = world, address, {}

    def stream_stream(self, path, **_):
        return lambda requests=None: Call(self, path.rpartition("/")[2], requests)

    stream_unary = stream_stream

    def unary_unary(self, path, **_):
        async def call(request, timeout):  # noqa: ASYNC109
            stream = Call(self, path.rpartition("/")[2], request=request)
            try:
                async with asyncio.timeout(timeout):
                    return await stream.read()
            except TimeoutError:
                stream.cancel()
                raise rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED) from None

        return call

    async def close(self):
        for call in list(self.calls):
            call.cancel()
