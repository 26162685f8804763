"""The commands that serve: `prefill`, `decode` and `up`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cli.flags import decode_source, flags_under, parse, settings_flags, source_of
from cli.help import Subcommand
from cli.launch.settings import LaunchSettings
from common.observability import logs
from common.settings import (
    PREFILL_ONLY,
    DecodeSettings,
    EngineSettings,
    PrefillSettings,
    ServerSettings,
)

if TYPE_CHECKING:
    from load_balancer.discovery import Source

NODES = click.IntRange(1, 64)

ray_flags = flags_under(
    "Ray",
    ray_address={
        "default": "auto",
        "help": "The head's host:port. auto is this machine's cluster.",
    },
    ray_name={"default": "kvrelay", "help": "The fleet's name in that cluster."},
)
supervised = click.option("--supervised", is_flag=True, hidden=True)


@click.command(cls=Subcommand)
@settings_flags(EngineSettings)
@settings_flags(ServerSettings)
@settings_flags(PrefillSettings)
@supervised
def prefill(supervised: bool, **values: Any) -> None:
    """Run a prefill server, which takes requests and routes them to decode nodes."""
    engine, server = _shared_settings("prefill", values)
    settings = parse(PrefillSettings, values)
    from load_balancer.discovery import NoNodes

    source = NoNodes() if settings.local_only else decode_source(settings.decode)
    _run_server(LaunchSettings(engine=engine, server=server, role=settings), source, supervised)


@click.command(cls=Subcommand)
@settings_flags(EngineSettings)
@settings_flags(ServerSettings, without=PREFILL_ONLY, port=50052, http_port=8001)
@settings_flags(DecodeSettings)
@supervised
def decode(supervised: bool, **values: Any) -> None:
    """Run a decode node."""
    engine, server = _shared_settings("decode", values)
    from load_balancer.discovery import NoNodes

    settings = LaunchSettings(engine=engine, server=server, role=parse(DecodeSettings, values))
    _run_server(settings, NoNodes(), supervised)


@click.command(cls=Subcommand)
@settings_flags(EngineSettings)
@settings_flags(ServerSettings)
@settings_flags(PrefillSettings, without=("decode", "local_only"))
@settings_flags(DecodeSettings)
@flags_under(
    "Layout",
    prefill_nodes={"type": NODES, "default": 1, "help": "Prefill servers to start."},
    decode_nodes={"type": NODES, "default": 1, "help": "Decode nodes to start."},
    launcher={
        "type": click.Choice(["local", "ray"]),
        "default": "local",
        "help": "Where the servers run: on this machine, or on a Ray cluster.",
    },
)
@ray_flags
@supervised
def up(prefill_nodes: int, decode_nodes: int, supervised: bool, **values: Any) -> None:
    """Run both roles on this machine, as child processes that share its cores and memory.

    Each server gets GPUs of its own, if there are enough and --device names none.

    With --launcher ray they run on a Ray cluster instead.

    The ports given go to the first server of their role. The other servers take free ones.
    """
    engine, server = _shared_settings("up", values)
    from cli.launch.local_cluster import LocalCluster
    from cli.launch.signals import exit_with_parent

    if supervised:
        exit_with_parent()
    prefill, decode = parse(PrefillSettings, values), parse(DecodeSettings, values)
    if values["launcher"] == "ray":
        from cli.launch.ray_cluster.cluster import RayCluster

        source = click.get_current_context().get_parameter_source("host")
        if server.on_loopback and source is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{source_of('host')}: servers on Ray cannot stay on loopback.")
        on_ray = partial(RayCluster, address=values["ray_address"], name=values["ray_name"])
        _exit_with(
            lambda: on_ray(engine, server, prefill=prefill, decode=decode).run(
                prefill_nodes, decode_nodes
            )
        )
    if values["ray_address"] != "auto":
        raise click.UsageError(f"{source_of('ray_address')} needs --launcher ray.")
    _exit_with(
        lambda: LocalCluster(engine, server, prefill=prefill, decode=decode).run(
            prefill_nodes, decode_nodes
        )
    )


def _run_server(settings: LaunchSettings, source: "Source", supervised: bool) -> None:
    from cli.launch.server import run_server

    _exit_with(lambda: run_server(settings, source=source, supervised=supervised))


def _shared_settings(role: str, values: dict[str, Any]) -> tuple[EngineSettings, ServerSettings]:
    engine, server = parse(EngineSettings, values), parse(ServerSettings, values)
    if bad := [spec for spec in engine.lora if not all(spec.partition("="))]:
        raise click.UsageError(f"{source_of('lora')}: {bad[0]!r} is not NAME=PATH.")
    _check_speculation(engine)
    if values.get("api_workers", 1) > 1 and server.engine_process == "off":
        raise click.UsageError(f"{source_of('api_workers')} cannot go with --engine-process off.")
    source = click.get_current_context().get_parameter_source("tensor_parallel")
    if role == "up" or (engine.tensor_parallel == 1 and source is not ParameterSource.DEFAULT):
        from cli.launch.launchers import ignore_mpi_and_slurm

        ignore_mpi_and_slurm()
    logs.configure(role, level=server.log_level, form=server.log_format)
    return engine, server


def _check_speculation(engine: EngineSettings) -> None:
    """`--speculative off` overrides the other flags. Otherwise none may go unused."""
    if engine.speculative == "off":
        return
    needs = {
        "draft_model": (engine.proposer == "draft", "--speculative draft, not ngram"),
        "draft_quantization": (engine.draft_model, "--draft-model"),
        "num_speculative_tokens": (engine.proposer, "--speculative or --draft-model"),
        "fixed_speculation": (engine.proposer, "--speculative or --draft-model"),
    }
    for name, (is_met, what) in needs.items():
        if getattr(engine, name) and not is_met:
            raise click.UsageError(f"{source_of(name)} needs {what}.")


def _exit_with(run: Callable[[], int]) -> None:
    from common.errors import StartupError

    try:
        code = run()
    except StartupError as error:
        click.echo(f"Error: {error}", err=True)
        code = 1
    # Skip interpreter teardown, which would unmap the KV pool while engine and UCX threads use it.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
