"""`kvrelay status`: a prefill server and its decode nodes, as a table."""

import json
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from cli.connecting import connect, connection_flags, explain
from cli.flags import flag
from cli.help import Subcommand
from common.addresses import Address

if TYPE_CHECKING:
    from kvrelay.v1.info_pb2 import GetServerInfoResponse

FORMAT_VERSION = 1
WATCH_INTERVAL_S = 1.0


@click.command(cls=Subcommand)
@connection_flags
@flag("watch", topic="Output", is_flag=True, help="Show it again every second.")
@flag("json", topic="Output", is_flag=True, help="Print a line of JSON.")
def status(watch: bool, **values: Any) -> None:
    """Show a prefill server and its decode nodes. Exits 1 unless the server is ready."""
    import grpc

    client, address = connect(values)
    as_json = values["json"]
    while True:
        try:
            info = client.server_info()
        except grpc.RpcError as error:
            if not watch:
                raise explain(error, address) from None
            explain(error, address).show()
        else:
            if watch and not as_json:
                click.clear()
            (_print_json if as_json else _print_table)(info, address)
            if not watch:
                raise SystemExit(bool(info.why_not_ready))
        time.sleep(WATCH_INTERVAL_S)


def _print_json(info: "GetServerInfoResponse", address: Address) -> None:
    from google.protobuf.json_format import MessageToDict

    fields = MessageToDict(
        info, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    click.echo(json.dumps({"version": FORMAT_VERSION, "address": str(address), "info": fields}))


def _print_table(info: "GetServerInfoResponse", address: Address) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    names = ("role", "address", "requests", "KV blocks", "KV by", "state")
    table = Table(
        *(Column(name, overflow="fold", no_wrap=name != "state") for name in names),
        box=box.SIMPLE_HEAD,
    )
    running = info.requests_running + info.requests_loading
    table.add_row(
        "prefill",
        str(address),
        f"{running} (+{info.requests_waiting} waiting)",
        f"{info.blocks_used}/{info.blocks_capacity}",
        "",
        "paused" if info.paused else info.why_not_ready.partition(". ")[0] or "ready",
    )
    for node in info.decode_nodes:
        table.add_row(
            "decode",
            node.address,
            str(node.requests),
            f"{node.total_blocks - node.free_blocks}/{node.total_blocks}",
            node.lanes,
            node.why_unusable or ("paused" if node.paused else "ready"),
        )
    Console(markup=False, width=None if sys.stdout.isatty() else 200).print(table)
