"""Turns `--decode` into a source of decode nodes."""

from typing import TYPE_CHECKING

import click

from cli.flags import source_of

if TYPE_CHECKING:
    from load_balancer.discovery import Source


def decode_source(targets: str) -> "Source":
    from load_balancer.targets import parse_targets

    try:
        return parse_targets(targets)
    except ValueError as error:
        raise click.UsageError(f"{source_of('decode')}: {error}.") from None
