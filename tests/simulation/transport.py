"""A transport as awkward as the real ones: it reads its source late, and bytes that have left
still land after the sender has closed."""

import asyncio
from collections import deque

from kv_transfer.interface import CONNECT_TIMEOUT_S, STALL_TIMEOUT_S, Region, TransferError
from tests.simulation.network import Wire


class Sender:
    def __init__(self, world, host):
        self._world, self._host = world, host

    async def connect(self, address):
        target = self._world.hosts[address]
        unreachable = target.frozen or target.cut_off or self._host.cut_off
        await asyncio.sleep(CONNECT_TIMEOUT_S if unreachable else self._world.delay())
        if unreachable or target.dead:
            raise TransferError("no connection")
        return Link(self._world, self._host, target)


class Direction:
    """The puts from one end of a connection. They land until the other end has `stopped`."""

    transport, lanes = "ucx", "simulated"

    def __init__(self, world, source, target, *, epoch, stopped):
        self.epoch, self.open, self._stopped = epoch, True, stopped
        self._world, self._source, self._target = world, source, target
        self._out, self._back = Wire(world, source, target), Wire(world, source, target)
        self._unread, self._unsettled = deque(), deque()

    def send(self, batch):
        if not self.open:
            return batch.delivered.set_exception(TransferError("closed"))
        self._unread.append(batch)
        self._unsettled.append(batch)
        loop = asyncio.get_running_loop()
        loop.call_later(5 * self._world.delay(), self._read_one)
        loop.call_later(STALL_TIMEOUT_S, lambda: batch.delivered.done() or self.close())

    def close(self, cause="closed"):
        self.open = False
        while self._unsettled:
            self._unsettled.popleft().delivered.set_exception(TransferError(cause))

    def _read_one(self):
        ranges, blocks = self._unread.popleft().ranges, self._source.machine.pool.blocks
        if self.open:
            read = {to + i: list(blocks[at + i]) for at, to, count in ranges for i in range(count)}
            self._out.send(self._land, read)

    def _land(self, contents):
        if self._stopped.is_set() or self._target.dead:
            return
        for block, content in contents.items():
            self._target.machine.check_landing(block, content)
            content[0] += self._world.damages()
            self._target.machine.pool.blocks[block] = content
        self._back.send(lambda: self.open and self._unsettled.popleft().delivered.set_result(None))


class Link(Direction):
    """The prefill server's end. `far_end` is the node's."""

    def __init__(self, world, source, target):
        self.fenced, self.stopped = False, asyncio.Event()  # on the node's side
        self._stopped_here, epoch = asyncio.Event(), world.chance.getrandbits(64)
        super().__init__(world, source, target, epoch=epoch, stopped=self.stopped)
        self.far_end = Direction(world, target, source, epoch=epoch, stopped=self._stopped_here)
        self.region = Region() if target.receiver.can_fence else None
        target.receiver.links[self.epoch] = self
        source.on_death[self.close] = target.on_death[self.hang_up] = None

    def close(self, cause="closed"):
        if self.open:
            self._out.send(lambda: (self.stopped.set(), self.far_end.close()))
            # As with a UCX worker, the node's puts go on landing for a while.
            asyncio.get_running_loop().call_later(self._world.delay(), self._stopped_here.set)
        super().close(cause)

    async def wait_closed(self):
        await self._stopped_here.wait()

    def hang_up(self):
        self.far_end.close()
        self._back.send(self.close, "the node closed the link")


class Receiver:
    """One that cannot fence, like shared memory, waits until the writer has closed."""

    port, region = 0, Region()

    def __init__(self, world, can_fence):
        self.links, self._world, self.can_fence = {}, world, can_fence

    def is_open(self, epoch):
        link = self.links.get(epoch)
        return bool(link) and not (link.fenced or link.stopped.is_set())

    def link(self, epoch):
        self._world.fault_during_return(self)
        return self.links[epoch].far_end if self.is_open(epoch) else None

    async def fence(self, epoch):
        link = self.links[epoch]
        link.fenced = True
        if self.can_fence:
            await asyncio.sleep(self._world.delay())
            link.stopped.set()
            link.hang_up()
        await link.stopped.wait()
