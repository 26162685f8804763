"""Authentication: of a server's callers, and of a prefill server to its decode nodes."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from aiohttp import web

from common.addresses import Address
from common.errors import RequestFailure, StartupError
from common.observability.telemetry import Telemetry
from common.rpc import failures_as_status, open_channel
from common.security import tls
from common.security.keys import Keys
from common.server.http_errors import HttpError
from common.settings import ServerSettings
from kvrelay._stubs import with_key
from kvrelay.v1 import errors_pb2 as errors

NO_ADMIN_KEY = " (the server has none: start it with KVRELAY_ADMIN_KEY)"


class Guard(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Checks callers' keys. Only health is exempt, so a new service is protected by default."""

    def __init__(self, settings: ServerSettings, role: str, telemetry: Telemetry) -> None:
        self._telemetry, self._needs_tls = telemetry, bool(settings.tls_cert)
        self.admin_keys = Keys("admin-key", settings.admin_key_file)
        if role == "decode":
            self.keys, self._key_name = (
                Keys("node-secret", settings.node_secret_file),
                "the node secret",
            )
        else:
            self.keys, self._key_name = Keys("api-key", settings.api_key_file), "an API key"

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        authorization = str(dict(details.invocation_metadata or ()).get("authorization", ""))
        if not (needed := self._missing_key(details.method.split("/")[1], authorization)):
            return await continuation(details)

        self._telemetry.count_error(errors.ERROR_REASON_UNAUTHENTICATED)

        async def refuse(_: object, context: Any) -> None:
            async with failures_as_status(context):
                message = f"this call needs {needed}, as the metadata 'authorization: Bearer KEY'"
                raise RequestFailure(errors.ERROR_REASON_UNAUTHENTICATED, message)

        return grpc.stream_stream_rpc_method_handler(refuse)

    def check_http(self, request: web.Request) -> None:
        if self._needs_tls and not request.secure:
            raise HttpError(403, "tls_required", "this server has a certificate: use https")
        # Anthropic's clients send their key as X-Api-Key.
        given = (
            request.headers.get("Authorization", ""),
            f"Bearer {request.headers.get('X-Api-Key', '')}",
        )
        if self.keys and not any(map(self.keys.accepts, given)):
            self._telemetry.count_error(errors.ERROR_REASON_UNAUTHENTICATED)
            message = "this route needs an API key, as the header 'Authorization: Bearer KEY'"
            raise HttpError(401, "invalid_api_key", message)

    def _missing_key(self, service: str, authorization: str) -> str:
        """Names the key that `service` needs and the caller lacks, or returns ""."""
        if service == "grpc.health.v1.Health":
            return ""
        admin_only = service == "kvrelay.v1.PhaseService" and self.admin_keys
        if service == "kvrelay.v1.AdminService" or admin_only:
            if self.admin_keys.accepts(authorization):
                return ""
            return "the administration key" + ("" if self.admin_keys else NO_ADMIN_KEY)
        if service.startswith("grpc.reflection.") and self.admin_keys.accepts(authorization):
            return ""
        return self._key_name if self.keys and not self.keys.accepts(authorization) else ""


class Dialer:
    """Opens channels to decode nodes."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._secret = settings, Keys("node-secret", settings.node_secret_file)
        try:
            self._credentials = self._read_credentials()
        except ValueError as error:
            raise StartupError(str(error)) from None

    def open(self, address: Address, stub_class: Any) -> tuple[Any, Any]:
        """Returns a new channel and a stub on it, with the TLS files read afresh."""
        with contextlib.suppress(ValueError):  # During a rotation, keep the last credentials.
            self._credentials = self._read_credentials()
        channel = open_channel(address, self._credentials, self._settings.tls_server_name)
        stub = stub_class(channel)
        return channel, with_key(stub, lambda: self._secret.first) if self._secret else stub

    def _read_credentials(self) -> Any:
        settings = self._settings
        return tls.client_credentials(
            ca=settings.tls_ca, certificate=settings.tls_cert, key=settings.tls_key
        )
