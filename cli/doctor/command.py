"""The `doctor` command."""

import dataclasses
import os
import sys
from typing import Any

import click

from cli.doctor.finding import Finding
from cli.flags import decode_source, flag, parse, settings_flags
from cli.help import Subcommand
from common.observability import logs
from common.settings import EngineSettings, ServerSettings

ENGINE_FLAGS = ("model", "revision", "dtype", "device", "kernels", "block_size", "max_model_len")
SERVER_FLAGS = ("transport", "ucx_library", "require_lane", "node_secret_file")
TLS_FLAGS = ("tls_ca", "tls_cert", "tls_key", "tls_server_name")


def _all_but(kind: type[Any], *kept: str) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name not in kept]


@click.command(cls=Subcommand)
@flag("decode", help="Decode nodes to check, as for `kvrelay prefill`. This loads the model.")
@settings_flags(EngineSettings, without=_all_but(EngineSettings, *ENGINE_FLAGS))
@settings_flags(ServerSettings, without=_all_but(ServerSettings, *SERVER_FLAGS, *TLS_FLAGS))
def doctor(decode: str | None, **values: Any) -> None:
    """Check this machine and, with --decode, the connection to each node. Exits 1 on a failure.

    Pass the same flags as to the prefill server.
    """
    source = decode_source(decode) if decode else None
    import asyncio

    from cli.doctor import machine, nodes

    logs.configure("doctor", "error")
    engine, server = parse(EngineSettings, values), parse(ServerSettings, values)
    levels = set()

    def report(finding: Finding) -> None:
        levels.add(finding.level)
        click.echo(finding)

    for finding in machine.examine(engine, server):
        report(finding)
    if source:
        asyncio.run(nodes.examine(source, engine, server, report))
    sys.stdout.flush()
    os._exit("FAIL" in levels)  # Teardown would unmap the KV pool while UCX threads use it.
