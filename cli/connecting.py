"""How a command reaches a prefill server that has TLS or API keys."""

from typing import Any

import click
import grpc

from cli.flags import Command, flag
from common import tls
from common.addresses import Address
from common.errors import StartupError
from common.keys import Keys
from common.settings import ServerSettings
from kvrelay import Client, error_reason

FLAGS = ("host", "port", "api_key_file", "tls_ca", "tls_cert", "tls_key")


def connection_flags(command: Command) -> Command:
    for option in (
        flag("tls_key", help="That certificate's key."),
        flag("tls_cert", help="A client certificate, for mutual TLS."),
        flag("tls_ca", help="Use TLS, and trust these authorities."),
        flag(
            "api_key_file", help="A file whose first line is the API key. Or set KVRELAY_API_KEY."
        ),
        flag(
            "port",
            type=click.IntRange(1, 65535),
            default=ServerSettings.port,
            help="Its gRPC port.",
        ),
        flag("host", default=ServerSettings.host, help="The prefill server's host."),
    ):
        command = option(command)
    return command


def connect(values: dict[str, Any]) -> tuple[Client, Address]:
    """Takes its flags out of `values`."""
    host, port, key_file, *files = map(values.pop, FLAGS)
    if any(files) and not files[0]:
        raise click.UsageError("--tls-cert and --tls-key need --tls-ca.")
    try:
        key, credentials = Keys("api-key", key_file).first, tls.client_credentials(*files)
    except (StartupError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    address = Address(host, port)
    return Client(str(address), api_key=key, credentials=credentials), address


def explain(error: Any, address: Address) -> click.ClickException:
    if error.code() == grpc.StatusCode.UNAVAILABLE and not error_reason(error):
        return click.ClickException(
            f"no server answers at {address}: start one with `kvrelay up` and let it load, or "
            f"set --host and --port ({error.details()})"
        )
    return click.ClickException(f"{error.code().name}: {error.details()}")
