"""How a command reaches a prefill server that has TLS or API keys."""

from typing import TYPE_CHECKING, Any

import click

from cli.flags import flags_under
from common.addresses import Address
from common.settings import ServerSettings
from common.text import escape_controls

if TYPE_CHECKING:
    from kvrelay import Client

connection_flags = flags_under(
    "Connection",
    host={"default": ServerSettings.host, "help": "The prefill server's host."},
    port={
        "type": click.IntRange(1, 65535),
        "default": ServerSettings.port,
        "help": "Its gRPC port.",
    },
    api_key_file={"help": "A file whose first line is the API key. Or set KVRELAY_API_KEY."},
    tls_ca={"help": "Use TLS, and trust these authorities."},
    tls_cert={"help": "A client certificate, for mutual TLS."},
    tls_key={"help": "That certificate's key."},
)


def connect(values: dict[str, Any]) -> tuple["Client", Address]:
    from common.errors import StartupError
    from common.security import tls
    from common.security.keys import Keys
    from kvrelay import Client

    ca, certificate, tls_key = values["tls_ca"], values["tls_cert"], values["tls_key"]
    if (certificate or tls_key) and not ca:
        raise click.UsageError("--tls-cert and --tls-key need --tls-ca.")
    try:
        api_key = Keys("api-key", values["api_key_file"]).first
        credentials = tls.client_credentials(ca=ca, certificate=certificate, key=tls_key)
    except (StartupError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    address = Address(values["host"], values["port"])
    return Client(str(address), api_key=api_key, credentials=credentials), address


def explain(error: Any, address: Address) -> click.ClickException:
    from kvrelay import error_reason

    if error.code().name == "UNAVAILABLE" and not error_reason(error):
        return click.ClickException(
            f"no server answers at {address}: start one with `kvrelay up` and let it load, or "
            f"set --host and --port ({error.details()})"
        )
    return click.ClickException(escape_controls(f"{error.code().name}: {error.details()}"))
