"""`--allowed-origins`: lets web pages of other origins call the HTTP routes."""

from collections.abc import Collection

from aiohttp import web

PREFLIGHT_MAX_AGE_S = 600


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = {origin.lower() for origin in origins}

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer to an allowed origin's preflight, which a browser sends without a key."""
        is_preflight = (
            request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        )
        if not (is_preflight and self._allowed(request)):
            return None
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": asked if asked.isprintable() else "",
            "Access-Control-Max-Age": str(PREFLIGHT_MAX_AGE_S),
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add("Vary", "Origin")
        if origin := self._allowed(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = (
                "X-Request-Id, Request-Id, Retry-After"
            )

    def _allowed(self, request: web.Request) -> str:
        origin = request.headers.get("Origin", "")
        if origin and "*" in self._origins:
            return "*"
        return origin if origin.lower() in self._origins else ""
