"""The `scale` command."""

import time
from typing import Any

import click

from cli.flags import flag, flags_under
from cli.help import Subcommand
from cli.roles import NODES, ray_flags


@click.command(cls=Subcommand)
@flags_under(
    "Layout",
    prefill_nodes={"type": NODES, "help": "Prefill servers to have. Default: no change."},
    decode_nodes={"type": NODES, "help": "Decode nodes to have. Default: no change."},
)
@ray_flags
@flag(
    "wait",
    topic="Layout",
    type=click.FloatRange(min=0),
    default=600.0,
    help="Seconds to wait for the new servers to be ready, and the others to have drained.",
)
def scale(**values: Any) -> None:
    """Change the size of a fleet that `kvrelay up --launcher ray` runs."""
    from cli.launch.ray_cluster.connection import connect
    from common.errors import StartupError

    counts = {role: n for role in ("prefill", "decode") if (n := values[f"{role}_nodes"])}
    if not counts:
        raise click.UsageError("Give --prefill-nodes or --decode-nodes.")
    try:
        ray = connect(values["ray_address"])
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    deadline = time.monotonic() + values["wait"]
    try:
        size = ray.get_actor(values["ray_name"])
        wanted = ray.get(size.want.remote(counts))
        while (progress := ray.get(size.progress.remote())) != (wanted, True):
            if progress[0] != wanted:
                raise click.ClickException("another command has changed the size since")
            if time.monotonic() > deadline:
                raise click.ClickException(
                    "the fleet has not reached that size yet, and keeps trying"
                )
            time.sleep(0.2)
    except (ValueError, ray.exceptions.RayActorError):
        raise click.ClickException(f"no fleet named {values['ray_name']!r} is running") from None
