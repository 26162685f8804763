"""Hosts either role: opens its ports, and runs gRPC health, reflection and the summary log."""

import asyncio
import contextlib
import io
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Protocol

import grpc
import prometheus_client
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from common.addresses import Address
from common.observability import metrics
from common.observability.crash_report import log_report
from common.observability.telemetry import Telemetry
from common.security.keys import VARIABLES
from common.server.grpc_port import GrpcPort, PortSharing, bind, connection_limit
from common.server.http_cors import Cors
from common.server.http_errors import ANTHROPIC_PATH, HttpError
from common.server.http_port import HttpPort
from common.server.http_probes import ROUTES, HealthSource, HttpProbes
from common.settings import ServerSettings

log = logging.getLogger(__name__)

WATCH_INTERVAL_S = 0.1
REQUEST_ID = web.RequestKey("request_id", str)


class Services(Protocol):
    def register(self, server: grpc.aio.Server) -> list[str]:
        """Adds the gRPC services to `server`, and returns their names."""


class Role(Services, HealthSource, Protocol):
    """A prefill or decode server whose model has loaded."""

    @property
    def answer_http(self) -> Callable[[web.Request], Awaitable[web.StreamResponse]] | None:
        """The handler of every path that is not in `ROUTES`, if the role has one."""

    def metrics_snapshot(self) -> metrics.MetricsSnapshot: ...

    def recent_requests(self) -> list[dict[str, str]]:
        """The requests to list in a crash report. May be called from any thread."""

    async def drain(self, grace_s: float) -> None:
        """Refuses new requests, and returns when none is left. Ends the rest after `grace_s`."""


class Host:
    """Listens before the model loads: a port in use fails at once, and probes are answered."""

    def __init__(
        self,
        settings: ServerSettings,
        info: dict[str, str],
        *,
        port_sharing: PortSharing = None,
        on_report: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._info = settings, info
        self._sharing, self._on_report = port_sharing, on_report
        self.addresses: list[Address] = []  # for gRPC and HTTP, once it listens
        self._role: Role | None = None
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.telemetry = Telemetry(settings, info["role"])
        self.grpc = port = GrpcPort(settings, info["role"], self.telemetry, port_sharing)
        self._grpc, self._guard = port.server, port.guard
        self._cors = Cors(settings.allowed_origins)
        self._http = HttpPort(
            self._application(),
            tls=port.tls.http_context if port.tls else None,
            max_connections=connection_limit(),
        )
        self._health = health.aio.HealthServicer()
        self._services: list[str] = []
        if port_sharing != "join":  # The main worker reports these for the whole server.
            self.telemetry.registry.register(self)
            prometheus_client.ProcessCollector(registry=self.telemetry.registry)

    @property
    def offers_admin(self) -> bool:
        safe = self._settings.on_loopback or bool(self._guard.admin_keys)
        return self._settings.admin == "on" or (self._settings.admin == "auto" and safe)

    @property
    def why_weights_are_fixed(self) -> str:
        """Why a decode node lets no prefill server change its weights. Empty if it does."""
        if self._settings.admin == "off":
            return "it runs with --admin off"
        knows_callers = self._guard.keys or self._settings.tls_client_ca
        if knows_callers or (self.offers_admin and not self._guard.admin_keys):
            return ""
        return f"it lets only a known caller change its weights: set {VARIABLES['node-secret']}"

    async def listen(self) -> list[Address]:
        host = self._settings.host
        self._warn_if_open()
        grpc_port = self.grpc.add(self._settings.port, "--port")
        http = bind(Address(host, self._settings.http_port), "--http-port", self._sharing)
        await self._http.start(http)
        self.addresses = [Address(host, grpc_port), Address(host, http.getsockname()[1])]
        return self.addresses

    async def serve(self, role: Role, *others: Services) -> None:
        """Serves until cancelled, and keeps gRPC health in sync with the role's readiness."""
        self._role, reported = role, None
        self._services = [name for each in (role, *others) for name in each.register(self._grpc)]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )
        await self._set_health(serving=False)
        await self._grpc.start()
        self._log_summary(role, role.metrics_snapshot())
        while True:
            if (why_not := role.why_not_ready) != reported:
                await self._set_health(serving=not why_not)
                log.info("%s", f"not ready: {why_not}" if why_not else "ready")
                reported = why_not
            await asyncio.sleep(WATCH_INTERVAL_S)

    async def stop(self) -> None:
        """Closes both ports, after a short grace period in which final statuses are sent."""
        # grpcio sometimes logs and prints a traceback for a stream that it cancels at shutdown.
        logging.getLogger("grpc._cython.cygrpc").disabled = True
        with contextlib.redirect_stderr(io.StringIO()):
            await asyncio.gather(self._grpc.stop(grace=0.5), self._http.stop())
            await asyncio.sleep(0.05)

    def report(self, cause: str) -> None:
        log_report(cause, self._role.recent_requests() if self._role else [])
        self._on_report()

    def collect(self) -> Iterator[prometheus_client.Metric]:
        """Called by the Prometheus registry at each scrape."""
        snapshot = self._role.metrics_snapshot() if self._role else metrics.MetricsSnapshot()
        yield from metrics.families(snapshot, self._info)
        if self._settings.vllm_metrics:
            yield from metrics.vllm_families(snapshot, self._info["model"])

    def _application(self) -> web.Application:
        application = web.Application()
        probes = HttpProbes(
            get_role=lambda: self._role,
            set_grpc_health=self._set_health,
            registry=self.telemetry.registry,
        )
        for path, handler in ROUTES.items():
            application.router.add_get(path, partial(handler, probes))
        if self._info["role"] == "prefill":
            application.router.add_route("*", "/{path:.*}", self._handle_guarded)
            application.on_response_prepare.extend([_add_request_id_header, self._cors.add_headers])
        return application

    async def _handle_guarded(self, request: web.Request) -> web.StreamResponse:
        from_client = request.headers.get("X-Request-Id", "").encode(errors="replace").decode()
        request[REQUEST_ID] = from_client or uuid.uuid4().hex
        if (preflight := self._cors.preflight(request)) is not None:
            return preflight
        try:
            self._guard.check_http(request)
            if not (self._role and self._role.answer_http):
                raise HttpError(503, "loading", "the model is loading", retry_s=1)
            return await self._role.answer_http(request)
        except Exception as error:
            return HttpError.of(error).response(request.path)

    def _warn_if_open(self) -> None:
        settings, guard = self._settings, self._guard
        if settings.on_loopback or guard.keys:
            return
        if not settings.tls_client_ca:
            secret = VARIABLES["node-secret" if self._info["role"] == "decode" else "api-key"]
            log.warning("listening on %s without authentication: set %s", settings.host, secret)
        if settings.admin == "on" and not guard.admin_keys:
            log.warning("any caller can stop this server: set KVRELAY_ADMIN_KEY")

    def _log_summary(self, role: Role, before: metrics.MetricsSnapshot) -> None:
        if interval_s := self._settings.summary_interval:
            if line := metrics.summary(before, now := role.metrics_snapshot(), interval_s):
                log.info("%s", line)
            asyncio.get_running_loop().call_later(interval_s, self._log_summary, role, now)

    async def _set_health(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ["", *self._services]:
            await self._health.set(service, states.SERVING if serving else states.NOT_SERVING)


async def _add_request_id_header(request: web.Request, response: web.StreamResponse) -> None:
    if (request_id := request.get(REQUEST_ID, "")[:1024]) and request_id.isprintable():
        response.headers["X-Request-Id"] = request_id
        if request.path.startswith(ANTHROPIC_PATH):
            response.headers["Request-Id"] = request_id
