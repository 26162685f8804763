"""Streams one answer, and draws where its time went."""

import sys
from contextlib import closing
from typing import Any

import click

from cli.connecting import explain
from common.addresses import Address
from common.text import escape_controls
from kvrelay.client import Client
from kvrelay.errors import Error
from kvrelay.v1.inference_pb2 import ROUTE_PLACEMENT_NODE, GenerateResponse, RouteReason

BAR_WIDTH = 48


class Refused(click.ClickException):
    def __init__(self, error: Error, address: Address) -> None:
        super().__init__(explain(error, address).message)
        self.reason = error.reason


def stream_answer(
    client: Client, address: Address, timeline: bool, shown: list[str], **fields: Any
) -> None:
    """Prints the answer and appends its text to `shown`, which survives an interruption."""
    last = GenerateResponse()
    try:
        with closing(client.generate(**fields)) as stream:
            for last in stream:
                shown.append(last.text)
                # A pipe gets the exact text: without `color`, click would strip escape sequences.
                text = escape_controls(last.text) if sys.stdout.isatty() else last.text
                click.echo(text, nl=False, color=True)
    except UnicodeError:
        raise click.ClickException("the prompt is not valid UTF-8") from None
    except Error as error:
        raise Refused(error, address) from None
    finally:
        if shown:
            click.echo()
    if timeline:
        click.echo(draw_timeline(last), err=True)


def draw_timeline(last: GenerateResponse) -> str:
    total_ms = sum(stage.duration_ms for stage in last.stages)
    lines = [""]
    for stage in last.stages:
        start = min(BAR_WIDTH - 1, int(BAR_WIDTH * stage.start_ms / total_ms))
        width = max(1, round(BAR_WIDTH * stage.duration_ms / total_ms))
        bar = (" " * start + "█" * width)[:BAR_WIDTH]
        lines.append(f"{stage.name:<9}{stage.duration_ms:9.1f} ms  |{bar:<{BAR_WIDTH}}|")
    usage, route = last.usage, last.route
    lines.append(
        f"{'total':<9}{total_ms:9.1f} ms  {usage.prompt_tokens} prompt tokens "
        f"({usage.cached_tokens} cached), {usage.completion_tokens} generated"
    )
    moved = f"{route.transferred_bytes:,} bytes of KV moved"
    if route.placement == ROUTE_PLACEMENT_NODE:
        lines.append(f"ran wholly on the decode node {route.decode_node}")
    elif route.disaggregated:
        lines.append(f"{moved} over {route.transport} to the decode node {route.decode_node}")
    else:
        lines.append(f"finished on the prefill server; {moved}")
    lines[-1] += f" ({RouteReason.Name(route.reason).removeprefix('ROUTE_REASON_').lower()})"
    if route.failovers or route.evictions:
        lines.append(f"{route.failovers} failovers, {route.evictions} preemptions")
    return "\n".join(lines)
