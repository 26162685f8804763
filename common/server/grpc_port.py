"""The gRPC server with its authentication and TLS, and binding with errors that name the flag."""

import errno
import os
import socket
from typing import Literal

import grpc

from common.addresses import Address
from common.errors import StartupError
from common.machine import raise_descriptor_limit
from common.observability.telemetry import Telemetry
from common.rpc import SERVER_OPTIONS
from common.security import tls
from common.security.access import Guard
from common.server.grpc_messages import MessageDecoder
from common.settings import ServerSettings

# Whether the kernel spreads a port's connections over several API workers. The one that leads
# first checks that the port is free, so that two servers cannot share it by mistake.
PortSharing = Literal["lead", "join"] | None


class GrpcPort:
    """A gRPC server that uses the keys and the certificate in the settings."""

    def __init__(
        self, settings: ServerSettings, role: str, telemetry: Telemetry, sharing: PortSharing = None
    ) -> None:
        self._sharing = sharing
        self._host, self.guard = settings.host, Guard(settings, role, telemetry)
        self.tls: tls.ServerTls | None = None
        if settings.tls_cert or settings.tls_key or settings.tls_client_ca:
            self.tls = tls.ServerTls(
                certificate=settings.tls_cert,
                key=settings.tls_key,
                client_ca=settings.tls_client_ca,
            )
        self._credentials = self.tls and self.tls.grpc_credentials()
        options = [*SERVER_OPTIONS, ("grpc.max_allowed_incoming_connections", connection_limit())]
        if sharing:
            options = [*(dict(options) | {"grpc.so_reuseport": 1}).items()]
        if age_s := settings.max_connection_age:  # Calls in progress are not cut off.
            options.append(("grpc.max_connection_age_ms", min(round(1000 * age_s), 2**31 - 1)))
        guards = [self.guard] if self.guard.keys or self.guard.admin_keys else []
        self.server = grpc.aio.server(options=options, interceptors=[*guards, MessageDecoder()])

    def add(self, port: int, flag: str) -> int:
        address = Address(self._host, port)
        if self._sharing != "join":  # A trial bind, since gRPC's own error gives no cause.
            with bind(address, flag) as trial:
                address = Address(self._host, trial.getsockname()[1] if self._sharing else port)
        try:
            if self._credentials:
                return int(self.server.add_secure_port(str(address), self._credentials))
            return int(self.server.add_insecure_port(str(address)))
        except RuntimeError:
            raise StartupError(f"cannot listen on {address} ({flag})") from None


def connection_limit() -> int:
    """Half of the descriptors for each port, so that a flood on one leaves the other working."""
    return raise_descriptor_limit() // 2


def bind(address: Address, flag: str, sharing: PortSharing = None) -> socket.socket:
    if sharing == "lead":
        with bind(address, flag) as trial:
            address = Address(address.host, trial.getsockname()[1])
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(
            (address.host, address.port),
            family=family,
            dualstack_ipv6=address.host == "::",
            reuse_port=bool(sharing),
        )
    except OSError as error:
        known = error.errno in errno.errorcode
        cause = os.strerror(error.errno or 0).lower() if known else "--host is not a known name"
        raise StartupError(f"cannot listen on {address} ({flag}): {cause}") from None
