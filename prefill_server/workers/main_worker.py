"""The main worker's role: its own clients, the shared state, and all workers' figures."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

import grpc
from prometheus_client import CollectorRegistry

from common.errors import RequestFailure
from common.ipc.channel import Channel
from common.observability.metrics import MetricsSnapshot, render_sum
from kvrelay.v1.info_pb2 import GetServerInfoResponse
from prefill_server.server import PrefillServer
from prefill_server.workers.wire import REPORT_INTERVAL_S, SharedStatus, WorkerReport
from serving.adapters import AdapterRegistry, LoadedAdapter

ANSWER_TIMEOUT_S = 5.0  # of a worker, for a scrape


class MainWorker:
    def __init__(
        self,
        own: PrefillServer,
        *,
        workers: Sequence[Channel],
        adapters: AdapterRegistry,
        registry: CollectorRegistry,
    ) -> None:
        self._own, self._workers, self._adapters = own, workers, adapters
        self._reports = [WorkerReport()] * len(workers)
        self._samples: list[list[Any]] = [[] for _ in workers]  # of their metrics, as last scraped
        self._status = SharedStatus()
        self.answer_http, self.recent_requests = own.answer_http, own.recent_requests
        shared = own.shared
        for index, worker in enumerate(workers):
            worker.serve(
                {
                    "report": partial(self._note_report, index),
                    "hold_id": partial(self._hold_id, worker),
                    "end_request": shared.request_ids.end,
                    "open_session": shared.sessions.open,
                    "close_session": shared.sessions.close,
                    "turn": shared.sessions.turn,
                    "record_turn": shared.sessions.record,
                    "put_response": shared.responses.put,
                    "get_response": shared.responses.get,
                    "delete_response": shared.responses.delete,
                    "use_adapter": self._use_adapter,
                    "scrape": partial(self.scrape, registry),
                    "deep_health_check": self.deep_health_check,
                    "server_info": self._serialized_server_info,
                }
            )
        adapters.watch(self._publish)
        self._publish_often()

    @property
    def live(self) -> bool:
        return self._own.live

    @property
    def why_not_ready(self) -> str:
        reasons = (self._own.why_not_ready, *(it.why_not_ready for it in self._reports))
        return next(filter(None, reasons), "")

    def metrics_snapshot(self) -> MetricsSnapshot:
        own, reports = self._own.metrics_snapshot(), self._reports
        return replace(
            own,
            requests_running=own.requests_running + sum(it.running for it in reports),
            requests_waiting=own.requests_waiting + sum(it.waiting for it in reports),
            transferred_bytes=sum(
                (Counter(it.transferred_bytes) for it in reports), own.transferred_bytes
            ),
        )

    async def deep_health_check(self) -> tuple[bool, str]:
        return await self._own.deep_health_check(lambda: sum(it.deliveries for it in self._reports))

    async def scrape(self, registry: CollectorRegistry) -> bytes:
        """A worker that does not answer counts as it last did, so no counter ever falls."""
        for index, samples in (await self._ask_all("metrics")).items():
            self._samples[index] = samples
        return render_sum(registry, self._samples)

    def register(self, server: grpc.aio.Server) -> list[str]:
        inference = replace(self._own.inference, server_info=self._server_info)
        return [*inference.register(server), *self._own.phases.register(server)]

    async def drain(self, grace_s: float) -> None:
        draining = [worker.call("drain", grace_s) for worker in self._workers]
        others = asyncio.gather(*draining, return_exceptions=True)
        await self._own.drain(grace_s)
        await asyncio.wait([others], timeout=grace_s + ANSWER_TIMEOUT_S)

    def _note_report(self, index: int, report: WorkerReport) -> None:
        self._reports[index] = report

    def _hold_id(self, worker: Channel, request_id: str, retry_hint_s: float) -> Any:
        end = partial(worker.call, "end_request")
        return self._own.shared.request_ids.hold(request_id, end, retry_hint_s)

    @contextlib.asynccontextmanager
    async def _use_adapter(self, name: str) -> AsyncIterator[LoadedAdapter | None]:
        async with self._adapters.using(name) as adapter:
            if adapter and adapter.digest not in self._status.adapter_nodes:
                self._publish()
            yield adapter

    async def _server_info(self) -> GetServerInfoResponse:
        await self._ask_all("report")
        info = await self._own.inference.server_info()
        for report in self._reports:
            info.requests_running += report.running - report.loading
            info.requests_waiting += report.waiting
            info.requests_loading += report.loading
        info.why_not_ready = self.why_not_ready
        return info

    async def _serialized_server_info(self) -> bytes:
        return (await self._server_info()).SerializeToString()

    async def _ask_all(self, name: str) -> dict[int, Any]:
        """The answers that came in time, by worker. Each sends a fresh report before it."""
        answers = {}

        async def ask(index: int, worker: Channel) -> None:
            with contextlib.suppress(TimeoutError, RequestFailure):
                async with asyncio.timeout(ANSWER_TIMEOUT_S):
                    answers[index] = await worker.call(name)

        await asyncio.gather(*starmap(ask, enumerate(self._workers)))
        return answers

    def _publish_often(self) -> None:
        self._publish()
        asyncio.get_running_loop().call_later(REPORT_INTERVAL_S, self._publish_often)

    def _publish(self) -> None:
        shared, nodes = self._own.shared, self._own.nodes
        status = SharedStatus(
            why_not_ready=self.why_not_ready,
            room=shared.request_ids.room,
            adapters=list(self._adapters.names),
            adapter_nodes={
                digest: [
                    str(node.address)
                    for node in nodes
                    if digest in node.adapters or shared.is_adapter_pending(node, digest)
                ]
                for digest in filter(self._adapters.is_in_use, self._adapters.digests)
            },
        )
        if status != self._status:
            self._status = status
            for worker in self._workers:
                worker.notify("status", status)
