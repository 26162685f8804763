"""The table of a process's requests: it times them out, aborts them and records how they end."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from common.errors import RequestFailure
from common.observability.crash_report import MAX_REPORTED_REQUESTS
from common.observability.telemetry import Telemetry
from common.observability.tracing import Span
from common.rpc import CALLER_GONE
from kvrelay.v1 import errors_pb2 as errors
from prefill_server.request import Request
from prefill_server.request_ids import MAX_ID_CHARACTERS, RequestIds
from prefill_server.timeline import Timeline

WAITING_STAGES = ("tokenize", "encode", "queue", "fetch", "allocate", "held")
LOADING_STAGES = ("transfer", "load")
RETRY_HINT_RANGE_S = (0.1, 10.0)


@dataclass
class Entry:
    id: str
    timeline: Timeline
    scope: asyncio.Timeout
    span: Span
    request: Request | None = None  # once it has been checked and tokenized
    failure: RequestFailure | None = None

    def facts(self) -> dict[str, str]:
        """For errors and crash reports. It has none of the request's text."""
        facts = {"request_id": self.id[:MAX_ID_CHARACTERS], "stage": self.timeline.current}
        facts["stage_ms"] = f"{1e3 * self.timeline.in_stage_s:.0f}"
        facts["elapsed_ms"] = f"{1e3 * self.timeline.elapsed_s:.0f}"
        if request := self.request:
            facts["prompt_tokens"] = str(len(request.prompt))
            facts["output_tokens"] = str(request.output.output_tokens)
            facts["failovers"] = str(request.route.failovers)
            if request.route.decode_node:
                facts["node"] = request.route.decode_node
        return facts

    def timings(self) -> dict[str, str]:
        """What the log adds to `facts`, to show why a request was slow."""
        timings = {f"{name}_ms": f"{1e3 * s:.1f}" for name, s in self.timeline.totals_s().items()}
        if request := self.request:
            if request.ttft_s is not None:
                timings = {"ttft_ms": f"{1e3 * request.ttft_s:.1f}"} | timings
            timings["cached_tokens"] = str(request.cached_tokens or 0)
            if (route := request.route).placement != "unspecified":
                timings |= {"placement": route.placement, "route_reason": route.reason}
                timings |= {"preemptions": str(route.evictions), "moves": str(route.moves)}
            if route.transport:
                timings |= {"transport": route.transport, "kv_bytes": str(route.transferred_bytes)}
        return timings


class RequestTable:
    def __init__(
        self,
        ids: RequestIds,
        telemetry: Telemetry,
        on_end: Callable[[Request], None] = lambda request: None,
    ) -> None:
        self.draining, self._telemetry, self._on_end = False, telemetry, on_end
        self.ids = ids
        self._entries: dict[str, Entry] = {}
        self._ended: deque[dict[str, str]] = deque(maxlen=MAX_REPORTED_REQUESTS)
        self._typical_s = 10.0  # a moving average of how long finished requests took
        self._empty = asyncio.Event()

    @contextlib.asynccontextmanager
    async def hold(
        self, request_id: str, timeout_s: float, traceparent: str
    ) -> AsyncIterator[Entry]:
        """Interrupts its body with a `RequestFailure` at the timeout, or when `end` is called."""
        span = self._telemetry.tracer.begin("kvrelay.request", traceparent)
        async with contextlib.AsyncExitStack() as held:
            try:
                self.refuse_if_draining()
                await held.enter_async_context(
                    self.ids.hold(request_id, self._end, self._retry_hint_s())
                )
                self.refuse_if_draining()
            except RequestFailure as refusal:
                facts = {"request_id": request_id[:MAX_ID_CHARACTERS], "ending": "refused"}
                self._telemetry.note_end(facts, refusal.reason, span)
                raise
            async with self._enter(request_id, timeout_s, span) as entry:
                yield entry

    @contextlib.asynccontextmanager
    async def _enter(self, request_id: str, timeout_s: float, span: Span) -> AsyncIterator[Entry]:
        timeline = Timeline(request_id, asyncio.get_running_loop().time)
        scope = asyncio.timeout(None if math.isinf(timeout_s) else timeout_s)
        entry = self._entries[request_id] = Entry(request_id, timeline, scope, span)
        ending, reason = "cancelled", 0
        try:
            async with scope:
                yield entry
            ending = "finished"
            self._typical_s += 0.1 * (timeline.elapsed_s - self._typical_s)
        except (TimeoutError, RequestFailure) as error:
            failure = error if isinstance(error, RequestFailure) else entry.failure
            if not failure:
                message = f"the request's {timeout_s:.3g} s ran out in the {timeline.current} stage"
                failure = RequestFailure(errors.ERROR_REASON_TIMED_OUT, message)
            if failure.reason == errors.ERROR_REASON_WAITED_TOO_LONG:
                failure.retry_after_s = self._retry_hint_s()
            failure.details = entry.facts() | failure.details
            ending, reason = errors.ErrorReason.Name(failure.reason), failure.reason
            raise failure from None
        except CALLER_GONE:
            raise
        except Exception:
            ending, reason = "ERROR_REASON_INTERNAL", errors.ERROR_REASON_INTERNAL
            raise
        finally:
            self._ended.append(facts := entry.facts() | {"ending": ending})
            timeline.enter("done")
            self._telemetry.note_end(facts | entry.timings(), reason, span, timeline.stages)
            del self._entries[request_id]
            if entry.request:
                self._on_end(entry.request)
            if self.draining and not self._entries:
                self._empty.set()

    def end(self, request_id: str, failure: RequestFailure) -> bool:
        """Fails a request from outside its task. False if there is none with that id."""
        entry = self._entries.get(request_id)
        if entry and not entry.scope.expired():
            entry.failure = failure
            entry.scope.reschedule(0)
        return entry is not None

    def requests(self) -> list[Request]:
        return [entry.request for entry in self._entries.values() if entry.request]

    def counts(self) -> tuple[int, int]:
        """Requests running, and requests waiting."""
        waiting = self.count_in(WAITING_STAGES)
        return len(self._entries) - waiting, waiting

    def count_in(self, stages: tuple[str, ...]) -> int:
        return sum(entry.timeline.current in stages for entry in self._entries.values())

    def recent(self) -> list[dict[str, str]]:
        """The latest requests, for a crash report. May be called on any thread."""
        held = list(self._entries.values())[-MAX_REPORTED_REQUESTS:]
        return [*self._ended, *(entry.facts() for entry in held)]

    async def drain(self, grace_s: float) -> None:
        self.draining = True
        message = "the server is shutting down; resume the request on another"
        for wait_s in (grace_s, 1.0):
            if self._entries:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait_s):
                        await self._empty.wait()
            for request_id in self._entries:
                self.end(request_id, RequestFailure(errors.ERROR_REASON_DRAINING, message))

    def refuse_if_draining(self) -> None:
        if self.draining:
            message = "the server is draining; try another"
            raise RequestFailure(errors.ERROR_REASON_DRAINING, message)

    async def _end(self, request_id: str, failure: RequestFailure) -> bool:
        return self.end(request_id, failure)

    def _retry_hint_s(self) -> float:
        """Roughly the time until a tenth of the current requests have finished."""
        return min(max(self._typical_s / 10, RETRY_HINT_RANGE_S[0]), RETRY_HINT_RANGE_S[1])
