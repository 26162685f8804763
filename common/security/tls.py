"""TLS credentials from PEM files. Renewed files take effect at the next connection."""

import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from common.errors import StartupError

log = logging.getLogger(__name__)


def read_identity(certificate: str | None, key: str | None) -> tuple[bytes, bytes] | None:
    """The private key and the certificate chain. Raises `ValueError` unless they match."""
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise ValueError("--tls-cert and --tls-key go together")
    _server_context(certificate, key)
    return _read(key), _read(certificate)


def client_context(ca: str | Path | None = None) -> ssl.SSLContext:
    """Verifies servers against `ca`, or the system's CAs, alike on every version of Python."""
    context = ssl.create_default_context(cafile=ca)
    # Python 3.13 turns on strict X.509 checks, which Go and gRPC do not make. They reject the CAs
    # of older clusters, which lack key identifiers or key usage. Chain and name are still checked.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def read_authorities(path: str, flag: str) -> bytes:
    try:
        client_context(path)
    except OSError as error:
        raise ValueError(f"cannot use {flag} {path}: {error}") from None
    return _read(path)


@dataclass(frozen=True)
class _ServerCredentials:
    files: list[bytes]
    for_grpc: Any
    for_http: ssl.SSLContext


class ServerTls:
    """The certificate that both of a server's ports present, and the CA for their clients."""

    def __init__(self, certificate: str | None, key: str | None, client_ca: str | None) -> None:
        if not (certificate and key):
            only_ca = "--tls-client-ca needs --tls-cert and --tls-key"
            raise StartupError(
                "--tls-cert and --tls-key go together" if certificate or key else only_ca
            )
        self._certificate, self._key, self._client_ca = certificate, key, client_ca
        try:
            self._loaded = self._load()
        except ValueError as error:
            raise StartupError(str(error)) from None

    def grpc_credentials(self) -> Any:
        served = self._loaded

        def fetch() -> Any:
            nonlocal served
            before, served = served, self._current()
            return None if served is before else served.for_grpc

        return grpc.dynamic_ssl_server_credentials(served.for_grpc, fetch, bool(self._client_ca))

    def http_context(self) -> ssl.SSLContext:
        return self._current().for_http

    def _current(self) -> _ServerCredentials:
        try:
            if self._files() != self._loaded.files:
                self._loaded = self._load()
                log.info("loaded a new certificate")
        except ValueError as error:  # e.g. the certificate is renewed, but not yet its key
            log.warning("keeping the last certificate: %s", error)
        return self._loaded

    def _files(self) -> list[bytes]:
        return [_read(path) for path in (self._key, self._certificate, self._client_ca) if path]

    def _load(self) -> _ServerCredentials:
        context, clients = _server_context(self._certificate, self._key), None
        if self._client_ca:
            clients = read_authorities(self._client_ca, "--tls-client-ca")
            context.load_verify_locations(self._client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        files = self._files()
        for_grpc = grpc.ssl_server_certificate_configuration([(files[0], files[1])], clients)
        return _ServerCredentials(files, for_grpc, context)


def client_credentials(ca: str | None, certificate: str | None, key: str | None) -> Any:
    """gRPC channel credentials, or None without a CA. Raises `ValueError` for a bad file."""
    if not ca:
        return None
    identity = read_identity(certificate, key) or (None, None)
    return grpc.ssl_channel_credentials(read_authorities(ca, "--tls-ca"), *identity)


def _server_context(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ValueError(
            f"cannot use --tls-cert {certificate} with --tls-key {key}: {error}"
        ) from None
    return context


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
