"""The HTTP routes that need no key: liveness, readiness, the deep health check and /metrics."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import prometheus_client
from aiohttp import web


class HealthSource(Protocol):
    @property
    def live(self) -> bool: ...

    @property
    def why_not_ready(self) -> str: ...

    async def deep_health_check(self) -> tuple[bool, str]:
        """Tries to generate a token. Returns whether that worked, and a report of the attempt."""

    async def scrape(self, registry: prometheus_client.CollectorRegistry) -> bytes:
        """The body of /metrics. `registry` has this process's metrics."""


class HttpProbes:
    """The routes' handlers. `get_role` returns None while the model is loading."""

    def __init__(
        self,
        get_role: Callable[[], HealthSource | None],
        set_grpc_health: Callable[[bool], Awaitable[None]],
        registry: prometheus_client.CollectorRegistry,
    ) -> None:
        self._get_role, self._set_grpc_health, self._registry = get_role, set_grpc_health, registry

    async def live(self, _: web.Request) -> web.Response:
        if (role := self._get_role()) and not role.live:
            return web.Response(status=503, text="the engine has died or is stuck\n")
        return web.Response(text="live\n")

    async def ready(self, _: web.Request) -> web.Response:
        role = self._get_role()
        why_not = role.why_not_ready if role else "the model is loading"
        if role:  # Update gRPC health first, so that it never lags this response.
            await self._set_grpc_health(not why_not)
        return web.Response(status=503 if why_not else 200, text=f"{why_not or 'ready'}\n")

    async def deep_health(self, request: web.Request) -> web.Response:
        if not (role := self._get_role()) or role.why_not_ready:
            return await self.ready(request)
        healthy, report = await role.deep_health_check()
        return web.Response(status=200 if healthy else 503, text=f"{report}\n")

    async def metrics(self, _: web.Request) -> web.Response:
        role, registry = self._get_role(), self._registry
        return web.Response(
            body=await role.scrape(registry)
            if role
            else prometheus_client.generate_latest(registry),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )


# Anyone may call these. Every other path passes the guard first.
ROUTES = {
    "/live": HttpProbes.live,
    "/ready": HttpProbes.ready,
    "/health": HttpProbes.ready,
    "/health/deep": HttpProbes.deep_health,
    "/metrics": HttpProbes.metrics,
}
