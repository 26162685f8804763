"""An event loop on a fake clock, in which several processes run and can be frozen or killed."""

import asyncio
import contextvars
from types import SimpleNamespace

CURRENT = contextvars.ContextVar("process", default=None)


class Process:
    """Owns every task and timer that descends from `run`. A dead one is frozen for good."""

    def __init__(self):
        self.frozen = self.dead = self.cut_off = False
        self.on_death = {}  # callbacks, as an ordered set
        self.held = []
        self._context = contextvars.Context()
        self._context.run(CURRENT.set, self)

    def run(self, function, *arguments):
        return self._context.copy().run(function, *arguments)

    def spawn(self, work):
        return self.run(asyncio.create_task, work)

    def kill(self):
        self.frozen = self.dead = True
        for callback in list(self.on_death):
            callback()
        self.on_death.clear()

    def thaw(self):
        self.frozen = self.dead
        held, self.held = self.held, []
        for call in held:
            asyncio.get_running_loop().call_soon(_gate, *call, context=call[-1])


class FakeClockLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 1.0
        self._selector = SimpleNamespace(select=self._sleep)

    def time(self):
        return self._now

    def call_at(self, when, callback, *arguments, context=None):
        context, handle = contextvars.copy_context() if context is None else context, []
        handle.append(
            super().call_at(when, _gate, handle, callback, arguments, context, context=context)
        )
        return handle[0]

    def _call_soon(self, callback, arguments, context):
        context, handle = contextvars.copy_context() if context is None else context, []
        handle.append(super()._call_soon(_gate, (handle, callback, arguments, context), context))
        return handle[0]

    def run_in_executor(self, executor, function, *arguments):
        async def run():
            return function(*arguments)

        return self.create_task(run())

    def _sleep(self, seconds):
        self._now += seconds

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def _gate(handle, callback, arguments, context):
    process = CURRENT.get()
    if process and process.frozen:
        process.held.append((handle, callback, arguments, context))
    elif not handle[0].cancelled():
        callback(*arguments)
