"""gRPC credentials from PEM files, which are read again for each new connection."""

import logging
import ssl
from pathlib import Path
from typing import Any

import grpc

from common.errors import StartupError

log = logging.getLogger(__name__)


def read_identity(certificate: str | None, key: str | None) -> tuple[bytes, bytes] | None:
    """The key and its chain. Raises `ValueError` unless they belong together."""
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise ValueError("--tls-cert and --tls-key go together")
    try:
        pair = Path(key).read_bytes(), Path(certificate).read_bytes()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ValueError(
            f"cannot use --tls-cert {certificate} with --tls-key {key}: {error}"
        ) from None
    return pair


def read_authorities(path: str, flag: str) -> bytes:
    try:
        ssl.create_default_context(cafile=path)
        return Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot use {flag} {path}: {error}") from None


def server_credentials(certificate: str | None, key: str | None, client_ca: str | None) -> Any:
    """None for no TLS."""

    def read() -> tuple[Any, bytes | None]:
        clients = read_authorities(client_ca, "--tls-client-ca") if client_ca else None
        return read_identity(certificate, key), clients

    try:
        current = read()
    except ValueError as error:
        raise StartupError(str(error)) from None
    if not current[0]:
        if client_ca:
            raise StartupError("--tls-client-ca needs --tls-cert and --tls-key")
        return None

    def fetch() -> Any:
        nonlocal current
        try:
            if (files := read()) == current:
                return None
        except ValueError as error:  # as between the writes of a certificate and its key
            log.warning("keeping the last certificate: %s", error)
            return None
        current = files
        log.info("loaded a new certificate")
        return grpc.ssl_server_certificate_configuration([files[0]], files[1])

    first = grpc.ssl_server_certificate_configuration([current[0]], current[1])
    return grpc.dynamic_ssl_server_credentials(first, fetch, bool(client_ca))


def client_credentials(ca: str | None, certificate: str | None, key: str | None) -> Any:
    """None for no TLS. Raises `ValueError`."""
    if not ca:
        return None
    identity = read_identity(certificate, key) or (None, None)
    return grpc.ssl_channel_credentials(read_authorities(ca, "--tls-ca"), *identity)
