"""The role of an API worker other than the main one."""

import asyncio
from dataclasses import replace

import grpc
from prometheus_client import CollectorRegistry

from common.observability.metrics import Sample, samples_of
from common.server.grpc_forwarding import Forwarder, ForwardingTarget
from kvrelay.v1 import phases_pb2
from kvrelay.v1.info_pb2 import GetServerInfoResponse
from prefill_server.request_table import LOADING_STAGES
from prefill_server.server import PrefillServer
from prefill_server.workers.remote_state import MainConnection
from prefill_server.workers.wire import REPORT_INTERVAL_S, WorkerReport


class ApiWorker:
    def __init__(
        self,
        own: PrefillServer,
        *,
        main: MainConnection,
        forwarding_target: ForwardingTarget,
        registry: CollectorRegistry,
    ) -> None:
        self._own, self._main, self._registry = own, main, registry
        # A handle is a live request, and the call that claims it may come to any worker.
        self._phases = Forwarder(
            forwarding_target, [*phases_pb2.DESCRIPTOR.services_by_name.values()]
        )
        self._reported = WorkerReport()
        self.answer_http, self.recent_requests = own.answer_http, own.recent_requests
        self.metrics_snapshot, self.drain = own.metrics_snapshot, own.drain
        main.channel.serve({"drain": own.drain, "report": self._report, "metrics": self._metrics})
        main.channel.serve(own.weights.handlers())

    @property
    def live(self) -> bool:
        return self._own.live

    @property
    def why_not_ready(self) -> str:
        return self._own.why_not_ready or self._main.status.why_not_ready

    async def deep_health_check(self) -> tuple[bool, str]:
        healthy, report = await self._main.channel.call("deep_health_check")
        return healthy, report

    async def scrape(self, registry: CollectorRegistry) -> bytes:
        return bytes(await self._main.channel.call("scrape"))

    def register(self, server: grpc.aio.Server) -> list[str]:
        asyncio.get_running_loop().call_later(REPORT_INTERVAL_S, self._report_often)
        inference = replace(self._own.inference, server_info=self._server_info)
        return [*inference.register(server), *self._phases.register(server)]

    async def _server_info(self) -> GetServerInfoResponse:
        return GetServerInfoResponse.FromString(await self._main.channel.call("server_info"))

    def _metrics(self) -> list[Sample]:
        self._report()
        return samples_of(self._registry)

    def _report_often(self) -> None:
        self._report()
        asyncio.get_running_loop().call_later(REPORT_INTERVAL_S, self._report_often)

    def _report(self) -> None:
        snapshot = self._own.metrics_snapshot()
        report = WorkerReport(
            deliveries=self._own.deliveries,
            why_not_ready=self._own.why_not_ready,
            running=snapshot.requests_running,
            waiting=snapshot.requests_waiting,
            loading=self._own.request_table.count_in(LOADING_STAGES),
            transferred_bytes=dict(snapshot.transferred_bytes),
        )
        if report != self._reported:
            self._main.channel.notify("report", report)
            self._reported = report
