"""How a command reaches a prefill server that has TLS or API keys."""

from typing import TYPE_CHECKING, Any

import click

from cli.flags import Command, flag, flags_under
from common.addresses import Address
from common.settings import ServerSettings
from common.text import escape_controls

if TYPE_CHECKING:
    from kvrelay import Client

host_flag = flag(
    "host", topic="Connection", default=ServerSettings.host, help="The prefill server's host."
)
port_flag = flag(
    "port",
    topic="Connection",
    type=click.IntRange(1, 65535),
    default=ServerSettings.port,
    help="Its gRPC port.",
)
credential_flags = flags_under(
    "Connection",
    api_key_file={"help": "A file whose first line is the API key. Or set KVRELAY_API_KEY."},
    tls_ca={"help": "Use TLS, and trust these authorities."},
    tls_cert={"help": "A client certificate, for mutual TLS."},
    tls_key={"help": "That certificate's key."},
)


def connection_flags(command: Command) -> Command:
    return host_flag(port_flag(credential_flags(command)))


def connect(values: dict[str, Any]) -> tuple["Client", Address]:
    from kvrelay import Client

    api_key, credentials = credentials_of(values)
    address = Address(values["host"], values["port"])
    return Client(str(address), api_key=api_key, credentials=credentials), address


def credentials_of(values: dict[str, Any]) -> tuple[str, Any]:
    """The API key, and gRPC's channel credentials. It checks the files that the flags name."""
    from common.errors import StartupError
    from common.security import tls
    from common.security.keys import Keys

    ca, certificate, tls_key = values["tls_ca"], values["tls_cert"], values["tls_key"]
    if (certificate or tls_key) and not ca:
        raise click.UsageError("--tls-cert and --tls-key need --tls-ca.")
    try:
        api_key = Keys("api-key", values["api_key_file"]).first
        return api_key, tls.client_credentials(ca=ca, certificate=certificate, key=tls_key)
    except (StartupError, ValueError) as error:
        raise click.ClickException(str(error)) from None


def explain(error: Any, address: Address) -> click.ClickException:
    from kvrelay import error_reason

    if error.code().name == "UNAVAILABLE" and not error_reason(error):
        return click.ClickException(
            f"no server answers at {address}: start one with `kvrelay up` and let it load, or "
            f"set --host, --port and, if it has TLS, --tls-ca ({error.details()})"
        )
    return click.ClickException(escape_controls(f"{error.code().name}: {error.details()}"))
