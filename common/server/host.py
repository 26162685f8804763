"""What both roles do to be a server: ports, probes, health, reflection and draining."""

import asyncio
import contextlib
import io
import logging
import uuid
from collections.abc import Awaitable, Callable, Iterator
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
from common.rpc import MESSAGE_LIMIT_BYTES
from common.security.keys import VARIABLES
from common.server.grpc_port import GrpcPort, bind
from common.server.http_errors import HttpError
from common.server.http_port import HttpPort
from common.settings import ServerSettings

log = logging.getLogger(__name__)

WATCH_INTERVAL_S = 0.1
REQUEST_ID = web.RequestKey("request_id", str)
# These are open to anyone. Every other path passes the guard first.
ROUTES = {
    "/live": "_live",
    "/ready": "_ready",
    "/health": "_ready",
    "/health/deep": "_deep",
    "/metrics": "_metrics",
}


class Services(Protocol):
    def register(self, server: grpc.aio.Server) -> list[str]:
        """Adds its gRPC services, and returns their names."""


class Role(Services, Protocol):
    """A prefill or decode server whose model has loaded."""

    @property
    def answer_http(self) -> Callable[[web.Request], Awaitable[web.StreamResponse]] | None:
        """For the paths that are not in `ROUTES`."""

    @property
    def live(self) -> bool: ...

    @property
    def why_not_ready(self) -> str: ...

    def metrics_snapshot(self) -> metrics.MetricsSnapshot: ...

    def recent_requests(self) -> list[dict[str, str]]:
        """For a crash report, from any thread."""

    async def check_deeply(self) -> tuple[bool, str]:
        """Whether it could generate a token, and the story."""

    async def drain(self, grace_s: float) -> None:
        """Takes nothing new, and returns once it holds no request, ending any that outstay."""


class Host:
    """Listens before the model loads: a taken port fails at once, and probes are answered."""

    def __init__(self, settings: ServerSettings, info: dict[str, str]) -> None:
        self._settings, self._info = settings, info
        self._role: Role | None = None
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.telemetry = Telemetry(settings, info["role"])
        self.grpc = port = GrpcPort(settings, info["role"], self.telemetry)
        self._grpc, self._guard = port.server, port.guard
        self._http = HttpPort(self._application(), port.tls.http_context if port.tls else None)
        self._health = health.aio.HealthServicer()
        self._services: list[str] = []
        self._registry = self.telemetry.registry
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)

    @property
    def offers_admin(self) -> bool:
        safe = self._settings.on_loopback or bool(self._guard.admin_keys)
        return self._settings.admin == "on" or (self._settings.admin == "auto" and safe)

    async def listen(self) -> tuple[Address, Address]:
        """Returns the gRPC and HTTP addresses."""
        host = self._settings.host
        self._warn_if_open()
        grpc_port = self.grpc.add(self._settings.port, "--port")
        http = bind(Address(host, self._settings.http_port), "--http-port")
        await self._http.start(http)
        return Address(host, grpc_port), Address(host, http.getsockname()[1])

    async def serve(self, role: Role, *others: Services) -> None:
        """Runs until it is cancelled, keeping gRPC health in step with the role."""
        self._services = [name for each in (role, *others) for name in each.register(self._grpc)]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )
        await self._set_health(serving=False)
        await self._grpc.start()
        self._role, reported = role, None
        self._summarise(role, role.metrics_snapshot())
        while True:
            if (why_not := role.why_not_ready) != reported:
                await self._set_health(serving=not why_not)
                log.info("%s", f"not ready: {why_not}" if why_not else "ready")
                reported = why_not
            await asyncio.sleep(WATCH_INTERVAL_S)

    async def stop(self) -> None:
        """Gives the last statuses a moment to leave."""
        # Now and then grpcio both logs and prints a traceback for a stream that it has to cut.
        logging.getLogger("grpc._cython.cygrpc").disabled = True
        with contextlib.redirect_stderr(io.StringIO()):
            await asyncio.gather(self._grpc.stop(grace=0.5), self._http.stop())
            await asyncio.sleep(0.05)

    def report(self, cause: str) -> None:
        log_report(cause, self._role.recent_requests() if self._role else [])

    def collect(self) -> Iterator[prometheus_client.Metric]:
        metrics_snapshot = (
            self._role.metrics_snapshot() if self._role else metrics.MetricsSnapshot()
        )
        yield from metrics.families(metrics_snapshot, self._info)
        if self._settings.vllm_metrics:
            yield from metrics.vllm_families(metrics_snapshot, self._info["model"])

    def _application(self) -> web.Application:
        application = web.Application(client_max_size=MESSAGE_LIMIT_BYTES)
        application.add_routes(web.get(path, getattr(self, it)) for path, it in ROUTES.items())
        if self._info["role"] == "prefill":
            application.router.add_route("*", "/{path:.*}", self._guarded)
            application.on_response_prepare.append(_name_the_request)
        return application

    async def _guarded(self, request: web.Request) -> web.StreamResponse:
        given = request.headers.get("X-Request-Id", "").encode(errors="replace").decode()
        request[REQUEST_ID] = given or uuid.uuid4().hex
        try:
            self._guard.check_http(request)
            if not (self._role and self._role.answer_http):
                raise HttpError(503, "loading", "the model is loading", retry_s=1)
            return await self._role.answer_http(request)
        except Exception as error:
            return HttpError.of(error).response()

    def _warn_if_open(self) -> None:
        settings, guard = self._settings, self._guard
        if settings.on_loopback or guard.keys:
            return
        if not settings.tls_client_ca:
            secret = VARIABLES["node-secret" if self._info["role"] == "decode" else "api-key"]
            log.warning("listening on %s without authentication: set %s", settings.host, secret)
        if settings.admin == "on" and not guard.admin_keys:
            log.warning("any caller can stop this server: set KVRELAY_ADMIN_KEY")

    def _summarise(self, role: Role, before: metrics.MetricsSnapshot) -> None:
        if interval_s := self._settings.summary_interval:
            if line := metrics.summary(before, now := role.metrics_snapshot(), interval_s):
                log.info("%s", line)
            asyncio.get_running_loop().call_later(interval_s, self._summarise, role, now)

    async def _set_health(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ["", *self._services]:
            await self._health.set(service, states.SERVING if serving else states.NOT_SERVING)

    async def _live(self, _: web.Request) -> web.Response:
        if self._role and not self._role.live:
            return web.Response(status=503, text="the engine has died or is stuck\n")
        return web.Response(text="live\n")

    async def _ready(self, _: web.Request) -> web.Response:
        why_not = self._role.why_not_ready if self._role else "the model is loading"
        if self._role:  # so that gRPC health never lags what this has just said
            await self._set_health(serving=not why_not)
        return web.Response(status=503 if why_not else 200, text=f"{why_not or 'ready'}\n")

    async def _deep(self, request: web.Request) -> web.Response:
        if not self._role or self._role.why_not_ready:
            return await self._ready(request)
        healthy, story = await self._role.check_deeply()
        return web.Response(status=200 if healthy else 503, text=f"{story}\n")

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            body=prometheus_client.generate_latest(self._registry),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )


async def _name_the_request(request: web.Request, response: web.StreamResponse) -> None:
    if (name := request.get(REQUEST_ID, "")) and name.isprintable():
        response.headers["X-Request-Id"] = name[:1024]
